#pragma once

#include <algorithm>

#include "cpu/codecs/rows.hpp"
#include "format/int4.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr auto kInt4Floats = [] {
  std::array<float, kInt4Levels.size()> levels{};
  std::ranges::copy(kInt4Levels, levels.begin());
  return levels;
}();

/// Reads the levels of int4. Its rows are whole blocks, so none ends within a vector.
struct Int4Decoder {
  static bool reads(const PagedRows& rows) { return rows.format == &kInt4Format; }
  static Int4Decoder of(const PagedRows& /*rows*/, int64_t /*head*/) { return {}; }

  template <class... Dim>
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel, Dim... /*dim*/) const {
    using Word = std::conditional_t<(kLanes < 8), uint16_t, uint32_t>;
    const std::byte* first = row + static_cast<uint64_t>(channel) / 2;
    const Ints lanes = counting<1>(LaneIndices{});
    Bits words = Bits{} + load<Word>(first);
    if constexpr (kLanes > 8) words = lanes < 8 ? words : Bits{} + load<Word>(first + 4);
    return look_up(kInt4Floats.data(), words >> as<Bits>((lanes & 7) * 4));
  }
};

SPLITFUSE_TARGET_END
