#pragma once

// The one merge: key splits, shared prefixes and ranks all join here.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "cpu/routines.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {

inline constexpr float kEmptyLse = -std::numeric_limits<float>::infinity();

struct PartialRow {
  const std::byte* out;
  DType dtype;
  PartialWeight weight;
};

inline float lse_of(PartialWeight weight) {
  return weight.sum == 0 ? kEmptyLse : weight.largest + std::log(weight.sum);
}

/// Merges part(0) to part(count - 1) into `out`, which may be one of them, and returns its weight.
template <class Part>
PartialWeight merge_row(const Routines& code, int64_t count, const Part& part, int64_t dim,
                        std::byte* out, DType dtype) {
  float largest = kEmptyLse;
  for (int64_t index = 0; index < count; ++index) {
    largest = std::max(largest, part(index).weight.largest);
  }

  // Only a few parts at a time are summed in float32, which would lose the small ones among many.
  constexpr int64_t kGroup = 32;
  std::array<float, limits::kMaxHeadDim> group;
  double total = 0;
  const auto sum_group = [&](int64_t first) {
    std::fill_n(group.begin(), dim, 0.0F);
    for (int64_t index = first; index < std::min(first + kGroup, count); ++index) {
      const PartialRow row = part(index);
      // An empty part's output may hold anything.
      if (row.weight.largest == kEmptyLse && !std::isnan(row.weight.sum)) continue;
      const float weight = std::exp(row.weight.largest - largest) * row.weight.sum;
      code.add_row(row.out, row.dtype, dim, weight, group.data());
      total += weight;
    }
  };
  const auto factor = [&] { return total == 0 ? 1 : 1 / total; };
  if (count <= kGroup) {
    sum_group(0);
    code.narrow_scaled_row(group.data(), dim, static_cast<float>(factor()), 0.0F, out, dtype);
    return {largest, static_cast<float>(total)};
  }

  std::array<double, limits::kMaxHeadDim> sum;
  std::fill_n(sum.begin(), dim, 0.0);
  for (int64_t first = 0; first < count; first += kGroup) {
    sum_group(first);
    for (int64_t channel = 0; channel < dim; ++channel) sum[channel] += group[channel];
  }
  std::transform(sum.begin(), sum.begin() + dim, group.begin(),
                 [by = factor()](double each) { return static_cast<float>(each * by); });
  code.narrow_row(group.data(), dim, out, dtype);
  return {largest, static_cast<float>(total)};
}

}  // namespace splitfuse::detail
