// Cases whose answers can be worked out by hand, and numbers at the ends of the range.

#include <cmath>

#include "on_gpu.hpp"

namespace splitfuse::test {
namespace {

constexpr int64_t kDim = 64;

/// One request of one head in a packed cache. Each row of q, k and v repeats one number.
struct Scalars {
  Scalars(DType dtype, const std::vector<double>& queries, const std::vector<double>& keys,
          const std::vector<double>& values)
      : q(rows_of(dtype, queries)),
        k(rows_of(dtype, keys)),
        v(rows_of(dtype, values)),
        out(Array(DType::kFloat32, {q.shape[0], 1, kDim})),
        lse(Array(DType::kFloat32, {q.shape[0], 1})) {}

  static Array rows_of(DType dtype, const std::vector<double>& numbers) {
    std::vector<double> all;
    for (const double number : numbers) all.insert(all.end(), kDim, number);
    return array_of(dtype, {std::ssize(numbers), 1, kDim}, all);
  }

  void attend(const PlanOptions& plan = {}, RunOptions run = {}) const {
    run.lse = lse;
    attention(q, KVCache::wrap(k, v, {.layout = Layout::kNHD}),
              {indices({q.shape[0]}), indices({k.shape[0]})}, out, plan, run);
    out.download();
    lse.download();
  }

  [[nodiscard]] double output(int64_t row) const { return get(out.host, {row, 0, kDim - 1}); }
  [[nodiscard]] double lse_of(int64_t row) const { return get(lse.host, {row, 0}); }

  GpuArray q, k, v, out, lse;
};

TEST(KnownAnswers, PaddingAndEmptyRequestsGiveZeros) {
  GpuRamp ramp(4, 5, 6);
  Plan plan(ramp.batch_of({1, 1, 1, 1}, {5, 5, 5, 0}), ramp.cache, 1);
  ramp.run(plan);
  EXPECT_TRUE(ramp.saw({{2, 5}, {2, 5}, {2, 5}, {0, 0}, {0, 0}, {0, 0}}));
  plan.update(ramp.batch_of({}, {}));
  ramp.run(plan);
  EXPECT_TRUE(ramp.saw(std::vector<GpuRamp::Seen>(6, {0, 0})));
}

TEST(KnownAnswers, LateRowsOfAWindowBeginWithHiddenTiles) {
  GpuRamp ramp(1, 640, 640);
  Plan plan(ramp.batch_of({640}, {640}), ramp.cache, 1, {.window = 10});
  ramp.run(plan);
  std::vector<GpuRamp::Seen> rows(640);
  for (int row = 0; row < 640; ++row) {
    rows[row] = row < 10 ? GpuRamp::Seen{row / 2.0, row + 1.0} : GpuRamp::Seen{row - 4.5, 10};
  }
  EXPECT_TRUE(ramp.saw(rows));
}

TEST(KnownAnswers, NoFiniteNumberStandsInForMinusInfinity) {
  const Scalars call(DType::kBFloat16, {32}, {-32, -32}, {1, 3});
  call.attend({}, {.scale = 0.125F});
  EXPECT_EQ(call.output(0), 2);
  EXPECT_NEAR(call.lse_of(0), -8191.307, 2e-3);
}

TEST(KnownAnswers, HugeScoresKeepTheirSplitsApart) {
  std::vector<double> values(600, 1);
  std::fill(values.begin() + 150, values.end(), 5);
  const Scalars call(DType::kFloat16, {6e4}, std::vector<double>(600, 6e4), values);
  call.attend();
  EXPECT_NEAR(call.output(0), 4, 1e-5);
}

TEST(KnownAnswers, AQueryOfNaNSpoilsOnlyItsOwnRow) {
  for (const int64_t length : {16, 20}) {
    std::vector<double> queries(length, 0);
    queries[5] = kNaN;
    const std::vector<double> ones(length, 1);
    const Scalars call(DType::kFloat16, queries, ones, ones);
    call.attend();
    for (int64_t row = 0; row < length; ++row) {
      EXPECT_EQ(std::isnan(call.lse_of(row)), row == 5);
      EXPECT_TRUE(row == 5 ? std::isnan(call.output(row)) : std::abs(call.output(row) - 1) < 1e-6);
    }
  }
}

TEST(KnownAnswers, TheCapDoesNotRaiseASpareSlot) {
  const Scalars call(DType::kBFloat16, std::vector<double>(64, 0), std::vector<double>(65, 1),
                     std::vector<double>(65, 1));
  call.attend({.causal = false}, {.softcap = 1});
  EXPECT_NEAR(call.output(63), 1, 1e-6);
  EXPECT_NEAR(call.lse_of(63), std::log(65), 1e-5);
}

TEST(KnownAnswers, SinksCountOnceHoweverTheKeysAreSplit) {
  const Scalars call(DType::kBFloat16, {0}, std::vector<double>(798, 1),
                     std::vector<double>(798, 1));
  const GpuArray zeros(Scalars::rows_of(DType::kBFloat16, {0}));
  const GpuArray logit(array_of(DType::kFloat32, {1}, {0}));
  call.attend({}, {.sink_keys = zeros, .sink_values = zeros, .sink_logits = logit});
  EXPECT_NEAR(call.output(0), 798.0 / 800, 1e-6);
  EXPECT_NEAR(call.lse_of(0), std::log(800), 1e-5);
}

TEST(KnownAnswers, Float16KeepsWeightsBelowItsSmallestNumber) {
  // The first key has the score 0 and the value 0. Each other has the weight e^-18, or 2^-26.
  std::vector<double> keys(200, -2.25);
  std::vector<double> values(200, 1000);
  keys[0] = values[0] = 0;
  const Scalars call(DType::kFloat16, std::vector<double>(17, 1), keys, values);
  call.attend();
  const double expected = 199 * 1000 * std::exp(-18);
  EXPECT_NEAR(call.output(16), expected, expected * 0x1p-10);
}

TEST(KnownAnswers, OutMayBeTheQueryItself) {
  for (const int64_t q_len : {2, 70}) {
    Random random(q_len);
    const GpuArray q(normal_array(DType::kBFloat16, {q_len, 2, kDim}, random));
    const GpuArray k(normal_array(DType::kBFloat16, {600, 1, kDim}, random));
    const GpuArray v(normal_array(DType::kBFloat16, {600, 1, kDim}, random));
    const Result expected = attend(Tensor(q.host), Tensor(k.host), Tensor(v.host));
    attention(q, KVCache::wrap(k, v, {.layout = Layout::kNHD}), {indices({q_len}), indices({600})},
              q);
    EXPECT_TRUE(is_close(q.download(), {}, expected, 0x1p-7));
  }
}

TEST(KnownAnswers, APageBeyond32BitOffsetsIsLikeAnyOther) {
  constexpr int64_t kLast = 65536;  // It starts at element 2^31.
  constexpr int64_t kHalfPage = 8 * 16 * 128;
  const auto memory = runtime::allocate((kLast + 1) * 2 * kHalfPage * 2);
  const auto half = [&](int64_t index) {
    return View(memory.get() + index * kHalfPage * 2, DType::kBFloat16, {kLast + 1, 8, 16, 128},
                {2 * kHalfPage, 16 * 128, 128, 1})
        .on(current_gpu());
  };
  KVCache cache = KVCache::wrap(half(0), half(1));
  Random random(0);
  const GpuArray q(normal_array(DType::kBFloat16, {1, 8, 128}, random));
  const GpuArray kv(normal_array(DType::kBFloat16, {5, 8, 128}, random));
  const GpuArray out(Array(DType::kFloat32, {1, 8, 128}));
  cache.write(kv, kv, consecutive({5}, kLast * 16));
  cache.copy_pages(indices({kLast}), indices({kLast - 1}));
  for (const int64_t page : {kLast, kLast - 1}) {
    attention(q, cache, {indices({1}), indices({5}), indices({page}, {1, 1})}, out);
    EXPECT_TRUE(is_close(out.download(), {},
                         attend(Tensor(q.host), Tensor(kv.host), Tensor(kv.host)), 0x1p-7));
  }
}

}  // namespace
}  // namespace splitfuse::test
