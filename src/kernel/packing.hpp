#pragma once

// Copies a tile into the order in which the matrix kernel reads it, as floats or as pairs.
// Pages, strides, element types and odd sizes end here, and every stride after it is a constant.
//
//     keys:    [panel of keys][line of the depth][key in the panel][16 words]
//     values:  [panel of channels][key, or pair of keys][channel in the panel]

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/rows.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kPanel = kAccumulators;
inline constexpr int kLine = ScratchLayout::kLineWords;

/// The offset of a word of a packed key.
SPLITFUSE_INLINE int64_t key_offset(const Depth& depth, uint32_t key, uint32_t word) {
  return (key / kPanel * depth.stride + word / kLine * kLine) * kPanel + key % kPanel * kLine +
         word % kLine;
}

/// The offset of a channel of packed values, in a tile that has `steps` keys or pairs of keys.
SPLITFUSE_INLINE int64_t value_offset(uint32_t steps, uint32_t step, uint32_t channel) {
  return (channel / kPanel * steps + step) * kPanel + channel % kPanel;
}

/// Writes the words [begin, end) of each key: read(row, word within the part) gives a vector of
/// them.
template <class Read>
SPLITFUSE_INLINE void pack_key_words(const KeyTile::Rows& rows, int num_keys, Depth depth,
                                     int begin, int end, float* packed, const Read& read) {
  for (int first = 0; first < num_keys; first += kPanel) {
    for (int word = begin; word < end; word += kLanes) {
      float* target = packed + key_offset(depth, first, word);
      for (int key = 0; key < kPanel; ++key) {
        store(target + key * kLine, read(rows[first + key], word - begin));
      }
    }
  }
}

/// One part of the keys, padded with finite numbers: the queries have zeros there.
inline void pack_key_part(const KeyTile& tile, const Plane& plane, const KeyTile::Rows& rows,
                          const Depth& depth, int begin, int end, float* packed) {
  const int64_t dim = plane.dim;
  const auto pack = [&](const auto& read) {
    pack_key_words(rows, tile.padded_size(), depth, begin, end, packed, read);
  };
  if (!depth.pairs) {
    with_decoder(plane, tile.head, [&](auto decode) {
      pack([=](const std::byte* row, int word) {
        return word < dim ? decode(row, word, dim) : Floats{};
      });
    });
  } else if constexpr (kHasPairs) {
    if (plane.dtype == DType::kBFloat16) {
      pack([=](const std::byte* row, int word) {
        return load_first(row + word * 4, dim * 2 - word * 4);
      });
    } else {  // int8, which bfloat16 holds exactly.
      pack([=](const std::byte* row, int word) {
        const Decoder<int8_t> decode;
        const int second = 2 * word + kLanes;
        return round_in_order(decode(row, 2 * word, dim),
                              second < dim ? decode(row, second, dim) : Floats{});
      });
    }
  }
}

/// Dynamic key scales are left for the scores.
inline void pack_keys(const KeyTile& tile, const Depth& depth, float* packed) {
  const KeySource& source = tile.source();
  const int split = source.rope ? depth.rope_word : depth.num_words;
  pack_key_part(tile, source.keys, tile.key_rows, depth, 0, split, packed);
  if (source.rope) {
    pack_key_part(tile, source.rope, tile.rope_rows, depth, split, depth.num_words, packed);
  }
}

template <bool Pairs>
void pack_values(const KeyTile& tile, float* packed) {
  const Plane& values = tile.source().values;
  const bool is_scaled = static_cast<bool>(tile.source().value_scale);
  const int dim = values.dim;
  const int steps = tile.padded_size() / (Pairs ? 2 : 1);
  const std::byte* const* rows = tile.value_rows;
  with_decoder(values, tile.head, [&](auto decode) {
    using Element = typename decltype(decode)::Element;
    const auto read = [&](int key, int channel) {
      const Floats value = channel < dim ? decode(rows[key], channel, dim) : Floats{};
      return std::is_same_v<Element, int8_t> && is_scaled ? value * tile.value_scales[key] : value;
    };
    // Sixteen keys at a time, so that their lines are used up before the next ones come in.
    constexpr int kGroup = kKeyPadding / (Pairs ? 2 : 1);
    for (int first = 0; first < steps; first += kGroup) {
      for (int channel = 0; channel < round_up(dim, kPanel); channel += kLanes) {
        float* target = packed + value_offset(steps, first, channel);
        for (int step = first; step < first + kGroup; ++step, target += kPanel) {
          if constexpr (!Pairs) {
            store(target, read(step, channel));
          } else if (std::is_same_v<Element, BFloat16> && channel + kLanes <= dim) {
            store(target,
                  load_pairs(reinterpret_cast<const BFloat16*>(rows[2 * step]) + channel,
                             reinterpret_cast<const BFloat16*>(rows[2 * step + 1]) + channel));
          } else {
            store(target, round_to_pairs(read(2 * step, channel), read(2 * step + 1, channel)));
          }
        }
      }
    }
  });
}

/// target[column][row] = source[row][column], for sizes that are whole vectors.
inline void transpose(const float* source, int num_rows, int num_columns, float* target) {
  for (int64_t row = 0; row < num_rows; row += kLanes) {
    for (int64_t column = 0; column < num_columns; column += kLanes) {
      Floats square[kLanes];
      SPLITFUSE_UNROLL
      for (int line = 0; line < kLanes; ++line) {
        square[line] = load(source + (row + line) * num_columns + column);
      }
      transpose(square);
      SPLITFUSE_UNROLL
      for (int line = 0; line < kLanes; ++line) {
        store(target + (column + line) * num_rows + row, square[line]);
      }
    }
  }
}

SPLITFUSE_TARGET_END
