#pragma once

// Rounds the operands of both products to int16, and says when that is accurate enough.
//
// Each vector that enters a dot product is scaled to a fixed 2-norm. By Cauchy-Schwarz no int32 sum
// can then overflow, and the rounding error is in proportion to the vector, whatever its size.
//
// The errors of structured numbers line up. For the scores they are measured, and the worst case
// must fit. For the output no such bound would pass, as random values cancel while the bound grows
// with the keys. There a dither keeps the errors from lining up, so that they cancel too.

#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/codecs/integers.hpp"
#include "cpu/kernels/packing.hpp"

SPLITFUSE_TARGET_BEGIN

/// Of a query, a key, and a row's weights in a tile: a single element may take all of it.
inline constexpr float kInt16Norm = 32700;
/// Added to a sum of squares, it outweighs the squares that underflow.
inline constexpr float kLeastSquares = 0x1p-110F;

/// x * factor as a whole number, in the low half of each word.
SPLITFUSE_INLINE Floats round_scaled(Floats x, Floats factor) {
  return fma(x, factor, splat(kRounder));
}

/// The same after adding a dither, which is less than half a step. So 0 stays 0.
SPLITFUSE_INLINE Floats round_dithered(Floats x, Floats factor, Floats dither) {
  return fma(x, factor, dither) + kRounder;
}

/// By a key's place in its tile. Steps of the golden ratio spread evenly over any regular subset.
inline constexpr auto kDither = [] {
  std::array<float, kMaxTileKeys + kLanes> dither{};
  for (uint32_t key = 0; key < dither.size(); ++key) {
    dither[key] = static_cast<float>(static_cast<int32_t>(key * 0x9E3779B9U)) * (0.995F * 0x1p-32F);
  }
  return dither;
}();

/// `round_scaled`, which also adds the square of its error, in steps, to `squares`.
SPLITFUSE_INLINE Floats round_measured(Floats x, Floats factor, Floats& squares) {
  const Floats rounded = round_scaled(x, factor);
  const Floats error = fma(x, factor, kRounder - rounded);
  squares = fma(error, error, squares);
  return rounded;
}

SPLITFUSE_INLINE Floats norm_of(Floats squares) { return sqrt(squares + kLeastSquares); }

/// What a step stands for, in vectors of these norms. If they hold bfloat16 or int8 numbers, a
/// power of two leaves all but the smallest of those exact.
SPLITFUSE_INLINE Floats unit_for(Floats norm, bool is_power_of_two) {
  const Floats unit = norm * (1 / kInt16Norm);
  if (!is_power_of_two) return unit;
  return fma(unit, Floats{}, as<Floats>(as<Bits>(unit) & 0x7F800000) * 2);  // Keeps NaN.
}

/// The largest 2-norms among some vectors, and among their rounding errors.
struct Norms {
  float whole;
  float error;
};

/// The norms of the rows of `source`, which is [step][row].
template <class S>
SPLITFUSE_INLINE void row_norms(const float* source, int steps,
                                Floats (&norms)[S::kVectorsPerKey]) {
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
  for (int vector = 0; vector < kVectors; ++vector) norms[vector] = norm_of(squares[vector]);
}

/// From [step][row] to [pair of steps][row], through round(x, step, vector of rows).
/// The target may be the source.
template <class S, class Round>
SPLITFUSE_INLINE void pair_steps(const float* source, int steps, float* target,
                                 const Round& round) {
  constexpr int kUnrolled = kAccumulators / S::kVectorsPerKey;
  for (int first = 0; first < steps; first += kUnrolled) {
    SPLITFUSE_UNROLL
    for (int step = 0; step < kUnrolled; step += 2, source += 2 * S::kWidth) {
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < S::kVectorsPerKey; ++vector, target += kLanes) {
        const float* even = source + vector * kLanes;
        store(target, pair_int16(round(load(even), first + step, vector),
                                 round(load(even + S::kWidth), first + step + 1, vector)));
      }
    }
  }
}

/// Rounds a block's queries, and writes each row's unit.
template <class S>
Norms round_queries(const float* source, int steps, DType dtype, float* target, float* units) {
  Floats norms[S::kVectorsPerKey];
  Floats factors[S::kVectorsPerKey];
  Floats errors[S::kVectorsPerKey] = {};
  row_norms<S>(source, steps, norms);
  for (int vector = 0; vector < S::kVectorsPerKey; ++vector) {
    store(units + vector * kLanes, unit_for(norms[vector], dtype == DType::kBFloat16));
    factors[vector] = 1 / load(units + vector * kLanes);
  }
  pair_steps<S>(source, steps, target, [&](Floats x, int /*step*/, int vector) {
    return round_measured(x, factors[vector], errors[vector]);
  });
  Floats whole{};
  Floats error{};
  for (int vector = 0; vector < S::kVectorsPerKey; ++vector) {  // A row of NaN has no say.
    whole = max(norms[vector], whole);
    error = max(sqrt(errors[vector]) / factors[vector], error);
  }
  return {max_across(whole)[0], max_across(error)[0]};
}

/// Rounds a tile's weights in place, and gives each row's unit.
template <class S>
SPLITFUSE_INLINE void round_weights(float* weights, int keys, Floats (&units)[S::kVectorsPerKey]) {
  Floats factors[S::kVectorsPerKey];
  row_norms<S>(weights, keys, units);
  for (int vector = 0; vector < S::kVectorsPerKey; ++vector) {
    units[vector] = unit_for(units[vector], false);
    factors[vector] = 1 / units[vector];
  }
  pair_steps<S>(weights, keys, weights, [&](Floats x, int key, int vector) {
    return round_dithered(x, factors[vector], load_word(&kDither[key]));
  });
}

/// A line of a row's channels, by their parity. Here a line is as many as fill a vector of int16.
template <class Decode>
SPLITFUSE_INLINE EvenOdd read_line(Decode decode, const std::byte* row, int64_t channel) {
  if constexpr (std::is_same_v<Decode, Decoder<BFloat16>>) {
    return unzip_words(load<Bits>(row + channel * sizeof(BFloat16)));
  } else if constexpr (std::is_same_v<Decode, Decoder<int8_t>>) {
    const Ints pairs = widen_to_int16(row + channel);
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

/// Calls use(channel, read) for each line of an array's channels, where read(row) gives that line.
template <class Decode, class Use>
SPLITFUSE_INLINE void for_each_line(Decode decode, int64_t dim, const Use& use) {
  int64_t channel = 0;
  for (; channel + kInt16Lanes <= dim; channel += kInt16Lanes) {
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

/// A tile's keys, as [panel of keys][line of the depth][key in the panel][pairs of channels].
class Int16Keys {
 public:
  /// Of a key's line that starts at `channel`.
  static int64_t offset_of(const KeyWords& words, uint32_t key, uint32_t channel) {
    return (key / kPanel * words.stride + channel) / 2 * kPanel + key % kPanel * kLanes;
  }

  /// Rounds whole panels of the tile's keys, which follow on those before.
  void round(const KeyTile& tile, KeyRange keys, const KeyWords& words, float* target,
             Prefetcher::Cursor& ahead) {
    const KeySource& source = tile.source();
    const auto for_each_part = [&](int first, const auto& use) {
      const auto visit = [&](const PagedRows& paged, const KeyTile::Rows& rows, int word) {
        with_decoder(paged, tile.head,
                     [&](auto decode) { use(decode, rows + first, paged.dim, word); });
      };
      visit(source.keys, tile.key_rows, 0);
      if (source.rope) visit(source.rope, tile.rope_rows, words.rope_word);
    };
    const auto rounds = static_cast<uint32_t>(packing_rounds(tile, words) * kPanel / tile.size());
    Floats whole = splat(keys.lo == 0 ? 0 : norms.whole);
    Floats error = splat(keys.lo == 0 ? 0 : norms.error);
    Floats nan_check = whole * 0.0F;
    for (int first = keys.lo; first < keys.hi; first += kPanel) {
      ahead.advance(rounds);
      Floats squares{};
      for_each_part(first, [&](auto decode, auto rows, int dim, int /*word*/) {
        squares += sum_squares(decode, rows, dim);
      });
      const Floats norm = norm_of(squares);
      const Floats unit = unit_for(norm, fits_pairs(source.keys));
      Floats errors{};
      for_each_part(first, [&](auto decode, auto rows, int dim, int word) {
        errors += round_panel(decode, rows, dim, 1 / unit, target + offset_of(words, first, word));
      });
      const Floats scale = source.key_scale ? load(tile.key_scales + first) : splat(1.0F);
      store(units + first, unit * scale);
      whole = max(abs(norm * scale), whole);
      error = max(abs(sqrt(errors) * unit * scale), error);
      nan_check += norm * scale * 0.0F;
    }
    norms = {max_across(whole)[0] + sum_across(nan_check)[0], max_across(error)[0]};
  }

  float units[kMaxTileKeys];
  Norms norms;  ///< Of the keys so far. `whole` is NaN if a key is not finite.

 private:
  /// Returns each key's sum of squared errors.
  template <class Decode>
  [[gnu::noinline, gnu::flatten]] static Floats round_panel(Decode decode,
                                                            const std::byte* const* rows,
                                                            int64_t dim, Floats by_key,
                                                            float* target) {
    Floats errors[kPanel] = {};
    float factors[kPanel];
    store(factors, by_key);
    for_each_line(decode, dim, [&](int64_t /*channel*/, const auto& read) {
      SPLITFUSE_UNROLL
      for (int key = 0; key < kPanel; ++key, target += kLanes) {
        const auto [even, odd] = read(rows[key]);
        const Floats factor = load_word(factors + key);
        const Floats first = round_measured(even, factor, errors[key]);
        store(target, pair_int16(first, round_measured(odd, factor, errors[key])));
      }
    });
    return sum_each(errors);
  }
};

/// A tile's values, as [line of channels][parity][pair of keys][channels of that parity].
class Int16Values {
 public:
  /// The tile must have no padding. False if it needs floats.
  bool round(const KeyTile& tile, float* target, Prefetcher::Cursor& ahead) {
    const PagedRows& paged = tile.source().values;
    const int keys = tile.size();
    const auto channels = static_cast<int>(round_up(paged.dim, kInt16Lanes));
    float energies[limits::kMaxHeadDim];
    std::fill_n(energies, channels, 0.0F);
    Floats largest{};
    Floats unfit{};
    with_decoder(paged, tile.head, [&](auto decode) {
      for (int first = 0; first < keys; first += kLanes) {
        ahead.advance(rounding_rounds(kLanes, channels));
        const std::byte* const* rows = tile.value_rows + first;
        const Floats stored = sqrt(sum_squares(decode, rows, paged.dim));
        round_rows(decode, rows, paged.dim, kValueNorm / stored, &kDither[first], keys / 2 * kPanel,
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
    return static_cast<int>(index / kInt16Lanes * kInt16Lanes + index % kLanes * 2 +
                            index / kLanes % 2);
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
                                                         Floats by_key, const float* dither,
                                                         int64_t panel_words, float* target,
                                                         float* energies) {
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
              pair_int16(round_dithered(a, factors[key], load_word(dither + key)),
                         round_dithered(b, factors[key + 1], load_word(dither + key + 1)));
          store(target + parity * panel_words + key / 2 * kPanel, pairs);
          squares[parity] = dot_int16(pairs, pairs, squares[parity]);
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
