// With few rows, most targets multiply an int8 cache as it is, by queries and weights that they
// round to int16 behind bounds. These are the numbers on either side of each bound.

#include <cmath>
#include <functional>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

constexpr int64_t kTokens = 24;
constexpr int64_t kKeys = 256;
constexpr int64_t kDim = 128;

/// The parameters are the instruction set and the query heads. Each token is a request, and all
/// share one page.
class Int8Products : public ::testing::TestWithParam<std::tuple<std::string_view, int64_t>> {
 protected:
  void SetUp() override {
    const std::string_view name = std::get<0>(GetParam());
    if (!is_tested(name)) GTEST_SKIP() << "needs " << name;
    set_isa(name);
    fill(key_scales_, {0.025});
    fill(value_scales_, {0.025});
    for (const Array& bytes : {k_, v_}) {
      change(bytes, [&](double, int64_t, int64_t) { return 40 * random_.normal(); });
    }
  }
  void TearDown() override { set_isa(before_); }

  static int64_t heads() { return std::get<1>(GetParam()); }

  /// Replaces each byte by change(byte, key, channel).
  static void change(const Array& bytes,
                     const std::function<double(double, int64_t, int64_t)>& change) {
    for (int64_t key = 0; key < kKeys; ++key) {
      for (int64_t channel = 0; channel < kDim; ++channel) {
        const Index index{0, key, 0, channel};
        const double number = change(get(bytes, index), key, channel);
        set(bytes, index, std::clamp(std::round(number), -128.0, 127.0));
      }
    }
  }

  static Tensor numbers_of(const Array& bytes, const Array& scales) {
    const Array numbers(kFloat32, {kKeys, 1, kDim});
    for (int64_t key = 0; key < kKeys; ++key) {
      for (int64_t channel = 0; channel < kDim; ++channel) {
        set(numbers, {key, 0, channel},
            get(bytes, {0, key, 0, channel}) * get(scales, {0, 0, key}));
      }
    }
    return Tensor(numbers);
  }

  /// Each request ends with the page, so a later token of it sees one more key.
  void run(float scale, int64_t q_len = 1, const Window& window = {}) const {
    const int64_t count = kTokens / q_len;
    const auto each = [&](int64_t number) { return std::vector<int64_t>(count, number); };
    const KVCache cache = KVCache::wrap(k_, v_,
                                        {.layout = Layout::kNHD,
                                         .key_quantization = {key_scales_},
                                         .value_quantization = {value_scales_}});
    attention(q_, cache, {indices(each(q_len)), indices(each(kKeys)), indices(each(0), {count, 1})},
              out_, {.window = window}, {.scale = scale, .lse = lse_});
  }

  [[nodiscard]] ::testing::AssertionResult is_within(double bound, float scale = 0.088F) const {
    run(scale);
    const Result expected =
        attend(Tensor(q_), numbers_of(k_, key_scales_), numbers_of(v_, value_scales_),
               {.causal = false, .scale = scale});
    return is_close(out_, lse_, expected, bound);
  }

  /// Half the promise: the other half is for rounding the output to bfloat16.
  static constexpr double kBound = 0x1p-8;

  std::string_view before_ = isa();
  Random random_{8};
  Array q_ = normal_array(kFloat32, {kTokens, heads(), kDim}, random_);
  Array k_{kInt8, {1, kKeys, 1, kDim}};
  Array v_{kInt8, {1, kKeys, 1, kDim}};
  Array key_scales_{kFloat32, {1, 1, kKeys}};
  Array value_scales_{kFloat32, {1, 1, kKeys}};
  Array out_{kFloat32, shape_of(q_)};
  Array lse_{kFloat32, {kTokens, heads()}};
};

INSTANTIATE_TEST_SUITE_P(Rows, Int8Products,
                         ::testing::Combine(::testing::Values("avx2", "avx512", "avx512_vnni",
                                                              "avx512_bf16", "avx512_zen5", "amx",
                                                              "neon_bf16"),
                                            ::testing::Values(1, 2, 3, 4, 7)));

TEST_P(Int8Products, ServeOrdinaryNumbers) {
  EXPECT_TRUE(is_within(3e-4));
  EXPECT_FALSE(is_within(2e-5)) << "floats did the work, so the tests below show nothing";

  // Values have no part in the LSE, except that one large channel keep scores in floats.
  const std::vector<double> rounded = elements(lse_);
  change(v_, [](double, int64_t, int64_t channel) { return channel == 0 ? 100 : 0; });
  run(0.088F);
  EXPECT_NE(elements(lse_), rounded) << "floats gave the scores";
}

TEST_P(Int8Products, ScoresOfEverySize) {
  for (const float scale : {-0.3F, 0.01F, 0.15F, 0.5F, 2.0F, -20.0F, 60.0F}) {
    EXPECT_TRUE(is_within(kBound, scale)) << scale;
  }
}

TEST_P(Int8Products, OneLargeElementOfAQuery) {
  change(k_, [](double x, int64_t, int64_t channel) { return channel == 5 ? 0 : x; });
  set(q_, {7, heads() - 1, 5}, 3000);
  EXPECT_TRUE(is_within(kBound));
}

TEST_P(Int8Products, KeysWithAScaleFarAboveTheOthers) {
  for (const int64_t key : {200, 201}) set(key_scales_, {0, 0, key}, -1000);
  // The large products of these keys cancel, which leaves the rounding of the queries.
  change(k_, [](double x, int64_t key, int64_t channel) {
    return key / 2 != 100 ? x : (channel == 0 ? 1 : (channel == 1 ? -1 : 0));
  });
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t head = 0; head < heads(); ++head) {
      set(q_, {token, head, 0}, 0.03);
      set(q_, {token, head, 1}, 0.03 + 0.05 * random_.uniform(0, 1));
    }
  }
  EXPECT_TRUE(is_within(1e-3));
}

TEST_P(Int8Products, SumsAtTheirLargest) {
  for (const Array& bytes : {k_, v_}) change(bytes, [](double, int64_t, int64_t) { return -128; });
  for (const double element : {-1.0, 2 - 0x1p-13, 2 - 0x1p-14, 2 - 0x1p-23}) {
    fill(q_, {element});
    EXPECT_TRUE(is_within(kBound, 0.01F)) << element;
  }
}

TEST_P(Int8Products, ValuesThatDoNotFillTheirBytes) {
  // The key with nearly all the weight has a tiny value, and the others' rounding errors add up.
  change(k_,
         [](double, int64_t key, int64_t channel) { return key == 70 && channel == 0 ? 40 : 0; });
  fill(q_, {0});
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t head = 0; head < heads(); ++head) {
      set(q_, {token, head, 0}, 5 + static_cast<double>(token) / 2);
    }
  }
  for (const double first : {127, 20, 1, 0}) {
    change(v_, [&](double, int64_t key, int64_t channel) {
      return key == 70 ? first * (channel % 2 == 0 ? 1 : -1) : 127;
    });
    EXPECT_TRUE(is_within(kBound, 1)) << first;
  }
}

TEST_P(Int8Products, TinyAndHugeValueScales) {
  for (const double scale : {0x1p-115, 0x1p-60, -0x1p100}) {
    fill(value_scales_, {scale});
    EXPECT_TRUE(is_within(kBound)) << scale;
  }
}

TEST_P(Int8Products, TheLastKeyDoesNotReachEarlierRows) {
  const auto first_rows = [&] {
    run(0.088F, 2);
    return elements(out_.slice(0, 0, 1));
  };
  const std::vector<double> before = first_rows();
  for (const Array& scales : {key_scales_, value_scales_}) {
    for (const double scale : {1e4, kNaN}) {
      set(scales, {0, 0, kKeys - 1}, scale);
      EXPECT_TRUE(first_rows() == before) << scale;
    }
  }
}

TEST_P(Int8Products, AKeyThatLeavesTheWindowDoesNotReachLaterRows) {
  const auto second_rows = [&] {
    run(0.088F, 2, kKeys - 1);
    return elements(out_.slice(0, 1, 2));
  };
  const std::vector<double> before = second_rows();
  for (const double scale : {-1e4, 1e4, kInf, kNaN}) {
    set(key_scales_, {0, 0, 0}, scale);
    EXPECT_TRUE(second_rows() == before) << scale;
  }
}

TEST_P(Int8Products, NaNIsNotRoundedAway) {
  const auto spoils_the_first_row = [&](const Array& array, const Index& index) {
    const double before = get(array, index);
    set(array, index, kNaN);
    run(0.088F);
    set(array, index, before);
    return std::isnan(get(out_, {0, 0, 0}));
  };
  EXPECT_TRUE(spoils_the_first_row(q_, {0, 0, 9}));
  EXPECT_TRUE(spoils_the_first_row(key_scales_, {0, 0, 130}));
  EXPECT_TRUE(spoils_the_first_row(value_scales_, {0, 0, 130}));
}

}  // namespace
}  // namespace splitfuse::test
