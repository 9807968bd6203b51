#pragma once

// Copies a tile into the order in which a kernel reads it, as floats or as pairs.
// Pages, strides, element types and odd sizes end here, and every stride after it is a constant.
// Dynamic int8 scales are left to the scores and the weights, so packing never rounds.
//
//     keys:    [panel of keys][line of the depth][key in the panel][16 words]
//     values:  [panel of channels][key, or pair of keys][channel in the panel]

#include "cpu/attention/item_rows.hpp"
#include "cpu/attention/prefetcher.hpp"
#include "cpu/kernels/products.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kPanel = kAccumulators;

/// The offset of a word of a packed key.
SPLITFUSE_INLINE int64_t key_offset(const KeyWords& words, uint32_t key, uint32_t word) {
  return (key / kPanel * words.stride + word / kLine * kLine) * kPanel + key % kPanel * kLine +
         word % kLine;
}

/// The offset of a channel of packed values, in a tile that has `steps` keys or pairs of keys.
SPLITFUSE_INLINE int64_t value_offset(uint32_t steps, uint32_t step, uint32_t channel) {
  return (channel / kPanel * steps + step) * kPanel + channel % kPanel;
}

/// Packing a tile's keys counts as this many rounds for the prefetcher: one per four vectors.
inline int64_t packing_rounds(const KeyTile& tile, const KeyWords& words) {
  return int64_t{tile.padded_size()} * words.stride / (4 * kLanes);
}

/// Packs one part of the keys into the words [begin, end), padded with finite numbers: the queries
/// have zeros there. read(row, word[, dim]) gives a vector of the part's words, like a `Decoder`.
template <class Read>
[[gnu::noinline]] void pack_key_words(const KeyTile& tile, const KeyTile::Rows& rows, int dim,
                                      KeyWords words, int begin, int end, Read read, float* packed,
                                      Prefetcher::Cursor& cursor) {
  Prefetcher::Cursor ahead = cursor;
  for (int first = 0; first < tile.padded_size(); first += kPanel) {
    for (int word = 0; word < end - begin; word += kLanes) {
      float* target = packed + key_offset(words, first, begin + word);
      if ((word + kLanes) * (words.pairs ? 2 : 1) <= dim) {
        SPLITFUSE_UNROLL
        for (int key = 0; key < kPanel; ++key) {
          if (key % 4 == 0) ahead.step();
          store(target + key * kLine, read(rows[first + key], word));
        }
        continue;
      }
      for (int key = 0; key < kPanel; ++key) {
        store(target + key * kLine,
              word < words.words_of(dim) ? read(rows[first + key], word, dim) : Floats{});
      }
    }
  }
  cursor = ahead;
}

inline void pack_keys(const KeyTile& tile, const KeyWords& words, float* packed,
                      Prefetcher::Cursor& ahead) {
  const auto pack_part = [&](const PagedRows& paged, const KeyTile::Rows& rows, int begin,
                             int end) {
    with_keys<kHasPairs>(paged, tile.head, words.pairs, [&](auto /*pairs*/, auto read) {
      pack_key_words(tile, rows, paged.dim, words, begin, end, read, packed, ahead);
    });
  };
  const KeySource& source = tile.source();
  pack_part(source.keys, tile.key_rows, 0, source.rope ? words.rope_word : words.stride);
  if (source.rope) pack_part(source.rope, tile.rope_rows, words.rope_word, words.stride);
}

/// As floats or, for a `decode` whose numbers fit them, as pairs.
template <bool Pairs, class Decode>
[[gnu::noinline]] void pack_values(const KeyTile& tile, Decode decode, float* packed) {
  constexpr int kKeys = Pairs ? 2 : 1;
  constexpr int kGroup = 16 / kKeys;  // Their lines are used up before the next come in.
  const int dim = tile.source().values.dim;
  const int steps = tile.padded_size() / kKeys;
  for (int first = 0; first < steps; first += kGroup) {
    const std::byte* const* rows = tile.value_rows + first * kKeys;
    for (int channel = 0; channel < round_up(dim, kPanel); channel += kLanes) {
      float* target = packed + value_offset(steps, first, channel);
      if (channel + kLanes <= dim) {
        SPLITFUSE_UNROLL
        for (int step = 0; step < kGroup; ++step) {
          Floats value[1];
          load_values<Pairs>(decode, rows + step * kKeys, channel, value);
          store(target + step * kPanel, value[0]);
        }
        continue;
      }
      for (int step = 0; step < kGroup; ++step) {
        const auto read = [&](int key) {
          return channel < dim ? decode(rows[key], channel, dim) : Floats{};
        };
        Floats value = read(step * kKeys);
        if constexpr (Pairs) value = pair_lanes(value, read(step * 2 + 1));
        store(target + step * kPanel, value);
      }
    }
  }
}

/// target[column][row] = that word of the bytes at row_at(row), for sizes that are whole vectors.
template <class RowAt>
[[gnu::noinline]] void transpose_rows(RowAt row_at, int num_rows, int num_columns, float* target) {
  for (int64_t row = 0; row < num_rows; row += kLanes) {
    for (int64_t column = 0; column < num_columns; column += kLanes) {
      Floats square[kLanes];
      SPLITFUSE_UNROLL
      for (int line = 0; line < kLanes; ++line) {
        square[line] = load(row_at(row + line) + 4 * column);
      }
      transpose(square);
      SPLITFUSE_UNROLL
      for (int line = 0; line < kLanes; ++line) {
        store(target + (column + line) * num_rows + row, square[line]);
      }
    }
  }
}

inline void transpose(const float* source, int num_rows, int num_columns, float* target) {
  transpose_rows(
      [=](int64_t row) { return reinterpret_cast<const std::byte*>(source + row * num_columns); },
      num_rows, num_columns, target);
}

SPLITFUSE_TARGET_END
