// Holds the emulator, or a real CPU, to what the assembler encodes and to what Bochs computes.

#include <immintrin.h>

#include <numeric>

#include "amx/emulator.hpp"
#include "amx/known_products.hpp"
#include "support/harness.hpp"

namespace splitfuse::test::amx {
namespace {

constexpr Shapes kWhole = {.palette = 1,
                           .line_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                           .num_lines = {16, 16, 16, 16, 16, 16, 16, 16}};

void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

class Instructions : public ::testing::Test {
 protected:
  void SetUp() override {
    set_isa("amx");  // For the permission.
    asm volatile("ldtilecfg %0" : : "m"(kWhole));
  }
  void TearDown() override { asm volatile("tilerelease"); }
};

#define HASH_OF(product, are_floats)                                                \
  hash_of_products(are_floats, [](Square& sums, const Square& a, const Square& b) { \
    asm volatile(                                                                   \
        "tileloadd (%0,%3), %%tmm7\n"                                               \
        "tileloadd (%1,%3), %%tmm2\n"                                               \
        "tileloaddt1 (%2,%3), %%tmm5\n" product                                     \
        " %%tmm5, %%tmm2, %%tmm7\n"                                                 \
        "tilestored %%tmm7, (%0,%3)"                                                \
        :                                                                           \
        : "r"(sums), "r"(a), "r"(b), "r"(int64_t{64})                               \
        : "memory");                                                                \
  })

// The hashes come from the AMX routines of the Bochs emulator (783b58fd6, after 3.0), run on these
// operands.
TEST_F(Instructions, ProductsHaveTheBitsThatBochsGives) {
  EXPECT_EQ(HASH_OF("tdpbf16ps", true), 0xC8F2891F7D13684F);
  EXPECT_EQ(HASH_OF("tdpbuud", false), 0x3EEF71C01DDE6AD3);
}

template <bool LeftIsSigned>
[[gnu::target("avx512f,avx512vnni")]] void multiply_by_vnni(Square& sums, const Square& a,
                                                            const Square& b) {
  for (int line = 0; line < 16; ++line) {
    __m512i sum = _mm512_loadu_si512(sums[line]);
    for (int step = 0; step < 16; ++step) {
      const __m512i left = _mm512_set1_epi32(static_cast<int>(a[line][step]));
      const __m512i right = _mm512_loadu_si512(b[step]);
      sum = _mm512_dpbusd_epi32(sum, LeftIsSigned ? right : left, LeftIsSigned ? left : right);
    }
    _mm512_storeu_si512(sums[line], sum);
  }
}

// That commit of Bochs takes signed bytes for unsigned ones, so the CPU itself judges these.
TEST_F(Instructions, SignedBytesHaveTheProductsThatVnniGives) {
  EXPECT_EQ(HASH_OF("tdpbusd", false), hash_of_products(false, multiply_by_vnni<false>));
  EXPECT_EQ(HASH_OF("tdpbsud", false), hash_of_products(false, multiply_by_vnni<true>));
}

TEST_F(Instructions, EveryWayOfAddressingFindsItsLines) {
  uint32_t words[4096];
  std::iota(std::begin(words), std::end(words), 0);
  Square loaded;
  const auto expect_lines = [&](int first, int stride) {
    for (int line = 0; line < 16; ++line)
      EXPECT_EQ(loaded[line][15], first + line * stride + 15) << "line " << line;
  };
// NOLINTBEGIN(bugprone-macro-parentheses): they are joined as strings
#define LOAD(base, index, address)                                              \
  asm volatile("mov %0, %%" base "\n mov $16, %%" index "\n tileloadd " address \
               ", %%tmm3\n tilestored %%tmm3, (%1,%2)"                          \
               :                                                                \
               : "r"(words + 64), "r"(loaded), "r"(int64_t{64})                 \
               : base, index, "memory")
  // NOLINTEND(bugprone-macro-parentheses)
  LOAD("rax", "rcx", "(%%rax,%%rcx)");
  expect_lines(64, 4);
  LOAD("r12", "r13", "-8(%%r12,%%r13,2)");
  expect_lines(62, 8);
  LOAD("r13", "r12", "(%%r13,%%r12,4)");
  expect_lines(64, 16);
  LOAD("rsi", "r8", "4000(%%rsi,%%r8,8)");
  expect_lines(1064, 32);
  LOAD("r15", "rdx", "4(%%r15)");
  expect_lines(65, 0);
}

TEST_F(Instructions, ShapesAreKeptUntilTheRelease) {
  Shapes found;
  asm volatile("sttilecfg %0" : "=m"(found));
  EXPECT_TRUE(found == kWhole);
  asm volatile("tilerelease\n sttilecfg %0" : "=m"(found));
  EXPECT_TRUE(found == Shapes{});
}

TEST_F(Instructions, WhatACpuRefusesEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto reason = [](const char* words) { return is_emulated() ? words : ""; };
  EXPECT_DEATH({ asm volatile("tilerelease\n tilezero %tmm0"); }, reason("not configured"));
  EXPECT_DEATH(configure({.palette = 1, .line_bytes = {68}, .num_lines = {1}}),
               reason("bad shape"));
  EXPECT_DEATH(
      {
        configure({.palette = 1, .line_bytes = {64, 32, 64}, .num_lines = {16, 16, 16}});
        asm volatile("tdpbf16ps %tmm2, %tmm1, %tmm0");
      },
      reason("do not match"));
  EXPECT_DEATH({ asm volatile("ud2"); }, reason("not AMX's"));
}

}  // namespace
}  // namespace splitfuse::test::amx
