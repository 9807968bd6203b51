#pragma once

// Kernels keep scores as powers of 2, and callers give and get them as powers of e.
//
// The largest floats would overflow in that conversion, and a finite bias would turn into -inf. So
// beyond 2^100 it only shifts a number. That keeps their order, which is all that the softmax can
// tell of numbers so far apart.

#include <cmath>
#include <numbers>

namespace splitfuse::detail {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;
inline constexpr float kLargestScaled = 0x1p100F;
inline constexpr float kShiftBeyond = kLargestScaled * (kLog2E - 1);

inline float to_base_2(float score) {
  return std::abs(score) <= kLargestScaled ? score * kLog2E
                                           : score + std::copysign(kShiftBeyond, score);
}

/// The natural logarithm of sum * 2^largest. Only a bias or a sink logit can have been shifted.
inline float to_lse(float largest, float sum, bool may_be_shifted) {
  if (may_be_shifted && std::abs(largest) > kLargestScaled * kLog2E) {
    return largest - std::copysign(kShiftBeyond, largest) + std::log(sum);
  }
  return std::fma(largest, std::numbers::ln2_v<float>, std::log(sum));
}

}  // namespace splitfuse::detail
