#pragma once

// Rounds the operands of both products to int16, and says when that is accurate enough.
//
// Each vector that enters a dot product is scaled to a fixed 2-norm. By Cauchy-Schwarz no int32 sum
// can then overflow, and the rounding error is in proportion to the vector, whatever its size.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernel/block.hpp"
#include "kernel/call.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/packing.hpp"
#include "kernel/prefetcher.hpp"
#include "kernel/rows.hpp"
#include "simd/simd.hpp"

#ifdef SPLITFUSE_HAS_SHORTS
SPLITFUSE_TARGET_BEGIN

static_assert(kPanel == kLanes && kLine == 2 * kLanes);

/// Only the promise for bfloat16 and int8 has room for the rounding. Keys that a mask or a tree
/// hides would reach a row through the bounds, and short rows cancel too often by chance.
inline bool may_round(const Call& call, const Span& span) {
  const DType dtype = call.cache.values.dtype;
  return (dtype == DType::kBFloat16 || dtype == DType::kInt8) && !call.mask && !call.bias &&
         !call.batch->requests[span.request].branches() && call.value_dim >= 32 &&
         call.value_dim % kLanes == 0;
}

/// Of a query, a key, and a row's weights in a tile: a single element may take all of it.
inline constexpr float kShortNorm = 32700;
/// Added to a sum of squares, it outweighs the squares that underflow.
inline constexpr float kLeastSquares = 0x1p-110F;

/// x * factor as a whole number, in the low half of each word.
SPLITFUSE_INLINE Floats round_scaled(Floats x, Floats factor) {
  return fma(x, factor, splat(kRounder));
}

/// What a unit stands for, in vectors with these sums of squares.
SPLITFUSE_INLINE Floats unit_for(Floats squares) {
  return sqrt(squares + kLeastSquares) * (1 / kShortNorm);
}

/// Rounds each row of `source`, which is [step][row], to [pair of steps][row], and gives its unit.
/// The target may be the source.
template <class S>
SPLITFUSE_INLINE void round_rows(const float* source, int steps, float* target,
                                 Floats (&units)[S::kVectorsPerKey]) {
  constexpr int kVectors = S::kVectorsPerKey;
  const float* const end = source + steps * S::kWidth;
  Floats squares[kAccumulators] = {};
  for (const float* at = source; at < end; at += kAccumulators * kLanes) {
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
    units[vector] = unit_for(squares[vector]);
    factors[vector] = 1 / units[vector];
  }
  for (; source < end; source += kAccumulators * kLanes) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < kAccumulators / 2; ++index, target += kLanes) {
      const float* even = source + (index + index / kVectors * kVectors) * kLanes;
      const Floats factor = factors[index % kVectors];
      store(target, pair_shorts(round_scaled(load(even), factor),
                                round_scaled(load(even + S::kWidth), factor)));
    }
  }
}

/// A line of a row's channels, by their parity.
template <class Decode>
SPLITFUSE_INLINE EvenOdd read_line(Decode decode, const std::byte* row, int64_t channel) {
  if constexpr (std::is_same_v<Decode, Decoder<BFloat16>>) {
    return unzip_words(load<Bits>(row + channel * sizeof(BFloat16)));
  } else if constexpr (std::is_same_v<Decode, Decoder<int8_t>>) {
    const Ints pairs = widen_to_shorts(row + channel);
    return {__builtin_convertvector(as<Ints>(as<Bits>(pairs) << 16) >> 16, Floats),
            __builtin_convertvector(pairs >> 16, Floats)};
  } else {
    return unzip(decode(row, channel), decode(row, channel + kLanes), LaneIndices{});
  }
}

/// The same where the row ends within the line.
template <class Decode>
SPLITFUSE_INLINE EvenOdd read_last_line(Decode decode, const std::byte* row, int64_t channel,
                                        int64_t dim) {
  const Floats second = channel + kLanes < dim ? decode(row, channel + kLanes, dim) : Floats{};
  return unzip(decode(row, channel, dim), second, LaneIndices{});
}

/// Calls use(channel, read) for each line of a plane's channels, where read(row) gives that line.
template <class Decode, class Use>
SPLITFUSE_INLINE void for_each_line(Decode decode, int64_t dim, const Use& use) {
  int64_t channel = 0;
  for (; channel + kLine <= dim; channel += kLine) {
    use(channel, [&](const std::byte* row) { return read_line(decode, row, channel); });
  }
  if (channel < dim) {
    use(channel, [&](const std::byte* row) { return read_last_line(decode, row, channel, dim); });
  }
}

/// The sums of squares of a vector of rows.
template <class Decode>
[[gnu::noinline, gnu::flatten]] Floats sum_squares(Decode decode, const std::byte* const* rows,
                                                   int64_t dim) {
  Floats squares[kLanes] = {};
  for_each_line(decode, dim, [&](int64_t /*channel*/, const auto& read) {
    SPLITFUSE_UNROLL
    for (int key = 0; key < kLanes; ++key) {
      const auto [even, odd] = read(rows[key]);
      squares[key] = add_product(even, even, add_product(odd, odd, squares[key]));
    }
  });
  return sum_each(squares);
}

/// A tile's keys, as [panel of keys][line of the depth][key in the panel][8 pairs of channels].
class ShortKeys {
 public:
  /// The tile must have no padding.
  void round(const KeyTile& tile, const Depth& depth, float* target, Prefetcher::Cursor& ahead) {
    const KeySource& source = tile.source();
    const auto for_each_part = [&](int first, const auto& use) {
      const auto visit = [&](const Plane& plane, const KeyTile::Rows& rows, int word) {
        with_decoder(plane, tile.head,
                     [&](auto decode) { use(decode, rows + first, plane.dim, word); });
      };
      visit(source.keys, tile.key_rows, 0);
      if (source.rope) visit(source.rope, tile.rope_rows, depth.rope_word);
    };
    const auto rounds = static_cast<uint32_t>(packing_rounds(tile, depth) * kPanel / tile.size());
    Floats largest{};
    Floats poison{};
    for (int first = 0; first < tile.size(); first += kPanel) {
      ahead.leap(rounds);
      Floats squares{};
      for_each_part(first, [&](auto decode, auto rows, int dim, int /*word*/) {
        squares += sum_squares(decode, rows, dim);
      });
      Floats scaled = unit_for(squares);
      for_each_part(first, [&](auto decode, auto rows, int dim, int word) {
        round_panel(decode, rows, dim, 1 / scaled, target + key_offset(depth, first, word) / 2);
      });
      if (source.key_scale) scaled *= load(tile.key_scales + first);
      store(units + first, scaled);
      largest = max(abs(scaled), largest);
      poison += scaled * 0.0F;
    }
    largest_unit = max_across(largest)[0] + sum_across(poison)[0];
  }

  float units[kMaxTileKeys];
  float largest_unit;  ///< NaN if a key is not finite.

 private:
  template <class Decode>
  [[gnu::noinline, gnu::flatten]] static void round_panel(Decode decode,
                                                          const std::byte* const* rows, int64_t dim,
                                                          Floats by_key, float* target) {
    Floats factors[kPanel];
    SPLITFUSE_UNROLL
    for (int key = 0; key < kPanel; ++key) factors[key] = splat(by_key[key]);
    for_each_line(decode, dim, [&](int64_t /*channel*/, const auto& read) {
      SPLITFUSE_UNROLL
      for (int key = 0; key < kPanel; ++key, target += kLanes) {
        const auto [even, odd] = read(rows[key]);
        store(target,
              pair_shorts(round_scaled(even, factors[key]), round_scaled(odd, factors[key])));
      }
    });
  }
};

/// A tile's values, as [line of channels][parity][pair of keys][8 channels of that parity].
class ShortValues {
 public:
  /// The tile must have no padding. False if it needs floats.
  bool round(const KeyTile& tile, float* target, Prefetcher::Cursor& ahead) {
    const Plane& plane = tile.source().values;
    const int keys = tile.size();
    const auto channels = static_cast<int>(round_up(plane.dim, kLine));
    float energies[limits::kMaxHeadDim];
    std::fill_n(energies, channels, 0.0F);
    Floats largest{};
    Floats unfit{};
    with_decoder(plane, tile.head, [&](auto decode) {
      for (int first = 0; first < keys; first += kLanes) {
        ahead.leap(rounding_rounds(kLanes, channels));
        const std::byte* const* rows = tile.value_rows + first;
        const Floats stored = sqrt(sum_squares(decode, rows, plane.dim));
        round_rows(decode, rows, plane.dim, kValueNorm / stored, keys / 2 * kPanel,
                   target + first / 2 * kPanel, energies);
        const Floats norms =
            tile.source().value_scale ? stored * load(tile.value_scales + first) : stored;
        store(units + first, norms);
        largest = max(norms, largest);
        unfit = ((norms > 0x1p-40F) & (norms < 0x1p40F)) ? unfit : splat(1.0F);
      }
    });
    if (max_across(unfit)[0] != 0) return false;

    const float largest_norm = max_across(largest)[0];
    scale = largest_norm / (kLargestUnit * kValueNorm);
    for (int first = 0; first < keys; first += kLanes) {
      store(units + first, load(units + first) * (kLargestUnit / largest_norm));
    }
    Floats heaviest{};
    for (int channel = 0; channel < channels; channel += kLanes) {
      heaviest = max(load(energies + channel), heaviest);
    }
    return max_across(heaviest)[0] <=
           kLargestChannelShare * kValueNorm * kValueNorm * static_cast<float>(keys);
  }

  /// The channel that comes at `index` in this order.
  static int channel_at(unsigned index) {
    return static_cast<int>(index / kLine * kLine + index % kLanes * 2 + index / kLanes % 2);
  }

  /// For the prefetcher: as for packing keys, one per four vectors.
  static uint32_t rounding_rounds(int keys, int channels) { return keys * channels / (4 * kLanes); }

  /// A unit of a key's values is scale * units[key]. The latter go into the weights.
  float units[kMaxTileKeys];
  float scale;

 private:
  /// When a channel that dwarfs the others cancels in a row, the small rest keeps its error.
  static constexpr float kLargestChannelShare = 0.25F;
  /// With that share of 128 keys, a channel's norm stays under 2^16.
  static constexpr float kValueNorm = 11500;
  static_assert(kMaxTileKeys <= 128);
  /// Lifts the weights, which reach down to 2^-100, to where their squares are normal numbers.
  static constexpr float kLargestUnit = 0x1p50F;

  /// Rounds a vector of rows, and adds each channel's squares to `energies`.
  template <class Decode>
  [[gnu::noinline, gnu::flatten]] static void round_rows(Decode decode,
                                                         const std::byte* const* rows, int64_t dim,
                                                         Floats by_key, int64_t panel_words,
                                                         float* target, float* energies) {
    Floats factors[kLanes];
    SPLITFUSE_UNROLL
    for (int key = 0; key < kLanes; ++key) factors[key] = splat(by_key[key]);
    for_each_line(decode, dim, [&](int64_t channel, const auto& read) {
      Ints squares[2] = {};
      SPLITFUSE_UNROLL
      for (int key = 0; key < kLanes; key += 2) {
        const EvenOdd first = read(rows[key]);
        const EvenOdd second = read(rows[key + 1]);
        const auto put = [&](int parity, Floats a, Floats b) {
          const Floats pairs =
              pair_shorts(round_scaled(a, factors[key]), round_scaled(b, factors[key + 1]));
          store(target + parity * panel_words + key / 2 * kPanel, pairs);
          squares[parity] = dot_shorts(pairs, pairs, squares[parity]);
        };
        put(0, first.even, second.even);
        put(1, first.odd, second.odd);
      }
      SPLITFUSE_UNROLL
      for (int parity = 0; parity < 2; ++parity) {
        float* energy = energies + channel + parity * kLanes;
        store(energy, load(energy) + __builtin_convertvector(squares[parity], Floats));
      }
      target += 2 * panel_words;
    });
  }
};

SPLITFUSE_TARGET_END
#endif
