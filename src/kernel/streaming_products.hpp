#pragma once

// The micro-kernels of the streaming kernel. Each fills the accumulators, and counts its rounds
// of them for the prefetcher.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/arithmetic.hpp"
#include "kernel/block.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/packing.hpp"
#include "kernel/prefetcher.hpp"
#include "kernel/products.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kQuads = kLanes / 4;  ///< In a vector.

/// Scales a vector of products, and stores it as the scores from `key` on.
struct ScoreWriter {
  float* scores;
  const float* key_scales;  ///< Null without dynamic scales.
  float factor;

  template <class S>
  SPLITFUSE_INLINE void write(int64_t key, Floats products) const {
    products *= factor;
    if (key_scales != nullptr) products *= S::by_key(key_scales + key);
    store(scores + key * S::kWidth, products);
  }
};

/// From [row][depth] to [vector of the depth][row], for `score_by_channels`.
inline void arrange_channels(const float* rows, int width, int stride, bool unzips,
                             float* queries) {
  for (int row = 0; row < width; ++row) {
    const float* source = rows + row * stride;
    for (int word = 0; word < stride; word += kLanes) {
      Floats vector = load(source + word);
      if (unzips) {
        const float* pair = source + round_down(word, 2 * kLanes);
        const auto [even, odd] = unzip(load(pair), load(pair + kLanes), LaneIndices{});
        vector = pair == source + word ? even : odd;
      }
      store(queries + word * width + row * kLanes, vector);
    }
  }
}

/// Shorts stand in for floats, whose rounds the prefetcher was given.
template <class S, bool Pairs>
inline constexpr int kRoundsPerVector = (S::kKeysPerVector + 3) / 4 * (kAreShorts<Pairs> ? 2 : 1);

/// Adds `Vectors` vectors of the depth, from `word` on, to the sums of `score_by_channels`.
template <class S, int Rows, bool Pairs, int Vectors, class Decode>
SPLITFUSE_INLINE void multiply_channels(Decode decode, const float* queries,
                                        const std::byte* const* keys, int64_t word,
                                        SumOf<Pairs> (&sums)[kLanes], Prefetcher::Cursor& ahead) {
  if (S::kWidth == 1) ahead.before_loop(kRoundsPerVector<S, Pairs> * Vectors);
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    Floats k[S::kKeysPerVector];
    SPLITFUSE_UNROLL
    for (int key = 0; key < S::kKeysPerVector; ++key) {
      if (key % 4 == 0) ahead.in_loop();
      k[key] = decode_nth(decode, keys[key], word, vector);
    }
    SPLITFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats q = load_once(queries + word * S::kWidth + (vector * S::kWidth + row) * kLanes);
      SPLITFUSE_UNROLL
      for (int key = 0; key < S::kKeysPerVector; ++key) {
        auto& sum = sums[key * S::kWidth + row];
        sum = multiply_add<Pairs>(q, k[key], sum);
      }
    }
  }
}

/// For up to four rows. Channels lie along the lanes, so keys are converted as they are read. Each
/// score has a sum of its own, and one fold makes a vector of them.
template <class S, int Rows, bool Pairs, class Decode, class Writer>
[[gnu::noinline]] void score_by_channels(Decode decode, const float* queries, int64_t num_words,
                                         const KeyTile& tile, KeyRange keys, Writer writer,
                                         Prefetcher::Cursor& cursor) {
  constexpr int kRead = kVectorsPerRead<Decode>;
  constexpr int kUnrolled = kLanes < 16 ? 4 : 1;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = keys.lo; first < keys.hi; first += S::kKeysPerVector) {
    const std::byte* const* rows = tile.key_rows + first;
    SumOf<Pairs> sums[kLanes] = {};
    int64_t word = 0;
    // One row takes so many keys at once that a single leap would overflow the queue.
    if (S::kWidth > 1) ahead.before_loop(kRoundsPerVector<S, Pairs> * (num_words / kLanes));
    if constexpr (kUnrolled > 1) {
      for (; word + kUnrolled * kLanes <= num_words; word += kUnrolled * kLanes) {
        multiply_channels<S, Rows, Pairs, kUnrolled>(decode, queries, rows, word, sums, ahead);
      }
    }
    for (; word < num_words; word += kRead * kLanes) {
      multiply_channels<S, Rows, Pairs, kRead>(decode, queries, rows, word, sums, ahead);
    }
    writer.template write<S>(first, sum_each(sums));
  }
  cursor = ahead;
}

/// From [row][depth] to [quad of words][vector][row in the vector][4], for `score_by_quads`.
inline void arrange_quads(const float* rows, int width, int stride, float* queries) {
  const int vectors = width / kQuads;
  for (int row = 0; row < width; ++row) {
    float* target = queries + row % vectors * kLanes + row / vectors * 4;
    for (int word = 0; word < stride; word += 4) {
      __builtin_memcpy(target + word * width, rows + row * stride + word, 4 * sizeof(float));
    }
  }
}

/// From [row in the vector][key][vector], as the fold of quads leaves them, to [key][row].
template <int Width, int... Lane>
SPLITFUSE_INLINE Floats by_key_and_row(Floats x, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kVectors = Width / kQuads;
  return __builtin_shufflevector(
      x, x, (Lane % Width / kVectors * 4 + Lane / Width * kVectors + Lane % kVectors)...);
}

/// For more rows, where folding whole vectors would cost as much as the products. A vector holds
/// four words each of several rows, and meets four words of a key, which the load repeats across
/// it. The keys must be whole lines of words, `line_bytes` apart.
template <class S, bool Pairs>
[[gnu::noinline]] void score_by_quads(const float* queries, Depth depth, const KeyTile& tile,
                                      int64_t line_bytes, KeyRange keys, ScoreWriter writer,
                                      Prefetcher::Cursor& cursor) {
  // Each key has four sums: one per vector of rows, or several that take the quads in turn.
  constexpr int kKeys = kAccumulators / 4;
  constexpr int kVectors = S::kWidth / kQuads;
  Prefetcher::Cursor ahead = cursor;
  const float* const end = queries + depth.stride * S::kWidth;
  for (int64_t first = keys.lo; first < keys.hi; first += kKeys) {
    Floats sums[kKeys][4] = {};
    const float* q = queries;
    int64_t line = 0;
    ahead.before_loop(depth.stride / kLine * kVectors);
    do {
      ahead.in_loop(kVectors);
      SPLITFUSE_UNROLL
      for (int quad = 0; quad < 4; ++quad) {
        SPLITFUSE_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats k = load_quad(tile.key_rows[first + key] + line + quad * 16);
          SPLITFUSE_UNROLL
          for (int vector = quad * kVectors; vector < (quad + 1) * kVectors; ++vector) {
            Floats& sum = sums[key][vector % 4];
            sum = multiply_add<Pairs>(load(q + vector * kLanes), k, sum);
          }
        }
      }
      line += line_bytes;
    } while ((q += kLine * S::kWidth) != end);

    SPLITFUSE_UNROLL
    for (int key = 0; key < kKeys; key += S::kKeysPerVector) {
      Floats parts[4];
      SPLITFUSE_UNROLL
      for (int part = 0; part < 4; ++part) {
        const Floats* turns = &sums[key + part / kVectors][part % kVectors];
        parts[part] = turns[0];
        SPLITFUSE_UNROLL
        for (int turn = kVectors; turn < 4; turn += kVectors) parts[part] += turns[turn];
      }
      writer.write<S>(first + key, by_key_and_row<S::kWidth>(sum_each(parts), LaneIndices{}));
    }
  }
  cursor = ahead;
}

/// Of channels in a round. Narrow vectors need all the accumulators to hide the latency of their
/// products, however few the rows.
constexpr int value_vectors(int rows) { return kAccumulators / (kLanes < 16 ? rows : 4); }

/// One round: a key's, or a pair's, vectors of channels times its weight in each row.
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

/// Adds weights times values to the block's sums, which are [row][stride]: `Rows` rows at a time,
/// and from `channel` on `Vectors` vectors at a time, while that many are left.
template <bool Pairs, int Rows, int Vectors = value_vectors(Rows), class Decode>
[[gnu::noinline]] void add_values(Decode decode, const Block& block, const float* weights,
                                  const KeyTile& tile, KeyRange keys, Prefetcher::Cursor& cursor,
                                  int64_t channel = 0) {
  constexpr int kKeys = Pairs ? 2 : 1;
  // A whole tile's bursts at once would stall the loads behind them.
  constexpr int kRun = Prefetcher::kStepsInLoops ? 1 : 2 * std::bit_ceil(unsigned{Rows});
  Prefetcher::Cursor ahead = cursor;
  const int64_t width = block.width;
  const int64_t dim = tile.source().values.dim;
  const int64_t stride = round_up(dim, kLine);
  for (; channel + Vectors * kLanes <= dim; channel += Vectors * kLanes) {
    for (int64_t first_row = 0; first_row < block.num_rows; first_row += Rows) {
      Floats sums[Rows][Vectors] = {};
      const std::byte* const* values = tile.value_rows + keys.lo;
      const float* weight = weights + keys.lo / kKeys * width + first_row;
      do {
        ahead.before_loop(kRun);
        SPLITFUSE_UNROLL
        for (int round = 0; round < kRun; ++round, values += kKeys, weight += width) {
          ahead.in_loop();
          add_products<Pairs>(decode, values, channel, weight, sums);
        }
      } while (values != tile.value_rows + keys.hi);
      float* output = block.outputs + first_row * stride + channel;
      SPLITFUSE_UNROLL
      for (int row = 0; row < Rows; ++row, output += stride) {
        const Floats decay = splat(block.decay[0][first_row + row]);
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          if (kVectorsPerRead<Decode> == 2 && vector % 2 == 0) {
            zip(sums[row][vector], sums[row][vector + 1], LaneIndices{});
          }
          store(output + vector * kLanes,
                fma(load(output + vector * kLanes), decay, sums[row][vector]));
        }
      }
    }
  }
  cursor = ahead;
  if constexpr (Vectors > kVectorsPerRead<Decode>) {
    if (channel < dim)
      add_values<Pairs, Rows, Vectors / 2>(decode, block, weights, tile, keys, cursor, channel);
  }
}

SPLITFUSE_TARGET_END
