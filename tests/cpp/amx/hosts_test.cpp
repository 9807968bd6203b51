// The tile registers belong to the thread and need a permission, so a host can get in their way.

#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>

#include "amx/emulator.hpp"
#include "cpu/simd/cpu.hpp"
#include "support/harness.hpp"

namespace splitfuse::test::amx {
namespace {

using enum DType;

constexpr Shapes kForeign = {.palette = 1, .line_bytes = {8, 12, 8}, .num_lines = {5, 5, 3}};

Shapes current_shapes() {
  Shapes shapes;
  asm volatile("sttilecfg %0" : "=m"(shapes));
  return shapes;
}

/// One causal request.
struct Request {
  explicit Request(int64_t num_tokens = 256, DType query_type = kBFloat16)
      : q(normal_array(query_type, {num_tokens, 4, 128}, random)) {}

  [[nodiscard]] ::testing::AssertionResult is_right(Products products = Products::kExact) const {
    const Array out(kFloat32, shape_of(q));
    const Array lse(kFloat32, {q.shape[0], 4});
    attention(q, KVCache::wrap(k, v, {Layout::kNHD}), {indices({q.shape[0]}), indices({256})}, out,
              {}, {.lse = lse, .products = products});
    return is_close(out, lse, expected, products == Products::kInt8 ? 0.05 : 0x1p-7);
  }

  Random random{18};
  Array q;
  Array k = normal_array(kBFloat16, {1, 256, 1, 128}, random);
  Array v = normal_array(kBFloat16, {1, 256, 1, 128}, random);
  Result expected = attend(Tensor(q), Tensor(k), Tensor(v), {});
};

TEST(Amx, IsTheDefaultAndServesFromSixteenRows) {
  EXPECT_EQ(isa(), "amx");
  for (const DType type : {kBFloat16, kFloat16, kFloat32}) {
    reset_stats();
    EXPECT_TRUE(Request(3, type).is_right());
    EXPECT_TRUE(Request(4, type).is_right());
    EXPECT_EQ(stats()["streaming"].tokens, 3);
    EXPECT_EQ(stats()["amx_matrix"].tokens, 4);
  }
}

TEST(Amx, PrefillLoadsOneTileForEachProduct) {
  if (!is_emulated()) GTEST_SKIP() << "only the emulator counts";
  const ScopedThreads threads(1);
  ASSERT_EQ(isa(), "amx");
  counts() = {};
  EXPECT_TRUE(Request().is_right());
  // Of the 8 x 8 squares of 32 tokens and 32 keys, 36 are seen. Each takes 4 blocks 32 products.
  EXPECT_EQ(counts().bf16_products, 36 * 4 * 32);
  EXPECT_EQ(counts().loads, counts().bf16_products);
  EXPECT_EQ(counts().int8_products, 0);
  EXPECT_TRUE(Request().is_right(Products::kInt8));
  EXPECT_GT(counts().int8_products, 1000);
}

// Its row is added apart from the products, which must have caught up by then.
TEST(Amx, AnInfiniteValueSpoilsOnlyItsChannel) {
  const Request request;
  set(request.v, {0, 70, 0, 0}, kInf);
  const Array out(kFloat32, shape_of(request.q));
  attention(request.q, KVCache::wrap(request.k, request.v, {Layout::kNHD}),
            {indices({256}), indices({256})}, out);
  const Tensor found(out);
  for (int64_t row = 70 * 4; row < 96 * 4; ++row) {
    EXPECT_EQ(found.row(0, row)[0], kInf);
    for (int channel = 1; channel < 128; ++channel)
      ASSERT_NEAR(found.row(0, row)[channel], request.expected.out.row(0, row)[channel], 5e-3);
  }
}

TEST(Amx, AThreadGetsBackTheShapesThatItHad) {
  const ScopedThreads threads(1);
  for (const Products products : {Products::kExact, Products::kInt8}) {
    EXPECT_TRUE(Request().is_right(products));
    EXPECT_TRUE(current_shapes() == Shapes{});
    asm volatile("ldtilecfg %0" : : "m"(kForeign));
    EXPECT_TRUE(Request().is_right(products));
    EXPECT_TRUE(current_shapes() == kForeign);
    asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0\n tilerelease");
  }
}

TEST(Amx, AChildOfAForkGoesOn) {
  const ScopedThreads threads(2);
  const Request request;
  ASSERT_TRUE(request.is_right());
  const pid_t child = fork();
  if (child == 0) _exit(request.is_right() && stats()["amx_matrix"].calls == 1 ? 0 : 1);
  EXPECT_TRUE(request.is_right());
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

std::atomic<int> signals_amid_tiles = 0;

/// Linux gives a handler unused tile registers, and restores the thread's afterwards.
void use_tiles_in_handler(int /*signal*/) {
  const Registers before = std::exchange(registers(), {});
  if (before.shapes.palette != 0 || !is_emulated()) ++signals_amid_tiles;
  asm volatile("ldtilecfg %0\n tilezero %%tmm0" : : "m"(kForeign) : "memory");
  registers() = before;
}

TEST(Amx, SignalsChangeNothing) {
  const ScopedThreads threads(2);
  const Request request;
  ASSERT_EQ(isa(), "amx");
  std::signal(SIGALRM, use_tiles_in_handler);
  itimerval timer{.it_interval = {.tv_sec = 0, .tv_usec = 200},
                  .it_value = {.tv_sec = 0, .tv_usec = 200}};
  setitimer(ITIMER_REAL, &timer, nullptr);
  for (int run = 0; run < 200 && signals_amid_tiles < 50; ++run) EXPECT_TRUE(request.is_right());
  timer = {};
  setitimer(ITIMER_REAL, &timer, nullptr);
  EXPECT_GE(signals_amid_tiles, 50);
}

/// In a new process.
void exit_after_falling_back(const char* reason) {
  const bool is_right = Request().is_right() && isa() == supported_isas().at(1) &&
                        refuses([] { set_isa("amx"); }, {"amx", reason});
  std::_Exit(is_right ? 0 : 1);
}

TEST(Amx, ARefusedPermissionLeavesTheVectors) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto refuse = [] {
    // Linux refuses if this stack is too small for the tiles, and on any CPU without them.
    static char small[6 << 10];
    const stack_t stack{.ss_sp = small, .ss_flags = 0, .ss_size = sizeof(small)};
    sigaltstack(&stack, nullptr);
    detail::this_cpu().amx_is_granted = false;
    exit_after_falling_back("Linux refused");
  };
  EXPECT_EXIT(refuse(), ::testing::ExitedWithCode(0),
              "^splitfuse: not using the amx kernels, since Linux refused[^\n]*\n$");
}

TEST(Amx, ACpuThatComputesOtherwiseFailsTheSelfCheck) {
  if (!is_emulated()) GTEST_SKIP() << "needs the emulator";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const Fault fault : {Fault::kSwappedPairs, Fault::kSignedBytes}) {
    EXPECT_EXIT((plant(fault), exit_after_falling_back("self-check")), ::testing::ExitedWithCode(0),
                "^splitfuse: not using the amx kernels, since it gave wrong numbers[^\n]*\n$");
  }
}

}  // namespace
}  // namespace splitfuse::test::amx
