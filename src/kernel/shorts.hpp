#pragma once

// Rounds the operands of both products to int16, and says when that is accurate enough.
//
// Each vector that enters a dot product is scaled to a fixed 2-norm. By Cauchy-Schwarz no int32 sum
// can then overflow, and the rounding error is in proportion to the vector, whatever its size.

#include <algorithm>
#include <cstdint>

#include "kernel/block.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/packing.hpp"
#include "kernel/workspace.hpp"
#include "simd/simd.hpp"

#ifdef SPLITFUSE_HAS_SHORTS
SPLITFUSE_TARGET_BEGIN

static_assert(kPanel == kLanes && kLine == 2 * kLanes);

/// Of a query, a key, and a row's weights in a tile: a single element may take all of it.
inline constexpr float kShortNorm = 32700;
/// Added to a sum of squares, it outweighs the squares that underflow.
inline constexpr float kLeastSquares = 0x1p-110F;

/// Rounds each row of `source`, which is [step][row], and gives what a unit of it stands for.
/// Within each run of 2 * `Distance` steps, a step is paired with the one `Distance` after it.
/// With a `Distance` of 1 the target may be the source.
template <class S, int Distance>
SPLITFUSE_INLINE void round_rows(const float* source, int steps, float* target,
                                 Floats (&units)[S::kVectorsPerKey]) {
  constexpr int kVectors = S::kVectorsPerKey;
  Floats squares[kAccumulators] = {};
  for (const float* at = source; at < source + steps * S::kWidth; at += kAccumulators * kLanes) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < kAccumulators; ++index) {
      const Floats x = load(at + index * kLanes);
      squares[index] = fma(x, x, squares[index]);
    }
  }
  SPLITFUSE_UNROLL
  for (int index = kAccumulators - 1; index >= kVectors; --index) {
    squares[index - kVectors] += squares[index];
  }
  Floats factors[kVectors];
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    units[vector] = sqrt(squares[vector] + kLeastSquares) * (1 / kShortNorm);
    factors[vector] = 1 / units[vector];
  }
  for (int run = 0; run < steps; run += 2 * Distance) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Distance * kVectors; ++index, target += kLanes) {
      const float* first = source + run * S::kWidth + index * kLanes;
      const Floats factor = factors[index % kVectors];
      store(target,
            round_to_shorts(load(first) * factor, load(first + Distance * S::kWidth) * factor));
    }
  }
}

/// A packed tile with no padding, rounded. The layouts are those of the floats at half the size:
/// a key's channel is paired with the one a vector on, and a value with that of the next key.
class ShortTile {
 public:
  /// False if the tile needs floats.
  bool round(const KeyTile& tile, const Depth& depth, const Workspace& work) {
    if (!round_values(tile, work.packed_values, work.short_values)) return false;
    round_keys(tile, depth, work.packed_keys, work.short_keys);
    return true;
  }

  float key_units[kMaxTileKeys];
  float largest_key_unit;  ///< NaN if a key is not finite.
  /// A unit of a key's values is value_scale * value_units[key]. The latter go into the weights.
  float value_units[kMaxTileKeys];
  float value_scale;

 private:
  /// When a channel that dwarfs the others cancels in a row, the small rest keeps its error.
  static constexpr float kLargestChannelShare = 0.25F;
  /// With that share of 128 keys, a channel's norm stays under 2^16.
  static constexpr float kValueNorm = 11500;
  static_assert(kMaxTileKeys <= 128);
  /// Lifts the weights, which reach down to 2^-100, to where their squares are normal numbers.
  static constexpr float kLargestValueUnit = 0x1p50F;

  /// The sums of squares of a vector of keys, each of `count` vectors at address(key, index).
  template <class Address>
  SPLITFUSE_INLINE static Floats sum_squares(int count, const Address& address) {
    Floats squares[kLanes] = {};
    for (int index = 0; index < count; ++index) {
      SPLITFUSE_UNROLL
      for (int key = 0; key < kLanes; ++key) {
        const Floats x = load(address(key, index));
        squares[key] = fma(x, x, squares[key]);
      }
    }
    return sum_each(squares);
  }

  [[gnu::noinline]] void round_keys(const KeyTile& tile, Depth depth, const float* packed,
                                    float* target) {
    Floats largest{};
    Floats poison{};
    for (int first = 0; first < tile.size(); first += kPanel) {
      const float* panel = packed + key_offset(depth, first, 0);
      const Floats squares = sum_squares(depth.stride / kLanes, [&](int key, int index) {
        return panel + key_offset(depth, 0, index * kLanes) + key * kLine;
      });
      Floats units = sqrt(squares + kLeastSquares) * (1 / kShortNorm);
      const Floats factors = 1 / units;
      for (const float* line = panel; line < panel + depth.stride * kPanel;) {
        SPLITFUSE_UNROLL
        for (int key = 0; key < kPanel; ++key, line += kLine, target += kLanes) {
          store(target,
                round_to_shorts(load(line) * factors[key], load(line + kLanes) * factors[key]));
        }
      }
      if (tile.source().key_scale) units *= load(tile.key_scales + first);
      store(key_units + first, units);
      largest = max(abs(units), largest);
      poison += units * 0.0F;
    }
    largest_key_unit = max_across(largest)[0] + sum_across(poison)[0];
  }

  [[gnu::noinline]] bool round_values(const KeyTile& tile, const float* packed, float* target) {
    const int keys = tile.size();
    const int panels = tile.source().values.dim / kPanel;
    float factors[kMaxTileKeys];
    Floats largest{};
    Floats unfit{};
    for (int first = 0; first < keys; first += kLanes) {
      const Floats stored = sqrt(sum_squares(panels, [&](int key, int panel) {
        return packed + value_offset(keys, first + key, panel * kPanel);
      }));
      const Floats norms =
          tile.source().value_scale ? stored * load(tile.value_scales + first) : stored;
      store(factors + first, kValueNorm / stored);
      store(value_units + first, norms);
      largest = max(norms, largest);
      unfit = (norms > 0x1p-40F) & (norms < 0x1p40F) ? unfit : splat(1.0F);
    }
    if (max_across(unfit)[0] != 0) return false;
    const float largest_norm = max_across(largest)[0];
    value_scale = largest_norm / (kLargestValueUnit * kValueNorm);
    for (int first = 0; first < keys; first += kLanes) {
      store(value_units + first, load(value_units + first) * (kLargestValueUnit / largest_norm));
    }

    Floats heaviest{};
    for (int panel = 0; panel < panels; ++panel) {
      Floats squares{};
      for (int key = 0; key < keys; key += 2, packed += 2 * kPanel, target += kPanel) {
        const Floats even = load(packed) * factors[key];
        const Floats odd = load(packed + kPanel) * factors[key + 1];
        squares += fma(even, even, odd * odd);
        store(target, round_to_shorts(even, odd));
      }
      heaviest = max(squares, heaviest);
    }
    return max_across(heaviest)[0] <=
           kLargestChannelShare * kValueNorm * kValueNorm * static_cast<float>(keys);
  }
};

SPLITFUSE_TARGET_END
#endif
