// Two targets round bfloat16 and int8 work to int16 behind bounds. These are the numbers on
// either side of each bound, and those that would overflow a sum or vanish in the rounding.

#include <cmath>
#include <functional>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

constexpr int64_t kRows = 160;
constexpr int64_t kKeys = 256;
constexpr int64_t kDim = 128;

class Int16Products : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    if (!is_tested(GetParam())) GTEST_SKIP() << "needs " << GetParam();
    set_isa(GetParam());
  }
  void TearDown() override { set_isa(before_); }

  /// Replaces each number by change(number, token, channel).
  static void change(const Array& array,
                     const std::function<double(double, int64_t, int64_t)>& change) {
    for (int64_t token = 0; token < array.shape[0]; ++token) {
      for (int64_t channel = 0; channel < kDim; ++channel) {
        const Index index{token, 0, channel};
        set(array, index, change(get(array, index), token, channel));
      }
    }
  }

  [[nodiscard]] ::testing::AssertionResult is_within(double bound, double scale = 0.088) const {
    const Array out(kFloat32, shape_of(q_));
    const Array lse(kFloat32, {kRows, 1});
    const auto factor = static_cast<float>(scale);
    attention(q_, KVCache::wrap(k_, v_, {Layout::kNHD}), {indices({kRows}), indices({kKeys})}, out,
              {.causal = false}, {.scale = factor, .lse = lse});
    const Result expected =
        attend(Tensor(q_), Tensor(k_), Tensor(v_), {.causal = false, .scale = factor});
    return is_close(out, lse, expected, bound);
  }

  [[nodiscard]] Array attend_causally(const Array& q) const {
    Array out(kFloat32, shape_of(q));
    attention(q, KVCache::wrap(k_, v_, {Layout::kNHD}), {indices({q.shape[0]}), indices({kKeys})},
              out);
    return out;
  }

  /// Half the promise: the other half is for rounding the output to bfloat16.
  static constexpr double kBound = 0x1p-8;

  std::string_view before_ = isa();
  Random random_{16};
  Array q_ = normal_array(kBFloat16, {kRows, 1, kDim}, random_);
  Array k_ = normal_array(kBFloat16, {kKeys, 1, kDim}, random_);
  Array v_ = normal_array(kBFloat16, {kKeys, 1, kDim}, random_);
};

INSTANTIATE_TEST_SUITE_P(, Int16Products, ::testing::Values("avx2", "avx512_vnni"));

TEST_P(Int16Products, ServeOrdinaryNumbers) {
  EXPECT_TRUE(is_within(1e-3));
  EXPECT_FALSE(is_within(2e-5)) << "floats did the work, so the tests below show nothing";
}

TEST_P(Int16Products, ScoresOfEverySize) {
  for (const double scale : {-0.3, 0.01, 0.2, 0.33, 0.5, 2.0, -8.0, 20.0}) {
    EXPECT_TRUE(is_within(kBound, scale)) << scale;
  }
}

TEST_P(Int16Products, OneLongKeyOrQuery) {
  change(q_, [](double x, int64_t row, int64_t channel) {
    return channel == 9 ? 0 : (channel == 5 && row == 77 ? 3000 : x);
  });
  change(k_, [](double x, int64_t key, int64_t channel) {
    return channel == 5 ? 0 : (channel == 9 && key == 200 ? 3000 : x);
  });
  EXPECT_TRUE(is_within(kBound));
}

TEST_P(Int16Products, ALongKeyThatOnlyTheFirstRowsCanBear) {
  // Those rows have the whole tile rounded. The others must still see the key, wherever it lies.
  const ScopedThreads threads(1);  // So that a work item has both kinds of row.
  change(q_, [](double x, int64_t row, int64_t channel) {
    return channel == 9 ? 0 : (row < 32 ? x * 0x1p-14 : x);
  });
  for (const int64_t key : {128, 255}) {
    set(k_, {key, 0, 9}, 30000);
    EXPECT_TRUE(is_within(kBound)) << key;
    set(k_, {key, 0, 9}, 0);
  }
}

TEST_P(Int16Products, SumsAtTheirLargest) {
  // Queries parallel to the keys, equal weights, and a few channels that hold all of every value.
  for (const int64_t channels : {1, 3, 4, 5, 128}) {
    for (const Array& array : {q_, k_, v_}) {
      change(array, [&](double, int64_t, int64_t channel) { return channel < channels ? -1 : 0; });
    }
    EXPECT_TRUE(is_within(kBound)) << channels;
  }
}

TEST_P(Int16Products, NumbersWhoseSquaresLeaveFloat32) {
  for (const double factor : {0x1p-35, 0x1p-35, 0x1p100, 0x1p40}) {
    change(v_, [&](double x, int64_t, int64_t) { return x * factor; });
    change(k_, [&](double x, int64_t, int64_t) { return x * factor; });
    change(q_, [&](double x, int64_t, int64_t) { return x / factor; });
    EXPECT_TRUE(is_within(kBound)) << factor;
  }
}

TEST_P(Int16Products, OneKeyWithNearlyAllTheWeight) {
  // The others' weights pass through the least that int16 holds. Their values add up, and may be
  // far larger than that key's.
  change(q_, [](double, int64_t row, int64_t channel) {
    return channel == 0 ? static_cast<double>(row) / 4 : 0;
  });
  change(k_, [](double, int64_t key, int64_t channel) { return key == 0 && channel == 0 ? 1 : 0; });
  for (const double first : {-1.0, -1e-3, 1e-6, 0.0}) {
    change(v_, [&](double, int64_t key, int64_t channel) {
      return key == 0 ? first * (channel % 2 == 0 ? 1 : -1) : 1;
    });
    EXPECT_TRUE(is_within(kBound, 1)) << first;
  }
}

TEST_P(Int16Products, AValueChannelThatDwarfsTheOthersAndCancels) {
  for (int round = 0; round < 8; ++round) {
    change(v_, [](double x, int64_t, int64_t channel) { return channel == 3 ? 2.5 * x : x; });
    EXPECT_TRUE(is_within(kBound, 0.3)) << round;
  }
}

TEST_P(Int16Products, TheLastKeyOfATileDoesNotReachEarlierRows) {
  const auto earlier_rows = [&] { return elements(attend_causally(q_).slice(0, 0, kRows - 1)); };
  const std::vector<double> before = earlier_rows();
  for (const Array& array : {k_, v_}) {
    for (const double number : {1e4, kNaN}) {
      set(array, {kKeys - 1, 0, 0}, number);
      EXPECT_TRUE(earlier_rows() == before) << number;
    }
  }
}

TEST_P(Int16Products, TilesAreRoundedAlikeHoweverTheRowsAreDivided) {
  // Each block is one token, which sees all of a tile that ends with its work item.
  const Array q = normal_array(kBFloat16, {64, 16, kDim}, random_);
  const auto on_threads = [&](int count) {
    const ScopedThreads threads(count);
    return attend_causally(q).snapshot();
  };
  EXPECT_TRUE(on_threads(1) == on_threads(7));
}

}  // namespace
}  // namespace splitfuse::test
