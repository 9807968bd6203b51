#pragma once

// ggml's q8_0 and q4_0, byte for byte. A block of 32 channels starts with its float16 scale.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "format/format.hpp"

namespace splitfuse::detail {

/// 32 signed bytes; a number is scale * byte.
struct Q8Block {
  static constexpr int kChannels = 32;
  static constexpr int kBytes = 34;

  static float scale_for(float extreme) { return std::abs(extreme) / 127; }
  static void put(std::byte* codes, int channel, float steps) {
    codes[channel] = static_cast<std::byte>(static_cast<int>(std::round(steps)));
  }
  static int get(const std::byte* codes, int channel) {
    return static_cast<int8_t>(codes[channel]);
  }
};

/// Byte j has channel j in its low half and j + 16 in its high one; a number is scale * (half - 8).
struct Q4Block {
  static constexpr int kChannels = 32;
  static constexpr int kBytes = 18;

  static float scale_for(float extreme) { return extreme / -8; }
  static void put(std::byte* codes, int channel, float steps) {
    const int code = std::min(15, static_cast<int>(steps + 8.5F));
    codes[channel % 16] |= static_cast<std::byte>(code << channel / 16 * 4);
  }
  static int get(const std::byte* codes, int channel) {
    return (static_cast<int>(codes[channel % 16]) >> channel / 16 * 4 & 15) - 8;
  }
};

/// A block with NaN or infinity gets the scale NaN, so that whoever sees it finds out.
template <class Block>
void encode_blocks(const float* numbers, int64_t dim, std::byte* row) {
  for (; dim > 0; dim -= Block::kChannels, numbers += Block::kChannels, row += Block::kBytes) {
    float extreme = 0;
    float nan_check = 0;
    for (int channel = 0; channel < Block::kChannels; ++channel) {
      if (std::abs(numbers[channel]) > std::abs(extreme)) extreme = numbers[channel];
      nan_check += numbers[channel] * 0;
    }
    const float scale = std::isnan(nan_check) ? nan_check : Block::scale_for(extreme);
    const Float16 stored(scale);
    std::memset(row, 0, Block::kBytes);
    std::memcpy(row, &stored, sizeof(stored));
    const float inverse = 1 / scale;
    for (int channel = 0; channel < Block::kChannels; ++channel) {
      Block::put(row + sizeof(stored), channel,
                 std::isfinite(inverse) ? numbers[channel] * inverse : 0);
    }
  }
}

template <class Block>
void decode_blocks(const std::byte* row, int64_t dim, float* numbers) {
  for (; dim > 0; dim -= Block::kChannels, numbers += Block::kChannels, row += Block::kBytes) {
    Float16 stored;
    std::memcpy(&stored.bits, row, sizeof(stored));
    const auto scale = static_cast<float>(stored);
    for (int channel = 0; channel < Block::kChannels; ++channel) {
      numbers[channel] = scale * static_cast<float>(Block::get(row + sizeof(stored), channel));
    }
  }
}

template <class Block>
constexpr Format block_format(std::string_view name) {
  return {.name = name,
          .block_channels = Block::kChannels,
          .block_bytes = Block::kBytes,
          .is_coarse = true,
          .encode = encode_blocks<Block>,
          .decode = decode_blocks<Block>};
}

inline constexpr Format kQ8Format = block_format<Q8Block>("q8_0");
inline constexpr Format kQ4Format = block_format<Q4Block>("q4_0");

}  // namespace splitfuse::detail
