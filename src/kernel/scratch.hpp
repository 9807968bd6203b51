#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "kernel/work.hpp"

namespace splitfuse {

/// How a thread's scratch is divided, on any instruction set. Offsets count bytes.
struct ScratchLayout {
  static constexpr int64_t kBlockBytes = 1216;
  static constexpr int64_t kLineWords = kCacheLine / 4;

  /// A query that is kept as floats, and again as int16 with its unit and its norms.
  static constexpr int64_t words_with_shorts(int64_t words) { return words + words / 2 + 2; }

  /// `num_rows` counts all the heads of an item, padding included.
  ScratchLayout(int64_t head_dim, int64_t value_dim, int64_t num_rows)
      : key_words(round_up(head_dim, kLineWords) + kLineWords),
        value_words(round_up(value_dim, kLineWords)) {
    const auto take = [&](int64_t num_words) {
      const int64_t offset = num_bytes;
      num_bytes += round_up(num_words, kLineWords) * 4;
      return offset;
    };
    scores = take(int64_t{kMaxTileKeys} * kRowStep);
    weights = take(int64_t{kMaxTileKeys} * kRowStep);
    staging = take(kRowStep * (key_words + value_words));
    packed_keys = take(kMaxTileKeys * key_words);
    packed_values = take(kMaxTileKeys * value_words);
    short_keys = take(kMaxTileKeys * key_words / 2);
    short_values = take(kMaxTileKeys * value_words / 2);
    blocks = take(num_rows / 4 * kBlockBytes / 4);
    rows = take(num_rows * (words_with_shorts(key_words) + value_words));
    totals = take(num_rows * 2 * (value_dim + 2));
  }

  int64_t key_words;  ///< Of a padded key, whose two parts each start a line.
  int64_t value_words;
  int64_t num_bytes = 0;
  int64_t scores, weights, staging, packed_keys, packed_values, short_keys, short_values, blocks,
      rows, totals;
};

}  // namespace splitfuse
