#pragma once

// Moves rows into a cache's basis and out of it. Saved caches depend on every detail of H.
//
// H flips signs and applies a Walsh-Hadamard transform, to the longest power of two of channels at
// the start of a row. If channels are left, it does the same to as many at the end.

#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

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

/// Those among a few vectors, which it then stores.
template <int Count>
SPLITFUSE_INLINE void hadamard_vectors(Floats (&x)[Count], float* first, int stride = kLanes) {
  SPLITFUSE_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; ++index) {
      if ((index & distance) == 0) continue;
      const Floats other = x[index - distance];
      x[index - distance] = other + x[index];
      x[index] = other - x[index];
    }
  }
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) store(first + index * stride, x[index]);
}

/// The stages from `distance` on, a `Unit` of channels at a time.
template <class Unit>
SPLITFUSE_INLINE void hadamard_stages(float* row, int size, int distance) {
  constexpr int kWidth = std::is_same_v<Unit, float> ? 1 : kLanes;
  for (; distance < size; distance *= 2) {
    for (int at = 0; at < size; at = (at + kWidth + distance) & ~distance) {
      const auto first = load<Unit>(row + at);
      const auto second = load<Unit>(row + at + distance);
      store(row + at, first + second);
      store(row + at + distance, first - second);
    }
  }
}

/// Not normalised. `size` is a power of two. The first stages keep `Count` vectors in registers.
template <int Count = 4>
SPLITFUSE_INLINE void hadamard(float* row, int size) {
  if (size < Count * kLanes) {
    if constexpr (Count == 1)
      return hadamard_stages<float>(row, size, 1);
    else
      return hadamard<1>(row, size);
  }
  for (float* first = row; first < row + size; first += Count * kLanes) {
    Floats x[Count];
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; ++index)
      x[index] = hadamard_lanes(load(first + index * kLanes), LaneIndices{});
    hadamard_vectors(x, first);
  }
  hadamard_stages<Floats>(row, size, Count * kLanes);
}

/// Calls turn(first channel, size, signs, factor) for the start of a row, and then for its end.
template <bool Backwards = false, class Turn>
SPLITFUSE_INLINE void for_each_turn(int dim, const Turn& turn) {
  const auto size = static_cast<int>(std::bit_floor(static_cast<unsigned>(dim)));
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for (const bool at_end : {Backwards, !Backwards}) {
    if (at_end && size == dim) continue;
    turn(at_end ? dim - size : 0, size, &kRotationSigns[at_end ? limits::kMaxHeadDim : 0], factor);
  }
}

template <bool Inverse>
void rotate(float* row, int dim) {
  if (dim == 0) return;
  for_each_turn<Inverse>(dim, [&](int channel, int size, const float* signs, float factor) {
    float* first = row + channel;
    if (Inverse) hadamard(first, size);
    int at = 0;
    for (; at + kLanes <= size; at += kLanes)
      store(first + at, load(first + at) * load(signs + at) * factor);
    for (; at < size; ++at) first[at] *= signs[at] * factor;
    if (!Inverse) hadamard(first, size);
  });
}

/// The stages from `distance` on, for `size` vectors. Each pass over them takes up to `Count`.
template <int Count = kAccumulators>
SPLITFUSE_INLINE void hadamard_passes(float* vectors, int size, int distance) {
  for (; distance * Count <= size; distance *= Count) {
    for (int at = 0; at < size;
         at = (at + 1 + (Count - 1) * distance) & ~((Count - 1) * distance)) {
      Floats x[Count];
      SPLITFUSE_UNROLL
      for (int index = 0; index < Count; ++index)
        x[index] = load(vectors + (at + index * distance) * kLanes);
      hadamard_vectors(x, vectors + at * kLanes, distance * kLanes);
    }
  }
  if constexpr (Count > 2) hadamard_passes<Count / 2>(vectors, size, distance);
}

/// A vector of rows at once, given as [channel][row]. They have at least eight channels.
inline void rotate_columns(float* columns, int dim) {
  for_each_turn(dim, [&](int channel, int size, const float* signs, float factor) {
    float* first = columns + channel * kLanes;
    for (int at = 0; at < size; at += 8) {
      Floats x[8];
      SPLITFUSE_UNROLL
      for (int index = 0; index < 8; ++index)
        x[index] = load(first + (at + index) * kLanes) * (signs[at + index] * factor);
      hadamard_vectors(x, first + at * kLanes);
    }
    hadamard_passes(first, size, 8);
  });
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
