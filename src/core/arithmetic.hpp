#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "core/require.hpp"

namespace splitfuse::detail {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
constexpr int64_t round_down(int64_t value, int64_t step) { return value / step * step; }

/// No address space is larger, and sums of a few such sizes still fit 64 bits.
inline constexpr int64_t kMaxBytes = int64_t{1} << 56;

/// The product of sizes, refused when no machine could hold that many of `what`.
inline int64_t checked_product(std::string_view what, std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    require(!__builtin_mul_overflow(product, size, &product) && product <= kMaxBytes,
            "{} would take more than 2^56 bytes", what);
  }
  return product;
}

}  // namespace splitfuse::detail
