#pragma once

// With channels along the lanes, each score ends as a vector to be summed. That fold is cheaper if
// two or four rows share their vectors: lane i of vector j belongs to row i ^ j. Adding two of them
// then takes one shuffle instead of two, and gives the same bits.

#include "cpu/kernels/quads.hpp"

SPLITFUSE_TARGET_BEGIN

/// How many of a block's rows share their vectors. Targets with four lanes were not timed.
constexpr int skew_for(int num_rows) {
  if (kLanes == 4 || num_rows % 2 != 0) return 1;
  return num_rows % 4 == 0 ? 4 : 2;
}

/// In place, for queries as [vector of the depth][row].
inline void skew_queries(float* queries, int width, int num_rows, int num_words) {
  for (int bit = 1; bit < skew_for(num_rows); bit *= 2) {
    const Ints stays = (counting<1>(LaneIndices{}) & bit) == 0;
    for (float* at = queries; at < queries + width * num_words; at += 2 * bit * kLanes) {
      for (float* low = at; low < at + bit * kLanes; low += kLanes) {
        const Floats first = load(low);
        const Floats second = load(low + bit * kLanes);
        store(low, stays ? first : second);
        store(low + bit * kLanes, stays ? second : first);
      }
    }
  }
}

template <class Vector>
SPLITFUSE_INLINE Vector add_swapped(Vector a, Vector b, int step) {
  return a + as<Vector>(swap_lanes(as<Floats>(b), step));
}

/// As `sum_each`, for four of the [key][row] sums of such queries.
template <int Rows, class Vector>
SPLITFUSE_INLINE Vector sum_skewed(const Vector* sums) {
  if constexpr (skew_for(Rows) == 1) {
    Vector four[] = {sums[0], sums[1], sums[2], sums[3]};
    return sum_each(four);
  } else {
    const Vector low = add_swapped(sums[0], sums[1], 1);
    const Vector high = add_swapped(sums[2], sums[3], 1);
    return skew_for(Rows) == 4 ? add_swapped(low, high, 2)
                               : add_neighbours<2, 4>(low, high, LaneIndices{});
  }
}

SPLITFUSE_TARGET_END
