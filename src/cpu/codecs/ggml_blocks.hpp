#pragma once

#include <type_traits>

#include "cpu/codecs/rows.hpp"
#include "format/ggml_blocks.hpp"

SPLITFUSE_TARGET_BEGIN

/// Reads q8_0 or q4_0. Their rows are whole blocks, so none ends within a vector.
template <class Block>
struct BlockDecoder {
  static constexpr bool kIsQ8 = std::is_same_v<Block, Q8Block>;

  static bool reads(const PagedRows& rows) {
    return rows.format == (kIsQ8 ? &kQ8Format : &kQ4Format);
  }
  static BlockDecoder of(const PagedRows& /*rows*/, int64_t /*head*/) { return {}; }

  template <class... Dim>
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel, Dim... /*dim*/) const {
    const auto at = static_cast<uint32_t>(channel);
    return read(row + at / Block::kChannels * Block::kBytes, at % Block::kChannels);
  }

  /// Two vectors share a block, and so the conversion of its scale.
  SPLITFUSE_INLINE Floats nth(const std::byte* row, int64_t channel, int index) const {
    const uint32_t at = (static_cast<uint32_t>(channel) / (2 * kLanes) + index / 2) * (2 * kLanes);
    return read(row + at / Block::kChannels * Block::kBytes,
                at % Block::kChannels + index % 2 * kLanes);
  }

 private:
  SPLITFUSE_INLINE static Floats read(const std::byte* block, uint32_t channel) {
    Float16 scales[kLanes];
    store(scales, Halves{} + load<uint16_t>(block));
    const auto* codes = reinterpret_cast<const int8_t*>(block + sizeof(Float16));
    if constexpr (kIsQ8) {
      return widen(codes + channel) * widen(scales);
    } else {
      const Ints halves = extend(codes + channel % 16) >> static_cast<int>(channel / 16 * 4) & 15;
      return __builtin_convertvector(halves - 8, Floats) * widen(scales);
    }
  }
};

template <class Block>
inline constexpr int kVectorsPerRead<BlockDecoder<Block>> = 2;

SPLITFUSE_TARGET_END
