#pragma once

// The matrix kernel's products with fewer loads, for a CPU that loads about one vector a cycle.
// Two steps lie side by side in the lanes, so one load repeats both words of a column, and meets
// twice as many vectors of rows. The two halves of each sum are added at the end.

#include "cpu/kernels/packing.hpp"

SPLITFUSE_TARGET_BEGIN

/// Within each four lanes: the first two of a and b in turn, or with `From` 2 the other two.
template <int From, int... Lane>
SPLITFUSE_INLINE Floats zip_in_quads(Floats a, Floats b,
                                     std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + From + Lane / 2 % 2 + Lane % 2 * kLanes)...);
}

/// Reorders [step][Width] in place, so that each word lies beside its like of the next step.
template <int Width>
void double_steps(float* words, int64_t steps) {
  constexpr int kVectors = Width / kLanes;
  for (const float* const end = words + steps * Width; words < end; words += 2 * Width) {
    Floats both[2 * kVectors];
    SPLITFUSE_UNROLL
    for (int index = 0; index < 2 * kVectors; ++index) both[index] = load(words + index * kLanes);
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float* target = words + 2 * vector * kLanes;
      store(target, zip_in_quads<0>(both[vector], both[kVectors + vector], LaneIndices{}));
      store(target + kLanes, zip_in_quads<2>(both[vector], both[kVectors + vector], LaneIndices{}));
    }
  }
}

SPLITFUSE_INLINE Floats load_two_words(const float* source) {
  using Longs = int64_t __attribute__((vector_size(sizeof(Floats))));
  return as<Floats>(load<int64_t>(source) + Longs{});
}

/// From the sums of a vector of rows' even and odd steps, to their totals.
template <class Sum>
SPLITFUSE_INLINE Sum add_steps(Sum first, Sum second) {
  return add_neighbours<1, 4>(first, second, LaneIndices{});
}

/// Sets sums[column] to the products of doubled `rows` and a column, over `steps` rounded up to
/// eight. The columns are packed keys as they are, or else a panel of doubled values.
template <bool Pairs, bool AreKeys, class Sum, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply_doubled(Sum (&sums)[Columns][Vectors], const float* rows,
                                       const float* columns, int64_t steps) {
  constexpr int kRun = 8;
  SPLITFUSE_UNROLL
  for (int first = 0; first < Columns; first += Columns / 2) {
    Sum halves[Columns / 2][2 * Vectors] = {};
    int64_t start = 0;
    do {
      const float* run =
          columns + (AreKeys ? (start & -kLine) * kPanel + (start & (kLine - 1)) : start * kPanel);
      asm("" : "+r"(run));  // GCC would keep each column's offset in a register of its own.
      SPLITFUSE_UNROLL
      for (int step = 0; step < kRun; step += 2) {
        Floats row[2 * Vectors];
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < 2 * Vectors; ++vector)
          row[vector] = load(rows + ((start + step) * Vectors + vector) * kLanes);
        SPLITFUSE_UNROLL
        for (int column = first; column < first + Columns / 2; ++column) {
          const Floats words =
              load_two_words(run + (AreKeys ? column * kLine + step
                                            : step * kPanel + column / 2 % 2 * kLanes +
                                                  column / 4 * 4 + column % 2 * 2));
          SPLITFUSE_UNROLL
          for (int vector = 0; vector < 2 * Vectors; ++vector) {
            Sum& sum = halves[column - first][vector];
            sum = multiply_add<Pairs>(row[vector], words, sum);
          }
        }
      }
    } while ((start += kRun) < steps);
    settle(halves);
    SPLITFUSE_UNROLL
    for (int index = 0; index < Columns / 2 * Vectors; ++index) {
      const Sum* both = &halves[index / Vectors][index % Vectors * 2];
      sums[first + index / Vectors][index % Vectors] = add_steps(both[0], both[1]);
    }
  }
}

SPLITFUSE_TARGET_END
