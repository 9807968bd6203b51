#pragma once

// PyTorch's float8_e4m3fn and float8_e5m2: a sign, an exponent and a mantissa in one byte.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "format/format.hpp"

namespace splitfuse::detail {

/// A magnitude is a byte less its sign.
struct Float8 {
  int mantissa_bits;
  int bias;
  int largest;  ///< The largest finite magnitude.
  bool has_infinity;

  /// Rounds ties to even and saturates, infinity too.
  [[nodiscard]] constexpr uint8_t encode(float number) const {
    const auto word = std::bit_cast<uint32_t>(number);
    const uint32_t rest = word & 0x7FFFFFFFU;
    const uint32_t dropped = 23 - mantissa_bits;
    const uint32_t least_normal = (128U - bias) << 23U;
    // Adding this leaves a subnormal's steps in the last bits.
    const auto rounder = std::bit_cast<float>(least_normal + (dropped << 23U));
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + rounder) -
                               std::bit_cast<uint32_t>(rounder);
    const uint32_t rebiased = rest - least_normal + (1U << 23U);
    const uint32_t normal =
        (rebiased + (1U << (dropped - 1)) - 1 + (rebiased >> dropped & 1U)) >> dropped;
    const uint32_t finite = std::min<uint32_t>(rest < least_normal ? subnormal : normal, largest);
    return (rest > 0x7F800000U ? 0x7FU : finite) | (word >> 24U & 0x80U);
  }

  [[nodiscard]] constexpr float decode(uint8_t byte) const {
    const int magnitude = byte & 0x7F;
    const auto step = std::bit_cast<float>((128 - bias - mantissa_bits) << 23);
    float number = std::bit_cast<float>((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23));
    if (magnitude >> mantissa_bits == 0) number = static_cast<float>(magnitude) * step;
    if (magnitude > largest) number = std::numeric_limits<float>::quiet_NaN();
    if (magnitude == largest + 1 && has_infinity) number = std::numeric_limits<float>::infinity();
    return byte == magnitude ? number : -number;
  }
};

inline constexpr Float8 kE4m3{
    .mantissa_bits = 3, .bias = 7, .largest = 0x7E, .has_infinity = false};
inline constexpr Float8 kE5m2{
    .mantissa_bits = 2, .bias = 15, .largest = 0x7B, .has_infinity = true};

template <const Float8& Type>
constexpr Format float8_format(std::string_view name) {
  return {.name = name,
          .is_coarse = true,
          .has_static_scales = true,
          .encode =
              [](const float* numbers, int64_t dim, std::byte* row) {
                for (int64_t at = 0; at < dim; ++at) row[at] = std::byte{Type.encode(numbers[at])};
              },
          .decode =
              [](const std::byte* row, int64_t dim, float* numbers) {
                for (int64_t at = 0; at < dim; ++at)
                  numbers[at] = Type.decode(static_cast<uint8_t>(row[at]));
              }};
}

inline constexpr Format kE4m3Format = float8_format<kE4m3>("float8_e4m3fn");
inline constexpr Format kE5m2Format = float8_format<kE5m2>("float8_e5m2");

}  // namespace splitfuse::detail
