#pragma once

// The streaming kernel's second product: weights times values. A pass goes through a tile's keys
// with a few rows of some channels in the accumulators.

#include <algorithm>
#include <bit>

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"

SPLITFUSE_TARGET_BEGIN

/// The most rows in a pass. Eight read and convert each value less often, and four take fewer
/// loads.
template <class Decode>
inline constexpr int kPassRows = (kVectorsPerRead<Decode> <= 2 && Target::kConvertsInPassing) ? 8
                                                                                              : 4;
template <>
inline constexpr int kPassRows<Decoder<float>> = Target::kFloatPassRows;

/// A block of 9 to 12 rows takes them in one pass, since a second would convert each value again
/// for a few products. Only the float formats have such passes, which are slow to compile.
template <class Decode>
inline constexpr int kWholeBlockRows = kPassRows<Decode> == 8 &&
                                               (std::is_same_v<Decode, Decoder<float>> ||
                                                std::is_same_v<Decode, Decoder<Float16>> ||
                                                std::is_same_v<Decode, Decoder<BFloat16>> ||
                                                std::is_same_v<Decode, UnzippingDecoder>)
                                           ? 12
                                           : 0;

/// Of channels in a pass. Narrow vectors need all the accumulators to hide the latency of their
/// products, however few the rows.
constexpr int value_vectors(int rows) {
  return kAccumulators / (Target::kFillsAccumulators && rows < 3 ? rows : std::clamp(rows, 4, 8));
}

/// Cuts a row's channels into passes.
struct Passes {
  int usual;  ///< Vectors in a pass.
  int spare;  ///< With registers to spare, a row's last one or two vectors join the pass before
              ///< them.

  /// The vectors that the next pass takes, of those `left`.
  [[nodiscard]] constexpr int64_t take(int64_t left) const {
    if (usual == 3 && left == 4) return 2;  // A lone vector would take a load for each product.
    if (left >= usual) return left <= usual + spare ? left : usual;
    return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(left)));
  }

  /// The sizes of passes, in the order in which a row may need them: 4, 5, 6, 2, 1, for example.
  [[nodiscard]] constexpr int after(int vectors) const {
    if (vectors >= usual && vectors < usual + spare) return vectors + 1;
    return (std::min(vectors, usual) + 1) / 2;
  }
};

constexpr Passes passes_for(int rows) {
  return {value_vectors(rows), Target::kSpareVectors / ((rows + 3) / 4)};
}

/// For the prefetcher: of all the passes at one key, or pair of keys. Spare vectors add a round.
constexpr int value_rounds(int rows, int dim) {
  const unsigned vectors = dim / kLanes;
  const unsigned usual = value_vectors(rows);
  return static_cast<int>(vectors / usual) + std::popcount(vectors % usual);
}

struct WeightedValues {
  const Block& block;  ///< Its sums are [row][channel], padded to whole lines.
  const float* weights;
  const KeyTile& tile;
  KeyRange keys;
  /// Takes the keys in the order 1, 0, 3, 2. At a steady stride the CPU's own prefetcher would run
  /// on past the end of each page and hold up the loads, which costs a seventh on pages of 16 keys.
  bool staggers;
};

/// A key's, or a pair's, vectors of channels times its weight in each row.
template <bool Pairs, class Decode, int Rows, int Vectors>
SPLITFUSE_INLINE void add_products(Decode decode, const std::byte* const* values, int64_t channel,
                                   const float* weights, Floats (&sums)[Rows][Vectors]) {
  Floats v[Vectors];
  load_values<Pairs>(decode, values, channel, v);
  SPLITFUSE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      Floats& sum = sums[row][vector];
      sum = multiply_add<Pairs>(load_word(weights + row), v[vector], sum);
    }
  }
}

/// Adds to `Vectors` vectors of channels of `Rows` rows of the block's sums.
template <bool Pairs, int Rows, int Vectors, class Decode>
SPLITFUSE_INLINE void add_pass(Decode decode, const WeightedValues& from, int64_t first_row,
                               int64_t channel, Prefetcher::Cursor& ahead) {
  constexpr int kKeys = Pairs ? 2 : 1;
  constexpr int kUnzipped = kUnzippedRun<Pairs, Decode>;
  // A whole tile's bursts at once would stall the loads behind them.
  constexpr int kRun = Prefetcher::kStepsInLoops ? (Rows > 4 ? 4 : 2)
                                                 : std::min<int>(2 * std::bit_ceil(unsigned{Rows}),
                                                                 kAccumulators / kKeys);
  constexpr int kPerBurst = Rows > 4 ? kRun : kRoundsPerBurst<Decode>;
  constexpr int kRounds = Vectors > value_vectors(Rows) ? 2 : 1;
  constexpr int kBursts = std::is_same_v<Decode, Decoder<float>> ? kRounds : 1;
  const auto& [block, weights, tile, keys, staggers] = from;
  const int64_t width = block.width;
  Floats sums[Rows][Vectors] = {};
  const std::byte* const* values = tile.value_rows + keys.lo;
  const int64_t aside = Prefetcher::kStepsInLoops && Rows <= 4 && staggers ? 1 : 0;
  const float* weight = weights + (keys.lo / kKeys + aside) * width + first_row;
  const int64_t to_next[] = {(1 - 2 * aside) * width, (1 + 2 * aside) * width};
  const int64_t turns[] = {aside * kKeys, -aside * kKeys};
  do {
    ahead.before_loop(kRun);
    SPLITFUSE_UNROLL
    for (int step = 0; step < kRun; weight += to_next[step++ % 2], values += kKeys) {
      if constexpr (Rows > 8) {
        if (step % 2 == 0) ahead.in_loop(3);  // The rounds of three passes of four rows.
      } else if (Rows < 4 && step % kPerBurst == 0) {
        ahead.in_light_loop(kPerBurst * kRounds / kBursts);
        if constexpr (kBursts > 1) ahead.in_light_loop(kPerBurst);
      } else if (step % kPerBurst == 0) {
        ahead.in_loop(kPerBurst * kRounds / kBursts);
        if constexpr (kBursts > 1) ahead.in_loop(kPerBurst);
      }
      add_products<Pairs>(decode, values + turns[step % 2], channel, weight, sums);
    }
  } while (values != tile.value_rows + keys.hi);
  settle(sums);

  const int64_t stride = round_up(tile.source().values.dim, kLine);
  float* output = block.outputs + first_row * stride + channel;
  SPLITFUSE_UNROLL
  for (int row = 0; row < Rows; ++row, output += stride) {
    const Floats decay = splat(block.decay[0][first_row + row]);
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      if constexpr (kUnzipped != 0) {
        if (vector % 2 == 0 && vector + 1 < Vectors) {
          zip<kUnzipped>(sums[row][vector], sums[row][vector + 1], LaneIndices{});
        }
      }
      if constexpr (kSumFactor<Decode> != 1) sums[row][vector] *= kSumFactor<Decode>;
      store(output + vector * kLanes,
            fma(load(output + vector * kLanes), decay, sums[row][vector]));
    }
  }
}

/// The same for the rows [first_row, end_row) and the channels from `channel` on, in passes of
/// `Vectors` vectors and then of the next sizes.
template <bool Pairs, int Rows, int Vectors = value_vectors(Rows), class Decode>
[[gnu::noinline]] void add_passes(Decode decode, WeightedValues from, int first_row, int end_row,
                                  Prefetcher::Cursor& cursor, int64_t channel = 0) {
  const int64_t dim = from.tile.source().values.dim;
  Prefetcher::Cursor ahead = cursor;
  for (; passes_for(Rows).take((dim - channel) / kLanes) == Vectors; channel += Vectors * kLanes) {
    for (int row = first_row; row < end_row; row += Rows) {
      add_pass<Pairs, Rows, Vectors>(decode, from, row, channel, ahead);
    }
  }
  cursor = ahead;
  if constexpr (Vectors > kVectorsPerRead<Decode>) {
    if (channel == dim) return;
    add_passes<Pairs, Rows, passes_for(Rows).after(Vectors)>(decode, from, first_row, end_row,
                                                             cursor, channel);
  }
}

/// Adds to all the block's sums from `first_row` on: `Rows` rows at a time, and then the rest.
template <bool Pairs, class Decode, int Rows = kPassRows<Decode>>
[[gnu::noinline]] void add_rows(Decode decode, const WeightedValues& from,
                                Prefetcher::Cursor& cursor, int first_row = 0) {
  const int end_row = from.block.num_rows - (from.block.num_rows - first_row) % Rows;
  if (first_row < end_row) add_passes<Pairs, Rows>(decode, from, first_row, end_row, cursor);
  if constexpr (Rows > 1) {
    if (end_row == from.block.num_rows) return;
    add_rows<Pairs, Decode, std::min(Rows - 1, 4)>(decode, from, cursor, end_row);
  }
}

/// Adds to all the block's sums.
template <bool Pairs, class Decode, int Rows = kWholeBlockRows<Decode>>
SPLITFUSE_INLINE void add_values(Decode decode, const WeightedValues& from,
                                 Prefetcher::Cursor& cursor) {
  if constexpr (Rows > 8) {
    if (from.block.num_rows == Rows) return add_passes<Pairs, Rows>(decode, from, 0, Rows, cursor);
    add_values<Pairs, Decode, Rows - 1>(decode, from, cursor);
  } else {
    add_rows<Pairs>(decode, from, cursor);
  }
}

SPLITFUSE_TARGET_END
