#pragma once

// A hidden key has the weight 0, but 0 x NaN is NaN. So where a tile hides keys from some rows, the
// numbers of its values that are not finite are cleared, and added afterwards for the rows that see
// them. The other rows run the very same arithmetic as if those numbers had been finite.

#include "cuda/kernels/numbers.hpp"

namespace splitfuse::detail::cuda {

template <DType kElement>
SPLITFUSE_DEVICE bool is_finite(uint16_t bits) {
  constexpr uint16_t kExponent = kElement == DType::kFloat16 ? 0x7C00 : 0x7F80;
  return (bits & kExponent) != kExponent;
}

/// Returns whether the chunk had any.
template <DType kElement>
SPLITFUSE_DEVICE bool clear_non_finite(Chunk& stored) {
  Chunk chunk = stored;
  bool had_any = false;
  SPLITFUSE_UNROLLED
  for (uint16_t& bits : chunk.numbers) {
    if (is_finite<kElement>(bits)) continue;
    had_any = true;
    bits = 0;
  }
  if (had_any) stored = chunk;
  return had_any;
}

}  // namespace splitfuse::detail::cuda
