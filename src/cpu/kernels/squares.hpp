#pragma once

// The matrix kernel's products on `dot_square`, which has twice the rate of `dot_pairs`. It takes
// two words each of two keys (or channels) and of two rows, so the operands are reordered in place.

#include "cpu/kernels/packing.hpp"

SPLITFUSE_TARGET_BEGIN

/// From [step][Width] to [pair of steps][Width][2].
template <int Width>
void zip_steps(float* words, int64_t steps) {
  for (const float* const end = words + steps * Width; words < end; words += 2 * Width) {
    Floats zipped[Width / kLanes][2];
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Width / kLanes; ++vector) {
      zipped[vector][0] = load(words + vector * kLanes);
      zipped[vector][1] = load(words + Width + vector * kLanes);
      zip(zipped[vector][0], zipped[vector][1], LaneIndices{});
    }
    SPLITFUSE_UNROLL
    for (int index = 0; index < 2 * Width / kLanes; ++index)
      store(words + index * kLanes, zipped[index / 2][index % 2]);
  }
}

/// In the lines of packed keys: of each four words of two keys, the first key's place gets the
/// first two of both, and the second key's place the rest.
inline void zip_keys(float* lines, int64_t num_words) {
  for (const float* const end = lines + num_words; lines < end; lines += 2 * kLine) {
    SPLITFUSE_UNROLL
    for (int word = 0; word < kLine; word += kLanes) {
      Floats first = load(lines + word);
      Floats second = load(lines + kLine + word);
      exchange<2>(first, second, LaneIndices{});
      store(lines + word, first);
      store(lines + kLine + word, second);
    }
  }
}

/// As `multiply`, for a multiple of four steps, with the strides from before the reordering.
/// Each two columns' sums are mixed until `sort_squares`.
template <int StepStride, int ColumnStride, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply_squares(Floats (&sums)[Columns][Vectors], const float* rows,
                                       const float* scalars, int steps) {
  constexpr bool kAreKeys = StepStride == 1;
  constexpr int kSecondSquare = kAreKeys ? ColumnStride : 2 * StepStride;
  for (int step = 0; step < steps; step += 4, scalars += 4 * StepStride) {
    SPLITFUSE_UNROLL
    for (int square = 0; square < 2; ++square, rows += 2 * Vectors * kLanes) {
      SPLITFUSE_UNROLL
      for (int column = 0; column < Columns; column += 2) {
        const Floats columns =
            load(scalars + square * kSecondSquare + column * (kAreKeys ? ColumnStride : 2));
        SPLITFUSE_UNROLL
        for (int pair = 0; pair < 2 * Vectors; ++pair) {
          Floats& sum = sums[column + pair % 2][pair / 2];
          sum = dot_square(columns, load(rows + pair * kLanes), sum);
        }
      }
    }
  }
}

template <int Columns, int Vectors>
SPLITFUSE_INLINE void sort_squares(Floats (&sums)[Columns][Vectors]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Columns / 2 * Vectors; ++index) {
    const int column = index / Vectors * 2;
    exchange<2>(sums[column][index % Vectors], sums[column + 1][index % Vectors], LaneIndices{});
  }
}

SPLITFUSE_TARGET_END
