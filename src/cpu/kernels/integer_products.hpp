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

/// Stores the low halves of a vector's words for `score_by_digits`, which takes queries as
/// [16 channels][digit][row][channel]. Returns what a key's offset of 128 adds to their products.
SPLITFUSE_INLINE Ints put_digits(Floats rounded, float* target) {
  const Ints whole = as<Ints>(as<Bits>(rounded) << 16) >> 16;
  store_bytes(target, whole);
  store_bytes(target + kLanes, (whole + 128) >> 8);
  return whole * 128;
}

/// Scores four rows with byte products. A vector holds 16 channels of each row, and meets those of
/// a key, which the load repeats across it. So there is little to fold, and no key is widened.
/// The products want unsigned keys, for which `offsets` makes up.
template <class Decode>
[[gnu::noinline]] void score_by_digits(Decode decode, const float* queries, Ints offsets,
                                       int64_t num_words, const KeyTile& tile, int64_t end,
                                       Int16ScoreWriter writer, Prefetcher::Cursor& cursor) {
  constexpr int kKeys = kAccumulators / 2;
  constexpr int kKeysAhead = 2 * kKeys;  // These come on from the L2 cache to the L1 cache.
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = 0; first < end; first += kKeys) {
    Ints low[kKeys] = {};
    Ints high[kKeys] = {};
    const std::byte* const* coming = tile.key_rows + std::min(first + kKeysAhead, end - kKeys);
    for (int64_t byte = 0; byte < num_words * Decode::kBytesPerWord; byte += kCacheLine) {
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) __builtin_prefetch(coming[key] + byte);
    }
    int64_t word = 0;
    do {
      ahead.step(4);
      Floats digits[4];
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4; ++index)
        digits[index] = load(queries + 4 * word + index * kLanes);
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const auto [one, other] = decode.quads(tile.key_rows[first + key], word);
        low[key] = dot_bytes(other, digits[2], dot_bytes(one, digits[0], low[key]));
        high[key] = dot_bytes(other, digits[3], dot_bytes(one, digits[1], high[key]));
      }
    } while ((word += kLanes) != num_words);
    settle(low);
    settle(high);
    SPLITFUSE_UNROLL
    for (int key = 0; key < kKeys; key += 4) {
      Ints sums[4];
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4; ++index)
        sums[index] = low[key + index] + high[key + index] * 256;
      writer.write<Shape<4>>(first + key,
                             by_key_and_row<4, 1>(sum_each(sums), LaneIndices{}) - offsets);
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
