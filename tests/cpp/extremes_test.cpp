// The promises at the edges of float32: huge biases, long sums and the host's floating-point mode.

#include <cfenv>
#include <cfloat>
#include <cmath>
#include <type_traits>

#include "support/case.hpp"
#include "support/harness.hpp"
#include "support/lopsided.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

static_assert(!std::is_constructible_v<Causal, const bool*> &&
              !std::is_constructible_v<Causal, const int32_t*> &&
              !std::is_constructible_v<Causal, const char*> &&
              !std::is_constructible_v<Window, bool>);
static_assert(std::is_convertible_v<bool, Causal> && std::is_convertible_v<int, Causal> &&
              std::is_convertible_v<int, Window>);

TEST(FiniteBias, TheLowestFloatHidesNothing) {
  // The longest is cut into pieces of unequal length.
  for (const int64_t length : {4, 300, 5003}) {
    const Ramp ramp({1, 40}, {length, length + 40});
    const Array bias = array_of(kFloat32, {1, length + 40}, {-FLT_MAX});
    for_each_isa([&] {
      ramp.attend({.causal = false}, {.bias = bias});
      EXPECT_NEAR(get(ramp.out, {0, 0, 0}), (length - 1) / 2.0, 1e-5 * length);
      EXPECT_NEAR(get(ramp.out, {40, 0, 0}), (length + 39) / 2.0, 1e-5 * length);
      EXPECT_EQ(get(ramp.lse, {0, 0}), -FLT_MAX);
    });
  }
}

TEST(FiniteBias, HugeOnesKeepTheirOrder) {
  const Ramp ramp({1}, {3000});
  for (const auto& [others, best] :
       {std::pair(-FLT_MAX, -3e38F), {3e38F, FLT_MAX}, {-FLT_MAX, FLT_MAX}, {1.2e30F, 1.4e30F}}) {
    const Array bias = array_of(kFloat32, {1, 3000}, {others});
    set(bias, {0, 1234}, best);
    for_each_isa([&, best = best] {
      ramp.attend({}, {.bias = bias});
      EXPECT_EQ(get(ramp.out, {0, 0, 0}), 1234);
      EXPECT_NEAR(get(ramp.lse, {0, 0}) / best, 1, 1e-6);
    });
  }
}

TEST(FiniteBias, SoDoSinkLogits) {
  const Ramp ramp({1}, {4});
  const Array bias = array_of(kFloat32, {1, 4}, {-FLT_MAX});
  ramp.attend({}, {.sink_logits = array_of(kFloat32, {1}, {-FLT_MAX}), .bias = bias});
  EXPECT_NEAR(get(ramp.out, {0, 0, 0}), 6.0 / 5, 1e-6);
  ramp.attend({}, {.sink_logits = array_of(kFloat32, {1}, {FLT_MAX})});
  EXPECT_EQ(get(ramp.out, {0, 0, 0}), 0);
  EXPECT_EQ(get(ramp.lse, {0, 0}), FLT_MAX);
}

/// Key 0 outweighs all the others together, yet their sum is several times the promised error.
void expect_small_terms_kept(int64_t num_keys, int64_t num_tokens, int64_t num_heads,
                             double score) {
  constexpr int64_t kDim = 16;
  Random random(3);
  const Array q = normal_array(kFloat32, {1, num_heads, kDim}, random);
  const Array k = normal_array(kFloat32, {num_keys, 1, kDim}, random);
  const Array v(kFloat32, shape_of(k));
  fill_normal(v, random, 3);
  fill_normal(v.slice(0, 0, 1), random, -3);
  fill(q.slice(2, 0, 1), {4});
  fill(k.slice(2, 0, 1), {0});
  fill(k.slice(0, 0, 1), {0});
  set(k, {0, 0, 0}, score);
  const Result expected = attend(Tensor(q), Tensor(k), Tensor(v));

  // Many tokens and KV heads leave the keys uncut. They repeat the same numbers.
  const int64_t kv_heads = num_tokens == 1 ? 1 : 256 / ((num_tokens * num_heads + 31) / 32) + 1;
  const auto repeated = [&](const Array& rows) {
    return ConstView(rows.data, kFloat32, {num_keys, kv_heads, kDim}, {kDim, 0, 1});
  };
  const Array queries = array_of(kFloat32, {num_tokens, kv_heads * num_heads, kDim}, elements(q));
  const Array out(kFloat32, shape_of(queries));
  const Array lse(kFloat32, {num_tokens, kv_heads * num_heads});
  const auto first = [&](const View& all) { return all.slice(0, 0, 1).slice(1, 0, num_heads); };
  for_each_isa([&] {
    if (num_tokens > 1 && isa() == "portable") return;  // It would take minutes.
    attention(queries, KVCache::wrap_read_only(repeated(k), repeated(v), {Layout::kNHD}),
              {indices({num_tokens}), indices({num_keys})}, out, {.causal = false}, {.lse = lse});
    EXPECT_TRUE(is_close(first(out), first(lse), expected, epsilon({kFloat32})));
  });
}

TEST(LongRequest, KeepsItsSmallTermsInOneWorkItem) { expect_small_terms_kept(1 << 17, 64, 4, 22); }

TEST(LongRequest, KeepsItsSmallTermsInOneWorkItemOfFewRows) {
  expect_small_terms_kept(1 << 17, 2, 2, 22);
}

TEST(LongRequest, KeepsItsSmallTermsAtAMillionKeys) {
  for (const double score : {22.0, 23.6}) expect_small_terms_kept(1 << 20, 1, 4, score);
}

TEST(LongSums, DoNotDependOnHowRowsAreDivided) {
  // So many KV heads leave the keys uncut, and the window starts each row in another stretch.
  const Case step({.requests = {{40, 8400, 1}},
                   .num_kv_heads = 1,
                   .group = 208,
                   .head_dim = 8,
                   .value_dim = 8,
                   .window = 8200,
                   .num_sinks = 2});
  const auto on_threads = [&](int count) {
    const ScopedThreads threads(count);
    step.attend();
    return step.row_bits();
  };
  EXPECT_TRUE(on_threads(1) == on_threads(40));
}

TEST(Merge, KeepsManySmallParts) {
  const Array large = array_of(kFloat32, {1, 4}, {1});
  const Array small = array_of(kFloat32, {1, 4}, {-1});
  const Array large_lse = array_of(kFloat32, {1}, {0});
  const Array small_lse = array_of(kFloat32, {1}, {-17.5});
  std::vector<ConstView> outs(4000, small);
  std::vector<ConstView> lses(4000, small_lse);
  outs[0] = large;
  lses[0] = large_lse;
  const Array out(kFloat32, {1, 4});
  merge(outs, lses, out);
  const double rest = 3999 * std::exp(-17.5);
  EXPECT_NEAR(get(out, {0, 0}), (1 - rest) / (1 + rest), 2e-6);
}

TEST(Rounding, ErrorsThatLineUpStayWithinThePromise) {
  for_each_seed(60, [](uint64_t seed) {
    for_each_isa([&] {
      Random random(seed);
      EXPECT_EQ(fault_on_lopsided_numbers(random), "");
    });
  });
}

TEST(FloatMode, TheHostsRoundingChangesNoBitAndIsKept) {
  for_each_seed(12, [](uint64_t seed) {
    Random random(seed);
    const Case step(draw_recipe(random, 200'000));
    for_each_isa([&] {
      step.attend();
      const auto expected = step.row_bits();
      std::fesetround(seed % 2 == 0 ? FE_UPWARD : FE_TOWARDZERO);
      step.attend();
      const Float16 tiny(0x1.4p-24F);
      const volatile float third = 1.0F / 3;
      const volatile float sum = third + (seed % 2 == 0 ? 0x1p-30F : -0x1p-30F);
      std::fesetround(FE_TONEAREST);
      EXPECT_NE(sum, third);
      EXPECT_EQ(tiny.bits, 1);
      EXPECT_TRUE(step.row_bits() == expected);
    });
  });
}

}  // namespace
}  // namespace splitfuse::test
