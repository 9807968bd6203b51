#include <bit>
#include <cmath>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

template <class Half>
float widen(int bits) {
  return static_cast<float>(std::bit_cast<Half>(static_cast<uint16_t>(bits)));
}

/// Checks every finite number against IEEE 754's formula, and the rounding on either side of it.
template <class Half>
void check_format(int mantissa_bits, int exponent_bias) {
  const int one = 1 << mantissa_bits;
  const int infinity = (2 * exponent_bias + 1) * one;
  const auto exact = [&](int bits) {
    const int exponent = std::max(1, bits / one) - exponent_bias - mantissa_bits;
    return std::ldexp(bits % one + (bits < one ? 0 : one), exponent);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(exact(bits));
    const auto tie = static_cast<float>((exact(bits) + exact(bits + 1)) / 2);
    ASSERT_EQ(widen<Half>(bits), value);
    ASSERT_EQ(widen<Half>(bits + 0x8000), -value);
    ASSERT_EQ(Half(value).bits, bits);
    ASSERT_EQ(Half(-value).bits, bits + 0x8000);
    ASSERT_EQ(Half(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(widen<Half>(infinity), INFINITY);
  EXPECT_EQ(Half(-INFINITY).bits, infinity + 0x8000);
  for (int bits = infinity + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(widen<Half>(bits)));
  // Truncation would turn the first of these into infinity, and rounding the others into zero.
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(Half(std::bit_cast<float>(nan)))));
  }
}

TEST(DType, BFloat16IsExactAndRoundsTiesToEven) { check_format<BFloat16>(7, 127); }

TEST(DType, Float16IsExactAndRoundsTiesToEven) { check_format<Float16>(10, 15); }

TEST(DType, NamesAndSizes) {
  const auto check = [](DType dtype, std::string_view name, int64_t size) {
    EXPECT_TRUE(to_string(dtype) == name && parse_dtype(name) == dtype && size_of(dtype) == size)
        << name;
  };
  check(kDTypeOf<float>, "float32", 4);
  check(kDTypeOf<BFloat16>, "bfloat16", 2);
  check(kDTypeOf<Float16>, "float16", 2);
  check(kDTypeOf<int8_t>, "int8", 1);
  check(kDTypeOf<bool>, "bool", 1);
  check(kDTypeOf<int32_t>, "int32", 4);
  check(kDTypeOf<int64_t>, "int64", 8);
  EXPECT_TRUE(refuses([] { parse_dtype("float64"); }, {"dtype", "float64", "bfloat16"}));
}

TEST(View, IsRowMajorAndSlices) {
  const Array numbers = consecutive({2, 3, 2});
  const ConstView view(numbers.data, DType::kInt64, {2, 3, 2});
  EXPECT_EQ(elements(view.slice(1, 1, 2)), (std::vector<double>{2, 3, 8, 9}));
  EXPECT_TRUE(refuses([&] { (void)view.slice(1, 2, 4); }, {"slice"}));
  EXPECT_TRUE(refuses([&] { (void)view.slice(3, 0, 0); }, {"slice"}));
  EXPECT_TRUE(refuses([&] { ConstView(view.data, view.dtype, {1, 1, 1, 1, 1}); }, {"shape"}));
  EXPECT_TRUE(refuses([&] { ConstView(view.data, view.dtype, {1, 1}, {1}); }, {"strides"}));
  static_assert(!std::is_constructible_v<ConstView, std::vector<int32_t>>, "it would dangle");
}

}  // namespace
}  // namespace splitfuse::test
