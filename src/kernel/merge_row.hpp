#pragma once

// The one merge: key pieces, shared prefixes and ranks all join here.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "kernel/kernels.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {

inline constexpr float kEmptyLse = -std::numeric_limits<float>::infinity();

struct PartialRow {
  const std::byte* out;
  DType dtype;
  float lse;
};

/// Merges part(0) to part(count - 1) into `out`, which may be one of them, and returns the LSE.
template <class Part>
float merge_row(const Kernels& kernels, int64_t count, const Part& part, int64_t dim,
                std::byte* out, DType dtype) {
  float largest = kEmptyLse;
  for (int64_t index = 0; index < count; ++index) largest = std::max(largest, part(index).lse);

  std::array<float, limits::kMaxHeadDim> sum;
  std::fill_n(sum.begin(), dim, 0.0F);
  float total = 0;
  for (int64_t index = 0; index < count; ++index) {
    const PartialRow row = part(index);
    if (row.lse == kEmptyLse) continue;  // Its output may hold anything.
    const float weight = std::exp(row.lse - largest);
    kernels.add_row(row.out, row.dtype, dim, weight, sum.data());
    total += weight;
  }
  if (total != 0) {
    for (int64_t channel = 0; channel < dim; ++channel) sum[channel] /= total;
  }
  kernels.narrow_row(sum.data(), dim, out, dtype);
  return total == 0 ? kEmptyLse : largest + std::log(total);
}

}  // namespace splitfuse
