#pragma once

// The products of `integer_products.hpp` for a target that multiplies only signed bytes. Keys and
// values enter them as they are stored, and each int16 as two digits: 256 * high + low.

#include "cpu/kernels/integer_products.hpp"

SPLITFUSE_TARGET_BEGIN

/// The first and the third byte of each lane of two vectors.
SPLITFUSE_INLINE Floats even_bytes(Bits first, Bits second) {
  return as<Floats>((first & 0xFF) | (first >> 8 & 0xFF00) | (second << 16 & 0xFF0000) |
                    (second << 8 & 0xFF000000));
}

/// A negative low digit borrows from the high one.
SPLITFUSE_INLINE Bits high_digits(Bits pairs) {
  return (pairs >> 8 & 0xFF00FF) + (pairs >> 7 & 0x10001);
}

/// Of the four int16 in each lane of two vectors: their low digits, and their high ones.
SPLITFUSE_INLINE EvenOdd split_digits(EvenOdd pairs) {
  const auto first = as<Bits>(pairs.even);
  const auto second = as<Bits>(pairs.odd);
  return {even_bytes(first, second), even_bytes(high_digits(first), high_digits(second))};
}

/// From int16 as [vector of words][row] to digits as [vector of bytes][digit][row], in place.
inline void split_queries(float* queries, int width, int num_words) {
  for (int word = 0; word < num_words; word += 2 * kLanes, queries += 2 * width * kLanes) {
    for (float* low = queries; low < queries + width * kLanes; low += kLanes) {
      float* high = low + width * kLanes;
      const EvenOdd digits = split_digits(unzip(load(low), load(high), LaneIndices{}));
      store(low, digits.even);
      store(high, digits.odd);
    }
  }
}

/// As `score_by_channels`, with two vectors of scores at a time.
template <class S, int Rows, class Decode>
[[gnu::noinline]] void score_by_bytes(Decode decode, const float* queries, int64_t dim,
                                      const KeyTile& tile, Int16ScoreWriter writer,
                                      Prefetcher::Cursor& cursor) {
  constexpr int kKeys = 2 * S::kKeysPerVector;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t first = 0; first < tile.size(); first += kKeys) {
    ahead.advance(2 * dim / kLanes);
    Ints sums[2][2 * kLanes] = {};
    const float* digits = queries;
    for (int64_t channel = 0; channel < dim; channel += 4 * kLanes) {
      Ints keys[kKeys];
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key)
        keys[key] = decode.template bytes<true>(tile.key_rows[first + key], channel);
      SPLITFUSE_UNROLL
      for (int digit = 0; digit < 2; ++digit, digits += S::kWidth * kLanes) {
        SPLITFUSE_UNROLL
        for (int index = 0; index < Rows * kKeys; ++index) {
          const int row = index / kKeys;
          Ints& sum = sums[digit][index % kKeys * S::kWidth + row];
          sum = dot_signed_bytes(load<Ints>(digits + row * kLanes), keys[index % kKeys], sum);
        }
      }
    }
    SPLITFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Ints whole[kLanes];
      SPLITFUSE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        whole[lane] = sums[0][half * kLanes + lane] + sums[1][half * kLanes + lane] * 256;
      writer.write<S>(first + half * S::kKeysPerVector, sum_each(whole));
    }
  }
  cursor = ahead;
}

/// As `sum_int16_values`, two vectors of channels at a time. A word takes one channel of four keys.
/// `digits` is room for as many words as the weights have.
template <class S, int Rows, class Decode>
[[gnu::noinline]] void sum_values_by_bytes(Decode decode, const float* weights, float* digits,
                                           const KeyTile& tile, int64_t dim, float* sums,
                                           Prefetcher::Cursor& cursor) {
  const int num_words = tile.size() / 4 * S::kWidth;  // Of each digit, as [four keys][row].
  for (int word = 0; word < num_words; word += kLanes, weights += 2 * kLanes) {
    const EvenOdd split =
        split_digits(unzip<S::kWidth>(load(weights), load(weights + kLanes), LaneIndices{}));
    store(digits + word, split.even);
    store(digits + num_words + word, split.odd);
  }
  Prefetcher::Cursor ahead = cursor;
  for (int64_t channel = 0; channel < dim; channel += 2 * kLanes) {
    Ints totals[Rows][2][2] = {};
    ahead.advance(tile.size() * 2 / value_vectors(Rows));
    for (int first = 0; first < tile.size(); first += 4) {
      const auto read = [&](int key) {
        return decode.template bytes<false>(tile.value_rows[first + key], channel);
      };
      Floats values[2];
      pair_rows(as<Floats>(zip_bytes(read(0), read(1))), as<Floats>(zip_bytes(read(2), read(3))),
                values);
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4 * Rows; ++index) {
        const int row = index / 4;
        const int digit = index / 2 % 2;
        const Floats four = load_word(digits + digit * num_words + first / 4 * S::kWidth + row);
        Ints& total = totals[row][digit][index % 2];
        total = dot_signed_bytes(as<Ints>(four), as<Ints>(values[index % 2]), total);
      }
    }
    SPLITFUSE_UNROLL
    for (int index = 0; index < 2 * Rows; ++index) {
      const auto& [low, high] = totals[index / 2];
      store(sums + index / 2 * dim + channel + index % 2 * kLanes,
            __builtin_convertvector(low[index % 2] + high[index % 2] * 256, Floats));
    }
  }
  cursor = ahead;
}

SPLITFUSE_TARGET_END
