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

/// Merges part(0) to part(count - 1) into `out`, which may be one of them, and returns the LSE.
template <class Part>
float merge_row(const Routines& code, int64_t count, const Part& part, int64_t dim, std::byte* out,
                DType dtype) {
  float largest = kEmptyLse;
  for (int64_t index = 0; index < count; ++index) {
    largest = std::max(largest, part(index).weight.largest);
  }

  // Only a few parts at a time are summed in float32, which would lose the small ones among many.
  constexpr int64_t kGroup = 32;
  std::array<float, limits::kMaxHeadDim> group;
  std::array<double, limits::kMaxHeadDim> sum;
  std::fill_n(sum.begin(), dim, 0.0);
  double total = 0;
  for (int64_t first = 0; first < count; first += kGroup) {
    std::fill_n(group.begin(), dim, 0.0F);
    for (int64_t index = first; index < std::min(first + kGroup, count); ++index) {
      const PartialRow row = part(index);
      // An empty part's output may hold anything.
      if (row.weight.largest == kEmptyLse && !std::isnan(row.weight.sum)) continue;
      const float weight = std::exp(row.weight.largest - largest) * row.weight.sum;
      code.add_row(row.out, row.dtype, dim, weight, group.data());
      total += weight;
    }
    for (int64_t channel = 0; channel < dim; ++channel) sum[channel] += group[channel];
  }
  const double factor = total == 0 ? 1 : 1 / total;
  for (int64_t channel = 0; channel < dim; ++channel) {
    group[channel] = static_cast<float>(sum[channel] * factor);
  }
  code.narrow_row(group.data(), dim, out, dtype);
  return total == 0 ? kEmptyLse : largest + std::log(static_cast<float>(total));
}

}  // namespace splitfuse::detail
