#pragma once

// Moves rows into a cache's basis and out of it. Saved caches depend on every detail of H.
//
// H flips signs and applies a Walsh-Hadamard transform, to the longest power of two of channels at
// the start of a row. If channels are left, it does the same to as many at the end.

#include <array>
#include <bit>
#include <cmath>

#include "cpu/simd/simd.hpp"
#include "format/basis.hpp"
#include "splitfuse/limits.hpp"

SPLITFUSE_TARGET_BEGIN

/// Those for the start of a row, then those for its end: the top bits of Knuth's MMIX generator.
inline constexpr auto kRotationSigns = [] {
  std::array<float, 2 * limits::kMaxHeadDim> signs{};
  uint64_t state = 0;
  for (float& sign : signs) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    sign = state >> 63U == 0 ? 1 : -1;
  }
  return signs;
}();

/// The stages of the transform that stay within a vector.
template <int Distance = 1, int... Lane>
SPLITFUSE_INLINE Floats hadamard_lanes(Floats x, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Distance < kLanes) {
    const Floats signs{((Lane & Distance) == 0 ? 1.0F : -1.0F)...};
    return hadamard_lanes<2 * Distance>(
        fma(x, signs, __builtin_shufflevector(x, x, (Lane ^ Distance)...)), lanes);
  }
  return x;
}

template <class Unit>
SPLITFUSE_INLINE void hadamard_units(float* row, int size) {
  constexpr int kWidth = sizeof(Unit) / sizeof(float);
  for (int distance = kWidth; distance < size; distance *= 2) {
    for (int at = 0; at < size; at = (at + kWidth + distance) & ~distance) {
      const auto first = load<Unit>(row + at);
      const auto second = load<Unit>(row + at + distance);
      store(row + at, first + second);
      store(row + at + distance, first - second);
    }
  }
}

/// Not normalised. `size` is a power of two.
inline void hadamard(float* row, int size) {
  if (size < kLanes) return hadamard_units<float>(row, size);
  for (int at = 0; at < size; at += kLanes)
    store(row + at, hadamard_lanes(load(row + at), LaneIndices{}));
  hadamard_units<Floats>(row, size);
}

template <bool Inverse>
void rotate(float* row, int dim) {
  if (dim == 0) return;
  const auto size = static_cast<int>(std::bit_floor(static_cast<unsigned>(dim)));
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  const auto turn = [&](bool at_end) {
    if (at_end && size == dim) return;
    float* first = at_end ? row + dim - size : row;
    const float* signs = &kRotationSigns[at_end ? limits::kMaxHeadDim : 0];
    if (Inverse) hadamard(first, size);
    for (int at = 0; at < size; at += kLanes)
      narrow(first + at, widen(first + at, size - at) * load(signs + at) * factor, size - at);
    if (!Inverse) hadamard(first, size);
  };
  turn(Inverse);
  turn(!Inverse);
}

inline void add_center(const float* center, float weight, float* row, int dim) {
  for (int at = 0; center != nullptr && at < dim; at += kLanes) {
    const int left = dim - at;
    narrow(row + at, fma(widen(center + at, left), splat(weight), widen(row + at, left)), left);
  }
}

inline void enter_basis(const RowBasis& basis, float* row, int dim) {
  add_center(basis.center, -1, row, dim);
  if (!basis.rotates) return;
  rotate<false>(row, basis.split);
  rotate<false>(row + basis.split, dim - basis.split);
}

/// For a sum of stored rows whose weights add up to `weight`.
inline void leave_basis(const RowBasis& basis, float weight, float* row, int dim) {
  if (basis.rotates) {
    rotate<true>(row, basis.split);
    rotate<true>(row + basis.split, dim - basis.split);
  }
  add_center(basis.center, weight, row, dim);
}

SPLITFUSE_TARGET_END
