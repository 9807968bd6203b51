#pragma once

// The pipelined kernel's products where AVX2 needs its own.

#include <algorithm>
#include <bit>

#include "cpu/kernels/pipelined_products.hpp"

SPLITFUSE_TARGET_BEGIN

/// Seven or eight rows have registers for one vector of keys or values, which would take a load for
/// each product. So they go as two halves of four.
constexpr bool goes_in_halves(int rows) { return kNarrowSlices && rows > 6; }

/// As `score_slice`.
template <class S, class Decode>
[[gnu::noinline]] void score_in_halves(const SliceWork& work, const float* queries,
                                       const SliceRows& rows) {
  const int64_t dim = work.keys.dim;
  const float factor = work.factor;
  float* scores = work.scores;
  const auto [now, later, count] = rows;
  for (int64_t first = 0; first < count; first += 2, scores += 2 * S::kWidth) {
    const KeyGroup<2, true> keys{{now[first], now[first + 1]}, {later[first], later[first + 1]}};
    const KeyGroup<2, false> again{{now[first], now[first + 1]}, {}};
    Floats low[2];
    Floats high[2];
    multiply_keys<S, 4>(Decode(), queries, keys, 0, dim, low);
    multiply_keys<S, 4>(Decode(), queries + 4 * kLanes, again, 0, dim, high);
    const Floats by_key[] = {low[0], high[0], low[1], high[1]};
    write_folded<S, 8, 2>(by_key, factor, scores);
  }
}

/// As `add_slice`. A line takes several passes, which share the rows to prefetch.
template <int Rows, class Decode, int Vectors>
[[gnu::noinline]] void add_narrow(const SliceWork& work, const Block& block, const SliceRows& rows,
                                  int64_t channel) {
  constexpr int kWidth = std::bit_ceil(unsigned{Rows});
  constexpr int kParts = goes_in_halves(Rows) ? 2 : 1;
  constexpr int kShares = std::clamp(kParts * kVectorsPerLine<Decode> / Vectors, 1, 4);
  const int64_t dim = work.values.dim;
  const auto [now, later, count] = rows;
  for (unsigned pass = 0; channel + Vectors * kLanes <= dim; ++pass) {
    const auto first_row = static_cast<int>(pass % kParts * 4);
    ValueFetcher<Decode, Vectors, false> fetcher(later + pass % kShares, channel, dim);
    Floats sums[Rows / kParts][Vectors] = {};
    const float* weights = work.weights + first_row;
    int64_t first = 0;
    do {
      SPLITFUSE_UNROLL
      for (int64_t key = 0; key < 4; ++key, weights += kWidth) {
        if (key % kShares == 0) fetcher.fetch(key);
        add_products<false>(Decode(), now + first + key, channel, weights, sums);
      }
      fetcher.advance();
    } while ((first += 4) != count);
    settle(sums);
    add_sums(sums, block, channel, dim, first_row);
    if (pass % kParts == kParts - 1) channel += Vectors * kLanes;
  }
  if constexpr (Vectors * kLanes > kLine) {
    if (channel != dim) add_narrow<Rows, Decode, Vectors / 2>(work, block, rows, channel);
  }
}

SPLITFUSE_TARGET_END
