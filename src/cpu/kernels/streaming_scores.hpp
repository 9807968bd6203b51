#pragma once

// The streaming kernel's first product: queries times keys. Each micro-kernel fills the
// accumulators, and counts its rounds of them for the prefetcher.

#include <type_traits>
#include <utility>

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kQuads = kLanes / 4;  ///< In a vector.

/// Scales a vector of products, and stores it as the scores from `key` on.
struct ScoreWriter {
  using Sum = Floats;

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

/// Int16 numbers stand in for floats, whose rounds the prefetcher was given.
template <class Sum>
inline constexpr int kRoundsPerStep = std::is_same_v<Sum, Ints> ? 2 : 1;
template <class S, class Sum>
inline constexpr int kRoundsPerVector = (S::kKeysPerVector + 3) / 4 * kRoundsPerStep<Sum>;

/// Adds `Vectors` vectors of the depth, from `word` on, to the sums of `score_by_channels`.
template <class S, int Rows, bool Pairs, int Vectors, class Decode, class Sum>
SPLITFUSE_INLINE void multiply_channels(Decode decode, const float* queries,
                                        const std::byte* const* keys, int64_t word,
                                        Sum (&sums)[kLanes], Prefetcher::Cursor& ahead) {
  if (S::kWidth == 1) ahead.before_loop(kRoundsPerVector<S, Sum> * Vectors);
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    Floats k[S::kKeysPerVector];
    SPLITFUSE_UNROLL
    for (int key = 0; key < S::kKeysPerVector; ++key) {
      if (key % 4 == 0) ahead.in_loop(kRoundsPerStep<Sum>);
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
  using Sum = typename Writer::Sum;
  constexpr int kRead = kVectorsPerRead<Decode>;
  constexpr int kUnrolled = Target::kUnroll;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = keys.lo; first < keys.hi; first += S::kKeysPerVector) {
    const std::byte* const* rows = tile.key_rows + first;
    Sum sums[kLanes] = {};
    int64_t word = 0;
    // One row takes so many keys at once that a single advance would overflow the queue.
    if (S::kWidth > 1) ahead.before_loop(kRoundsPerVector<S, Sum> * (num_words / kLanes));
    if constexpr (kUnrolled > 1) {
      for (; word + kUnrolled * kLanes <= num_words; word += kUnrolled * kLanes) {
        multiply_channels<S, Rows, Pairs, kUnrolled>(decode, queries, rows, word, sums, ahead);
      }
    }
    for (; word + kRead * kLanes <= num_words; word += kRead * kLanes) {
      multiply_channels<S, Rows, Pairs, kRead>(decode, queries, rows, word, sums, ahead);
    }
    if constexpr (Pairs && std::is_same_v<Sum, Floats>) {
      if (kRead > 1 && word + kLanes <= num_words) {
        const auto one = [&](const std::byte* row, int64_t at) { return decode(row, at); };
        multiply_channels<S, Rows, Pairs, 1>(one, queries, rows, word, sums, ahead);
        word += kLanes;
      }
      const auto half = [&](const std::byte* row, int64_t at) { return decode.half(row, at); };
      if (word < num_words)
        multiply_channels<S, Rows, Pairs, 1>(half, queries, rows, word, sums, ahead);
    }
    writer.template write<S>(first, sum_each(sums));
  }
  cursor = ahead;
}

/// From [row][depth] to [quad of words][vector][row in the vector][4], for `score_by_quads`. The
/// rows take the `used` vectors in turn.
inline void arrange_quads(const float* rows, int width, int used, int stride, float* queries) {
  for (int row = 0; row < used * kQuads; ++row) {
    float* target = queries + row % used * kLanes + row / used * 4;
    for (int word = 0; word < stride; word += 4) {
      __builtin_memcpy(target + word * width, rows + row * stride + word, 4 * sizeof(float));
    }
  }
}

/// From [row in the vector][key][vector], as the fold of quads leaves them, to [key][row].
template <int Width, int Used, class Vector, int... Lane>
SPLITFUSE_INLINE Vector by_key_and_row(Vector x, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kVectors = Width / kQuads;
  constexpr auto kSource = [](int row) {
    return row < Used * kQuads ? row / Used * 4 + row % Used : Used;
  };
  return __builtin_shufflevector(x, x, (kSource(Lane % Width) + Lane / Width * kVectors)...);
}

/// For more rows, where folding whole vectors would cost as much as the products. A vector holds
/// four words each of several rows, and meets four words of a key, which the load repeats across
/// it. The keys must be whole lines of words, `line_bytes` apart. Only the first `Used` vectors of
/// rows are scored.
template <class S, bool Pairs, int Used>
[[gnu::noinline]] void score_by_quads(const float* queries, KeyWords words, const KeyTile& tile,
                                      int64_t line_bytes, KeyRange keys, ScoreWriter writer,
                                      Prefetcher::Cursor& cursor) {
  // Each key has four sums: one per vector of rows, or several that take the quads in turn.
  constexpr int kKeys = kAccumulators / 4;
  constexpr int kVectors = S::kWidth / kQuads;
  Prefetcher::Cursor ahead = cursor;
  const float* const end = queries + words.stride * S::kWidth;
  for (int64_t first = keys.lo; first < keys.hi; first += kKeys) {
    Floats sums[kKeys][4] = {};
    const float* q = queries;
    int64_t line = 0;
    ahead.before_loop(words.stride / kLine * kVectors);
    do {
      ahead.in_loop(kVectors);
      SPLITFUSE_UNROLL
      for (int quad = 0; quad < 4; ++quad) {
        SPLITFUSE_UNROLL
        for (int key = 0; key < kKeys; ++key) {
          const Floats k = load_quad(tile.key_rows[first + key] + line + quad * 16);
          SPLITFUSE_UNROLL
          for (int vector = quad * kVectors; vector < quad * kVectors + Used; ++vector) {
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
      writer.write<S>(first + key, by_key_and_row<S::kWidth, Used>(sum_each(parts), LaneIndices{}));
    }
  }
  cursor = ahead;
}

SPLITFUSE_TARGET_END
