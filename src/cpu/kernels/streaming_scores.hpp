#pragma once

// The streaming kernel's first product: queries times keys. Each micro-kernel fills the
// accumulators, and counts its rounds of them for the prefetcher.

#include <type_traits>
#include <utility>

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"
#include "cpu/kernels/quads.hpp"
#include "cpu/kernels/skewed_rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// From [row][depth] to [vector of the depth][row], for `score_by_channels`.
inline void arrange_channels(const float* rows, int width, int num_rows, int stride, bool unzips,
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
  skew_queries(queries, width, num_rows, stride);
}

/// Int16 numbers stand in for floats, whose rounds the prefetcher was given.
template <class Sum>
inline constexpr int kRoundsPerStep = std::is_same_v<Sum, Ints> ? 2 : 1;

/// Of a vector of scores, so many keys are read at once. More would not fit the address registers,
/// or on AVX2 the vector registers.
template <class S>
inline constexpr int kKeysAtOnce = std::min(S::kKeysPerVector, kLanes == 8 ? 4 : 8);
template <class S, class Sum>
inline constexpr int kRoundsPerVector = (kKeysAtOnce<S> + 3) / 4 * kRoundsPerStep<Sum>;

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
      if (key % 4 == 0 && vector % kPerBurst == 0)
        ahead.in_light_loop(kPerBurst * kRoundsPerStep<Sum>);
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
  if constexpr (Pairs && kRead > 1) {
    if (word + kLanes <= num_words) {
      const auto one = [&](const std::byte* row, int64_t at) { return decode(row, at); };
      multiply_channels<S, Rows, Pairs, 1>(one, queries, rows, word, sums, ahead);
      word += kLanes;
    }
  }
  if constexpr (Pairs && std::is_same_v<Sum, Floats>) {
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
    SPLITFUSE_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) sums[quad] = sum_skewed<Rows>(sums + 4 * quad);
    Sum scores = sums[0];
    if constexpr (kQuads > 1) scores = sum_each<kLanes, kQuads / 2>(sums);
    if constexpr (kSumFactor<Decode> != 1) scores *= kSumFactor<Decode>;
    writer.template write<S>(first, scores);
  }
  cursor = ahead;
}

/// For more rows, as `quads.hpp` describes. The keys must be whole lines of words, `line_bytes`
/// apart.
template <class S, bool Pairs, int Used>
[[gnu::noinline]] void score_by_quads(const float* queries, KeyWords words, const KeyTile& tile,
                                      int64_t line_bytes, KeyRange keys, ScoreWriter writer,
                                      Prefetcher::Cursor& cursor) {
  constexpr int kVectors = S::kWidth / kQuads;
  Prefetcher::Cursor ahead = cursor;
  const float* const end = queries + words.stride * S::kWidth;
  for (int64_t first = keys.lo; first < keys.hi; first += kQuadKeys) {
    const QuadRows rows(tile.key_rows + first);
    QuadSums sums = {};
    const float* q = queries;
    int64_t line = 0;
    ahead.before_loop(words.stride / kLine * kVectors);
    do {
      ahead.in_loop(kVectors);
      multiply_quads<S, Pairs, Used>(q, rows.words_at(line), sums);
      line += line_bytes;
    } while ((q += kLine * S::kWidth) != end);
    write_quads<S, Used>(sums, first, writer);
  }
  cursor = ahead;
}

/// The same for keys that must become floats, where they are shuffled.
template <class S, int Used, class Decode>
[[gnu::noinline]] void decode_and_score(Decode decode, const float* queries, int64_t dim,
                                        const KeyTile& tile, KeyRange keys, ScoreWriter writer,
                                        Prefetcher::Cursor& cursor) {
  Prefetcher::Cursor ahead = cursor;
  QuadRows rows(tile.key_rows + keys.lo);
  QuadLines lines = rows.decoded_at(decode, 0);
  for (int64_t first = keys.lo; first < keys.hi; first += kQuadKeys) {
    QuadSums sums = {};
    for (int64_t channel = 0;; lines = rows.decoded_at(decode, channel)) {
      ahead.in_loop(S::kWidth / kQuads);
      multiply_quads<S, false, Used>(queries + channel * S::kWidth, lines, sums);
      if ((channel += kLanes) == dim) break;
    }
    // The fold hides the wait for these.
    rows = QuadRows(tile.key_rows + std::min<int64_t>(first + kQuadKeys, keys.hi - kQuadKeys));
    lines = rows.decoded_at(decode, 0);
    write_quads<S, Used>(sums, first, writer);
  }
  cursor = ahead;
}

/// Elsewhere they go through memory, some channels at a time. A round converts the keys of the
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
          queries + channel * S::kWidth,
          [=](int key, int quad) { return quad_of(lines + key * kCacheLine, quad); }, sums);
      convert(rows, channel, next);
    } while ((channel += kLanes) != end);
    write_quads<S, Used>(sums, first, writer, begin != 0);
  }
  cursor = ahead;
}

SPLITFUSE_TARGET_END
