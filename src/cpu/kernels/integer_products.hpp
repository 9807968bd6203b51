#pragma once

// The two products for few rows, on keys and values that are whole numbers.

#include <algorithm>

#include "cpu/codecs/integers.hpp"
#include "cpu/kernels/streaming_scores.hpp"
#include "cpu/kernels/streaming_values.hpp"

SPLITFUSE_TARGET_BEGIN

struct Int16ScoreWriter {
  using Sum = Ints;

  ScoreWriter floats;
  Floats query_units;

  template <class S>
  SPLITFUSE_INLINE void write(int64_t key, Ints products) const {
    floats.write<S>(key, __builtin_convertvector(products, Floats) * query_units);
  }
};

/// The largest int16 that splits into two signed bytes, as 256 * high + low.
inline constexpr float kLargestTwoDigits = 127 * 256 + 127;

/// The channels in a vector of bytes.
inline constexpr int kByteLanes = 4 * kLanes;

/// Stores the low halves of a vector's words, a row's channels from `channel` on, for
/// `score_by_digits`. That takes queries as [vector of bytes][step][digit], in the lanes of
/// shuffled quads. Returns what a key's offset of 128 adds to their products.
SPLITFUSE_INLINE Ints put_digits(Floats rounded, int row, int channel, float* queries) {
  const Ints whole = as<Ints>(as<Bits>(rounded) << 16) >> 16;
  float digits[2][4];
  store_bytes(digits[0], whole);
  store_bytes(digits[1], (whole + 128) >> 8);
  float* lane = queries + channel / kByteLanes * 8 * kLanes + channel % kByteLanes / 4 + row;
  SPLITFUSE_UNROLL
  for (int index = 0; index < 8; ++index)
    store(lane + index * kLanes, load<int32_t>(&digits[index % 2][index / 2 ^ row]));
  return whole * 128;
}

/// Adds a vector of bytes of each key, or half of one, to its sums for both digits.
template <bool Whole, class Decode, int Keys>
SPLITFUSE_INLINE void multiply_digits(const float* queries, const std::byte* const* keys,
                                      int64_t channel, Ints (&sums)[Keys][2],
                                      Prefetcher::Cursor& ahead) {
  Floats bytes[Keys];
  SPLITFUSE_UNROLL
  for (int key = 0; key < Keys; ++key)
    bytes[key] = Decode::template unsigned_bytes<Whole>(keys[key], channel);
  SPLITFUSE_UNROLL
  for (int step = 0; step < 4; ++step) {
    if (Whole || step % 2 == 0) ahead.step(2);
    const Floats low = load(queries + 2 * channel + 2 * step * kLanes);
    const Floats high = load(queries + 2 * channel + (2 * step + 1) * kLanes);
    SPLITFUSE_UNROLL
    for (int key = 0; key < Keys; ++key) {
      const Floats swapped = swap_lanes(bytes[key], step);
      sums[key][0] = dot_bytes(swapped, low, sums[key][0]);
      sums[key][1] = dot_bytes(swapped, high, sums[key][1]);
    }
  }
}

/// Scores four rows with byte products, by shuffled quads: see `quads.hpp`. So there is little to
/// fold, and no key is widened. The products want unsigned keys, for which `offsets` makes up.
template <class Decode>
[[gnu::noinline]] void score_by_digits(Decode /*decode*/, const float* queries, Ints offsets,
                                       int64_t dim, const KeyTile& tile, int64_t end,
                                       Int16ScoreWriter writer, Prefetcher::Cursor& cursor) {
  constexpr int kKeys = kAccumulators / 2;
  // These come on from the L2 cache to the L1 cache. On Ice Lake that would cost up to 3%.
  constexpr int kKeysAhead = 2 * kKeys;
  const int64_t bytes_ahead = Target::kPromotesKeys ? dim / 2 * Decode::kBytesPerWord : 0;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = 0; first < end; first += kKeys) {
    Ints sums[kKeys][2] = {};
    const std::byte* const* coming = tile.key_rows + std::min(first + kKeysAhead, end - kKeys);
    for (int64_t byte = 0; byte < bytes_ahead; byte += kCacheLine) {
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) __builtin_prefetch(coming[key] + byte);
    }
    int64_t channel = 0;
    for (; channel + kByteLanes <= dim; channel += kByteLanes)
      multiply_digits<true, Decode>(queries, tile.key_rows + first, channel, sums, ahead);
    if (channel != dim)
      multiply_digits<false, Decode>(queries, tile.key_rows + first, channel, sums, ahead);
    settle(sums);
    SPLITFUSE_UNROLL
    for (int key = 0; key < kKeys; key += 4) {
      Ints wholes[4];
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4; ++index)
        wholes[index] = sums[key + index][0] + sums[key + index][1] * 256;
      writer.write<Shape<4>>(first + key, sum_quads(wholes, LaneIndices{}) - offsets);
    }
  }
  cursor = ahead;
}

/// Writes weights times values to `sums`, as [row][dim], in passes of `Vectors` vectors from
/// `channel` on. The weights are int16, as [pair of keys][row].
template <class S, int Rows, int Vectors = kAccumulators / 4, class Decode>
[[gnu::noinline]] void sum_int16_values(Decode decode, const float* weights, const KeyTile& tile,
                                        int64_t dim, float* sums, Prefetcher::Cursor& cursor,
                                        int64_t channel = 0) {
  constexpr int kPairs = Prefetcher::kStepsInLoops ? 2 : 8;
  constexpr int kRounds = 2 * kPairs * Vectors / value_vectors(Rows);
  Prefetcher::Cursor ahead = cursor;
  for (; channel + Vectors * kLanes <= dim; channel += Vectors * kLanes) {
    Ints line[Rows][Vectors] = {};
    const std::byte* const* values = tile.value_rows;
    const std::byte* const* const end = values + tile.size();
    const float* weight = weights;
    do {
      ahead.before_loop(kRounds);
      ahead.in_loop(kRounds);
      SPLITFUSE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair, values += 2, weight += S::kWidth) {
        Floats pairs[Vectors];
        decode.pair(values, channel / 2, pairs);
        SPLITFUSE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Floats both = load_word(weight + row);
          SPLITFUSE_UNROLL
          for (int vector = 0; vector < Vectors; ++vector)
            line[row][vector] = dot_int16(both, pairs[vector], line[row][vector]);
        }
      }
    } while (values != end);
    settle(line);
    SPLITFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats sorted[Vectors];
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        sorted[vector] = __builtin_convertvector(line[row][vector], Floats);
      Decode::unpair(sorted);
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        store(sums + row * dim + channel + vector * kLanes, sorted[vector]);
    }
  }
  cursor = ahead;
  if constexpr (Vectors > 2) {
    if (channel < dim)
      sum_int16_values<S, Rows, 2>(decode, weights, tile, dim, sums, cursor, channel);
  }
}

SPLITFUSE_TARGET_END
