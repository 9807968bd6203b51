#pragma once

// Products in AMX's tile registers. Each holds a square: 16 lines of 16 words.
//
// The left operand is a tile's keys or values, as [panel][square along the depth][16][16]. The
// right one is a block's queries or weights, as [word of the depth][row]. Two panels make a strip,
// and its products with 32 rows take one load each.

#include <algorithm>
#include <cstdint>

#include "cpu/kernels/packing.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kSquare = kLine * kLine;
inline constexpr int kStrip = 2 * kLine;  ///< Keys, or channels.

/// Gives this thread's tile registers our shapes until the end of the scope. The host may have set
/// others, and may count on finding them again, as PyTorch does.
class TileShapesScope {
 public:
  TileShapesScope() {
    if constexpr (Target::kAmx) {
      static constexpr Shapes kSquares = {.palette = 1,
                                          .line_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                          .num_lines = {16, 16, 16, 16, 16, 16, 16, 16}};
      save_tile_shapes(&before_);
      load_tile_shapes(&kSquares);
    }
  }
  TileShapesScope(const TileShapesScope&) = delete;
  TileShapesScope& operator=(const TileShapesScope&) = delete;
  ~TileShapesScope() {
    if constexpr (Target::kAmx) before_.palette != 0 ? load_tile_shapes(&before_) : release_tiles();
  }

 private:
  struct alignas(kCacheLine) Shapes {
    uint8_t palette = 0;  ///< 0 while the registers are unused.
    uint8_t reserved[15] = {};
    uint16_t line_bytes[16] = {};
    uint8_t num_lines[16] = {};
  };

  Shapes before_;
};

/// From [word][16 keys or channels] to the order of a left operand, in place.
inline void transpose_squares(float* squares, int64_t count, Prefetcher::Cursor& ahead,
                              uint32_t rounds_each) {
  for (; count > 0; --count, squares += kSquare) {
    ahead.advance(rounds_each);
    transpose(squares, kLine, kLine, squares);
  }
}

/// One strip of a left operand.
struct Strip {
  const float* first;
  int64_t panel_words;  ///< 0 if the second panel is missing. Its sums then repeat the first's.
  int num_squares;
};

/// The sums of one strip and one block, in the registers 0 to 3.
template <class S, Operands Kind>
struct StripSums {
  static constexpr bool kIsWide = S::kVectorsPerKey == 2;

  SPLITFUSE_INLINE static void clear() {
    clear_tile<0>();
    clear_tile<2>();
    if constexpr (kIsWide) clear_tile<1>(), clear_tile<3>();
  }

  /// Calls beside() after each square of the depth, for vector work that may run meanwhile.
  template <class Beside>
  SPLITFUSE_INLINE static void add(Strip strip, const float* rows, const Beside& beside) {
    for (int square = 0; square < strip.num_squares; ++square, rows += kLine * S::kWidth) {
      const float* left = strip.first + square * kSquare;
      load_tile<4, true>(left, kLine);
      load_tile<6, false>(rows, S::kWidth);
      multiply_tiles<Kind, 0, 4, 6>();
      if constexpr (kIsWide) {
        load_tile<7, false>(rows + kLine, S::kWidth);
        multiply_tiles<Kind, 1, 4, 7>();
      }
      load_tile<5, true>(left + strip.panel_words, kLine);
      multiply_tiles<Kind, 2, 5, 6>();
      if constexpr (kIsWide) multiply_tiles<Kind, 3, 5, 7>();
      beside();
    }
  }

  /// As [key or channel][row].
  SPLITFUSE_INLINE static void store(float* target) {
    store_tile<0>(target, S::kWidth);
    if constexpr (kIsWide) store_tile<1>(target + kLine, S::kWidth);
    store_tile<2>(target + kLine * S::kWidth, S::kWidth);
    if constexpr (kIsWide) store_tile<3>(target + kLine * S::kWidth + kLine, S::kWidth);
  }
};

/// Writes all the sums of a left operand that has `count` keys or channels, up to a whole strip.
template <class S, Operands Kind>
SPLITFUSE_INLINE void multiply_strips(const float* left, int count, int num_squares,
                                      const float* rows, float* target) {
  const int64_t panel_words = int64_t{num_squares} * kSquare;
  for (int first = 0; first < count; first += kStrip, left += 2 * panel_words) {
    StripSums<S, Kind>::clear();
    StripSums<S, Kind>::add({left, first + kLine < count ? panel_words : 0, num_squares}, rows,
                            [] {});
    StripSums<S, Kind>::store(target + first * S::kWidth);
  }
}

SPLITFUSE_TARGET_END
