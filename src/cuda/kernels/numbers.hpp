#pragma once

// Finding, loading and storing single numbers.

#include <cmath>
#include <limits>

#include "cuda/kernels/primitives.hpp"

namespace splitfuse::detail::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = 1.44269504F;

/// What a thread copies at once.
struct alignas(kChunkBytes) Chunk {
  uint16_t numbers[kChunkBytes / 2];
};
inline constexpr int kChunkNumbers = kChunkBytes / 2;

SPLITFUSE_DEVICE int lane_index() { return thread_index() % kLanes; }
SPLITFUSE_DEVICE int warp_index() { return thread_index() / kLanes; }

SPLITFUSE_DEVICE std::byte* row_at(const Rows& rows, int64_t first, int64_t second, int64_t third) {
  return rows.data + (first * rows.strides[0] + second * rows.strides[1] + third * rows.strides[2]);
}

SPLITFUSE_DEVICE float load_number(const std::byte* row, DType dtype, int index = 0) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[index];
  return dtype == DType::kBFloat16 ? widen<DType::kBFloat16>(bits) : widen<DType::kFloat16>(bits);
}

SPLITFUSE_DEVICE void store_number(std::byte* row, DType dtype, int index, float number) {
  if (dtype == DType::kFloat32) {
    reinterpret_cast<float*>(row)[index] = number;
    return;
  }
  reinterpret_cast<uint16_t*>(row)[index] =
      static_cast<uint16_t>(dtype == DType::kBFloat16 ? pack<DType::kBFloat16>(number, 0)
                                                      : pack<DType::kFloat16>(number, 0));
}

}  // namespace splitfuse::detail::cuda
