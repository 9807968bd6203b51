#pragma once

// The streaming kernel's first product: queries times keys. Each micro-kernel fills the
// accumulators, and counts its rounds of them for the prefetcher.

#include <type_traits>
#include <utility>

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kQuads = kLanes / 4;  ///< In a vector.

/// Scales a vector of products, and stores it as the scores from `key` on, or adds it to them.
struct ScoreWriter {
  using Sum = Floats;

  float* scores;
  const float* key_scales;  ///< Null without dynamic scales.
  float factor;

  template <class S>
  SPLITFUSE_INLINE void write(int64_t key, Floats products, bool adds = false) const {
    products *= factor;
    if (key_scales != nullptr) products *= S::by_key(key_scales + key);
    if (adds) products += load(scores + key * S::kWidth);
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

/// Of a vector of scores, so many keys are read at once. More would not fit the address registers.
template <class S>
inline constexpr int kKeysAtOnce = std::min(S::kKeysPerVector, 8);

/// Adds `Vectors` vectors of the depth, from `word` on, to the sums of `sum_channels`.
template <class S, int Rows, bool Pairs, int Vectors, class Decode, class Sum, int Count>
SPLITFUSE_INLINE void multiply_channels(Decode decode, const float* queries,
                                        const std::byte* const* keys, int64_t word,
                                        Sum (&sums)[Count], Prefetcher::Cursor& ahead) {
  if (S::kWidth == 1) ahead.before_loop(kRoundsPerVector<S, Sum> * Vectors);
  constexpr int kPerBurst = kRoundsPerBurst<Decode>;
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    Floats k[kKeysAtOnce<S>];
    SPLITFUSE_UNROLL
    for (int key = 0; key < kKeysAtOnce<S>; ++key) {
      if (key % 4 == 0 && vector % kPerBurst == 0) ahead.in_loop(kPerBurst * kRoundsPerStep<Sum>);
      k[key] = decode_nth(decode, keys[key], word, vector);
    }
    SPLITFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats q = load_once(queries + word * S::kWidth + (vector * S::kWidth + row) * kLanes);
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeysAtOnce<S>; ++key) {
        auto& sum = sums[key * S::kWidth + row];
        sum = multiply_add<Pairs>(q, k[key], sum);
      }
    }
  }
}

/// Adds the products of the whole depth, lane by lane, to sums[key][row].
template <class S, int Rows, bool Pairs, class Decode, class Sum, int Count>
SPLITFUSE_INLINE void sum_channels(Decode decode, const float* queries, int64_t num_words,
                                   const std::byte* const* rows, Sum (&sums)[Count],
                                   Prefetcher::Cursor& ahead) {
  constexpr int kRead = kVectorsPerRead<Decode>;
  constexpr int kUnrolled = Target::kUnroll;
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
  settle(sums);
}

/// For up to four rows. Channels lie along the lanes, so keys are converted as they are read. Each
/// score has a sum of its own, and one fold makes a vector of them.
template <class S, int Rows, bool Pairs, class Decode, class Writer>
[[gnu::noinline]] void score_by_channels(Decode decode, const float* queries, int64_t num_words,
                                         const KeyTile& tile, KeyRange keys, Writer writer,
                                         Prefetcher::Cursor& cursor) {
  using Sum = typename Writer::Sum;
  constexpr int kPart = kKeysAtOnce<S> * S::kWidth;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = keys.lo; first < keys.hi; first += S::kKeysPerVector) {
    Sum sums[kLanes];
    SPLITFUSE_UNROLL
    for (int key = 0; key < S::kKeysPerVector; key += kKeysAtOnce<S>) {
      Sum part[kPart] = {};
      sum_channels<S, Rows, Pairs>(decode, queries, num_words, tile.key_rows + first + key, part,
                                   ahead);
      SPLITFUSE_UNROLL
      for (int index = 0; index < kPart; ++index) sums[key * S::kWidth + index] = part[index];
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

/// Each of a round's keys has four sums: one per vector of rows, or several that take the quads in
/// turn.
inline constexpr int kQuadKeys = kAccumulators / 4;
using QuadSums = Floats[kQuadKeys][4];

/// Adds a line of the depth. line_of(key) gives the address of a key's words.
template <class S, bool Pairs, int Used, class LineOf>
SPLITFUSE_INLINE void multiply_quads(const float* queries, const LineOf& line_of, QuadSums& sums) {
  constexpr int kVectors = S::kWidth / kQuads;
  SPLITFUSE_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key) {
      const Floats k = load_quad(line_of(key) + quad * 16);
      SPLITFUSE_UNROLL
      for (int vector = quad * kVectors; vector < quad * kVectors + Used; ++vector) {
        Floats& sum = sums[key][vector % 4];
        sum = multiply_add<Pairs>(load(queries + vector * kLanes), k, sum);
      }
    }
  }
}

template <class S, int Used>
SPLITFUSE_INLINE void write_quads(QuadSums& sums, int64_t first, ScoreWriter writer,
                                  bool adds = false) {
  constexpr int kVectors = S::kWidth / kQuads;
  settle(sums);
  SPLITFUSE_UNROLL
  for (int key = 0; key < kQuadKeys; key += S::kKeysPerVector) {
    Floats parts[4];
    SPLITFUSE_UNROLL
    for (int part = 0; part < 4; ++part) {
      const Floats* turns = &sums[key + part / kVectors][part % kVectors];
      parts[part] = turns[0];
      SPLITFUSE_UNROLL
      for (int turn = kVectors; turn < 4; turn += kVectors) parts[part] += turns[turn];
    }
    writer.write<S>(first + key, by_key_and_row<S::kWidth, Used>(sum_each(parts), LaneIndices{}),
                    adds);
  }
}

/// For more rows, where folding whole vectors would cost as much as the products. A vector holds
/// four words each of several rows, and meets four words of a key, which the load repeats across
/// it. The keys must be whole lines of words, `line_bytes` apart. Only the first `Used` vectors of
/// rows are scored.
template <class S, bool Pairs, int Used>
[[gnu::noinline]] void score_by_quads(const float* queries, KeyWords words, const KeyTile& tile,
                                      int64_t line_bytes, KeyRange keys, ScoreWriter writer,
                                      Prefetcher::Cursor& cursor) {
  constexpr int kVectors = S::kWidth / kQuads;
  Prefetcher::Cursor ahead = cursor;
  const float* const end = queries + words.stride * S::kWidth;
  for (int64_t first = keys.lo; first < keys.hi; first += kQuadKeys) {
    QuadSums sums = {};
    const float* q = queries;
    int64_t line = 0;
    ahead.before_loop(words.stride / kLine * kVectors);
    do {
      ahead.in_loop(kVectors);
      multiply_quads<S, Pairs, Used>(
          q, [&](int key) { return tile.key_rows[first + key] + line; }, sums);
      line += line_bytes;
    } while ((q += kLine * S::kWidth) != end);
    write_quads<S, Used>(sums, first, writer);
  }
  cursor = ahead;
}

/// The same for some channels of keys that must become floats. A round converts the keys of the
/// next, so that their loads overlap its products. `room` takes two rounds' keys.
template <class S, int Used, class Decode>
[[gnu::noinline]] void convert_and_score(Decode decode, const float* queries, int64_t begin,
                                         int64_t end, const KeyTile& tile, KeyRange keys,
                                         float* room, ScoreWriter writer,
                                         Prefetcher::Cursor& cursor) {
  const auto convert = [&](const std::byte* const* rows, int64_t channel, float* target) {
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key)
      store(target + channel * kQuadKeys + key * kLanes, decode(rows[key], channel));
  };
  float* next = room + (end - begin) * kQuadKeys;
  for (int64_t channel = begin; channel < end; channel += kLanes)
    convert(tile.key_rows + keys.lo, channel, room);
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = keys.lo; first < keys.hi; first += kQuadKeys, std::swap(room, next)) {
    const std::byte* rows[kQuadKeys];
    SPLITFUSE_UNROLL
    for (int key = 0; key < kQuadKeys; ++key)
      rows[key] = tile.key_rows[std::min<int64_t>(first + kQuadKeys, keys.hi - kQuadKeys) + key];
    QuadSums sums = {};
    int64_t channel = begin;
    do {
      ahead.in_loop(S::kWidth / kQuads);
      const auto* lines = reinterpret_cast<const std::byte*>(room + channel * kQuadKeys);
      multiply_quads<S, false, Used>(
          queries + channel * S::kWidth, [&](int key) { return lines + key * kCacheLine; }, sums);
      convert(rows, channel, next);
    } while ((channel += kLanes) != end);
    write_quads<S, Used>(sums, first, writer, begin != 0);
  }
  cursor = ahead;
}

SPLITFUSE_TARGET_END
