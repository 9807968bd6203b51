// Threads and instruction sets. The `Concurrency` tests run on std::thread alone, so that
// ThreadSanitizer sees every hand-over; it cannot see into an OpenMP runtime.

#include <algorithm>
#include <atomic>
#include <bit>
#include <thread>

#include "support/case.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;
using Body = std::function<void(int)>;

void on_new_threads(int count, const Body& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(std::cref(body), index);
}

void backwards_on_this_thread(int count, const Body& body) {
  for (int index = count - 1; index >= 0; --index) body(index);
}

/// Hands the library a parallel-for until the end of the scope, and notes its widest call.
class Host {
 public:
  Host(int threads, const ParallelFor& parallel_for) : threads_(threads) {
    set_parallel_for([this, parallel_for](int count, const Body& body) {
      if (count > widest_) widest_ = count;
      parallel_for(count, body);
    });
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { set_parallel_for({}); }

  [[nodiscard]] int widest() const { return widest_; }

 private:
  ScopedThreads threads_;
  std::atomic<int> widest_ = 0;
};

/// Three threads each plan and run the same step on one cache, again and again.
void run_separate_plans_at_once() {
  const Recipe recipe{.requests = {{1, 3000, 1}, {90, 200, 2}},
                      .q_type = kBFloat16,
                      .cache_type = kBFloat16,
                      .num_kv_heads = 2,
                      .group = 2,
                      .num_sinks = 3};
  const Case step(recipe);
  const KVCache cache = step.cache();
  step.attend();
  const std::vector<std::byte> expected = step.out_array.snapshot();
  on_new_threads(3, [&](int /*caller*/) {
    const Array out(kBFloat16, shape_of(step.out));
    RunOptions options = step.run;
    options.lse = {};
    Plan plan(step.batch, cache, 4);
    for (int round = 0; round < 5; ++round) {
      out.reset();
      plan.update(step.batch);
      plan.run(step.q, cache, out, options);
      EXPECT_TRUE(out.snapshot() == expected);
    }
  });
}

TEST(Concurrency, SeparatePlansRunAtOnce) {
  const Host host(2, on_new_threads);
  run_separate_plans_at_once();
}

TEST(Concurrency, EveryOptionGivesTheSameBitsOnAHostsThreads) {
  for_each_seed(40, [](uint64_t seed) {
    Random random(seed, {4});
    const Recipe recipe = draw_recipe(random, 20'000'000);
    SCOPED_TRACE(describe(recipe));
    const Host host(4, on_new_threads);
    const Case step(recipe);
    step.attend();
    const auto on_four = step.row_bits();
    set_num_threads(1);
    step.attend();
    EXPECT_TRUE(step.row_bits() == on_four);
  });
}

TEST(Concurrency, NoStageIsSerial) {
  const Array rows = array_of(kFloat32, {1024, 2, 128}, {1, 2, 3});
  const Array slots = array_of(kInt32, {1024}, elements(consecutive({1000})));
  const Array out(kFloat32, shape_of(rows));
  KVCache cache(128, 16, 2, 128, kInt8);
  const auto threads_used_by = [](const std::function<void()>& call) {
    const Host host(4, on_new_threads);
    call();
    return host.widest();
  };
  EXPECT_EQ(threads_used_by([&] { cache.write(rows, rows, slots); }), 4);
  EXPECT_EQ(threads_used_by([&] { cache.read(slots, out, {}); }), 4);
  const Array lse = array_of(kFloat32, {1024, 2}, {0});
  const std::vector<ConstView> outs{rows, out};
  const std::vector<ConstView> lses{lse, lse};
  EXPECT_EQ(threads_used_by([&] { merge(outs, lses, out); }), 4);
  const Ramp ramp({1}, {16384});
  EXPECT_EQ(threads_used_by([&] { ramp.attend(); }), 4);
  EXPECT_TRUE(ramp.saw({{8191.5, 16384}}));
}

TEST(Concurrency, NoTaskWaitsForAThreadThatDoesNotExist) {
  const Host host(8, backwards_on_this_thread);
  const Ramp ramp({1}, {8192});
  ramp.attend();
  EXPECT_TRUE(ramp.saw({{4095.5, 8192}}));
  EXPECT_GT(host.widest(), 1);
}

TEST(Runtime, SeparatePlansRunAtOnceOnOpenMP) {
  const ScopedThreads threads(2);
  run_separate_plans_at_once();
}

TEST(Runtime, WideHeadsAreRightOnEachThreadCountUpTo64) {
  const Array ones = array_of(kBFloat16, {1, 2, 16, 512}, {1});
  const Array q = array_of(kBFloat16, {1, 16, 512}, {0});
  const Array table = array_of(kInt32, {1, 8192 / 16}, {0});
  const Array out(kBFloat16, shape_of(q));
  const int stride = scaled(64) < 64 ? 21 : 1;
  for (int threads = 1; threads <= 64; threads += stride) {
    const Host host(threads, on_new_threads);
    out.reset();
    attention(q, KVCache::wrap_read_only(ones, ones), {indices({1}), indices({8192}), table}, out);
    EXPECT_TRUE(elements(out) == std::vector<double>(size_t{16} * 512, 1)) << threads;
  }
}

TEST(Runtime, TheThreadCountIsCheckedAndZeroRestoresTheDefault) {
  const int by_default = num_threads();
  set_num_threads(by_default + 1);
  EXPECT_TRUE(refuses([] { set_num_threads(-1); }, {"num_threads", "-1"}));
  EXPECT_TRUE(refuses([] { set_num_threads(limits::kMaxThreads + 1); }, {"num_threads", "4096"}));
  EXPECT_EQ(num_threads(), by_default + 1);
  set_num_threads(0);
  EXPECT_EQ(num_threads(), by_default);
}

TEST(Runtime, OnlySupportedInstructionSetsCanBeChosen) {
  const std::vector<std::string_view> supported = supported_isas();
  const std::string_view before = isa();
  EXPECT_EQ(supported.back(), "portable");
  for (const std::string_view name :
       {"amx", "avx512_zen5", "avx512_bf16", "avx512", "avx2", "neon", "neon_bf16", "sse9", ""}) {
    if (std::ranges::count(supported, name) != 0) continue;
    EXPECT_TRUE(refuses([&] { set_isa(name); }, {name, "portable"}));
  }
  EXPECT_EQ(isa(), before);
}

TEST(Runtime, ACallLeavesTheThreadsSubnormalNumbersAlone) {
  const Ramp ramp({1, 70}, {100, 100});
  for_each_isa([&] {
    ramp.attend();
    const volatile float tiny = 0x1p-140F;
    EXPECT_EQ(std::bit_cast<uint32_t>(tiny * 0.5F), 256U);
  });
}

}  // namespace
}  // namespace splitfuse::test
