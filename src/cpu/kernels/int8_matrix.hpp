#pragma once

// The matrix kernel with both products in 8 bits, at twice the rate of bfloat16. It is approximate,
// and serves only a call that asks for it. Tiles that a block does not see whole stay exact.

#include <algorithm>
#include <optional>

#include "cpu/kernels/amx_products.hpp"
#include "cpu/kernels/int8_rounding.hpp"
#include "cpu/kernels/rounding_matrix.hpp"

SPLITFUSE_TARGET_BEGIN

/// sums[column] += rows[step] * scalars[step * kPanel + column], for four steps.
template <bool RowsAreSigned, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply_bytes(Ints (&sums)[Columns][Vectors], const float* rows,
                                     const float* scalars) {
  SPLITFUSE_UNROLL
  for (int step = 0; step < 4; ++step) {
    SPLITFUSE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const Floats scalar = load_word(scalars + step * kPanel + column);
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const Floats row = load(rows + (step * Vectors + vector) * kLanes);
        Ints& sum = sums[column][vector];
        sum = RowsAreSigned ? dot_bytes(scalar, row, sum) : dot_bytes(row, scalar, sum);
      }
    }
  }
}

/// The same for sums that tile registers have stored.
template <int Columns, int Vectors>
SPLITFUSE_INLINE void add_stored(Ints (&sums)[Columns][Vectors], const float* stored) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Columns * Vectors; ++index)
    sums[index / Vectors][index % Vectors] += load<Ints>(stored + index * kLanes);
}

/// Fewer do not repay the rounding of a tile.
inline constexpr int kLeastInt8Rows = 128;

template <class Exact>
class Int8MatrixKernel : public RoundingMatrixKernel<Exact> {
  using Base = RoundingMatrixKernel<Exact>;
  using Base::ahead_, Base::call_, Base::factor_, Base::packed_values_, Base::value_pairs_,
      Base::words_, Base::work_;

 public:
  static constexpr const char* kName = "int8_matrix";
  static constexpr bool kIsAvailable = Target::kByteDot && Exact::kIsAvailable;

  /// A gap before the keys' rotary part would overflow a block's room for its queries.
  static bool serves(const Call& call, const Span& span) {
    return call.products == Products::kInt8 && call.rows_of(span) >= kLeastInt8Rows &&
           (!call.cache.rope || call.cache.keys.dim % (2 * kLine) == 0) &&
           Exact::serves(call, span);
  }
  static int64_t scratch_words(const Workspace& work) {
    return Exact::scratch_words(work) +
           kMaxTileKeys * (Int8Keys::words_for(work.key_words) + work.value_words / 4);
  }

  Int8MatrixKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : Base(call, work, num_rows),
        floats_(call, false),
        byte_words_(Int8Keys::words_for(floats_.stride)),
        int8_keys_(work.of_kernel + Exact::scratch_words(work)),
        int8_values_(int8_keys_ + kMaxTileKeys * byte_words_) {
    this->tile_keys_ = kMaxTileKeys;
  }

  [[nodiscard]] int64_t query_words() const { return offsets_at() + 1; }

  void load_queries(const ItemRows& rows, const Block& block) const {
    if (words_.pairs) Exact::load_queries(rows, block);
    rows.load_queries(block, floats_, work_.staging);
    transpose(work_.staging, block.width, floats_.stride, part(block, floats_at()));
    std::fill(part(block, bytes_at() + floats_.stride / 4), part(block, units_at()), 0.0F);
    for (int first = 0; first < block.width; first += kLanes) {
      for (int word = 0; word < floats_.stride; ++word)
        store(work_.staging + word * kLanes, load(part(block, floats_at() + word) + first));
      Ints sums{};
      const Floats steps = round_columns(
          work_.staging, floats_.stride, !call_.basis.rotates, [&](int word, Floats bytes) {
            store(part(block, bytes_at() + word) + first, bytes);
            sums = dot_bytes(as<Floats>(splat(0x01010101)), bytes, sums);
          });
      store(part(block, units_at()) + first, steps * factor_);
      store(part(block, offsets_at()) + first, as<Floats>(sums * -kUnsignedOffset));
    }
    Exact::double_queries(block, part(block, floats_at()), floats_.stride);
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    value_pairs_ = values_in_pairs(call_, tile.source());
    const int64_t products = this->MatrixKernel::product_rounds(tile, num_rows);
    this->begin_unpacked(prefetcher.start(ahead, products + packing_rounds(tile, floats_)));
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile)) return score_int8<S>(block);
    this->template score_exactly<S>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile)) return accumulate_int8<S>(block);
    this->template accumulate_exactly<S>(block, tile, keys);
  }

 private:
  static constexpr float kLargestWeight = 255;

  // A block's queries, in words of each row: as pairs if exact tiles want those, as floats, as
  // bytes, the step of those, and what makes up for the keys' offset.
  [[nodiscard]] int floats_at() const { return words_.pairs ? Exact::query_words() : 0; }
  [[nodiscard]] int bytes_at() const { return floats_at() + floats_.stride; }
  [[nodiscard]] int units_at() const { return bytes_at() + byte_words_; }
  [[nodiscard]] int offsets_at() const { return units_at() + 1; }
  static float* part(const Block& block, int64_t word) {
    return block.queries + word * block.width;
  }

  bool is_rounded(const Block& block, const KeyTile& tile) {
    return this->rounds_once(block, tile, [&] {
      this->forget_packing();
      if (!round_values(tile) || !round_keys(tile)) return false;
      if constexpr (Target::kAmx) {  // The values follow the keys.
        const int words = kMaxTileKeys * (byte_words_ + work_.value_words / 4);
        transpose_squares(int8_keys_, words / kSquare, ahead_, 0);
      }
      return true;
    });
  }

  /// Plain rows of 16 bits are rounded where they lie. As floats they would not fit the L1 cache.
  /// Gives nothing for other rows.
  template <class Round>
  static std::optional<bool> round_in_place(const PagedRows& paged, const KeyTile::Rows& rows,
                                            const Round& round) {
    std::optional<bool> fits;
    if (paged.dim % kLine != 0) return fits;
    with_first_that_reads<Decoder<BFloat16>, Decoder<Float16>>(paged, 0, [&](auto decode) {
      fits = round([&rows, decode](int key, int channel) { return decode(rows[key], channel); });
    });
    return fits;
  }

  bool round_values(const KeyTile& tile) {
    const auto round = [&](auto stored) { return values_.round(tile, stored, int8_values_); };
    if (const auto fits = round_in_place(tile.source().values, tile.value_rows, round))
      return *fits;
    with_values<false>(tile, false, [&](auto /*pairs*/, auto decode) {
      pack_values<false>(tile, decode, packed_values_);
    });
    return round([packed = packed_values_](int key, int channel) {
      return load(packed + value_offset(kMaxTileKeys, key, channel));
    });
  }

  bool round_keys(const KeyTile& tile) {
    const auto round = [&](auto stored) {
      return keys_.round(tile, floats_, stored, !call_.basis.rotates, work_.staging, int8_keys_);
    };
    if (!tile.source().rope) {
      if (const auto fits = round_in_place(tile.source().keys, tile.key_rows, round)) {
        ahead_.advance(packing_rounds(tile, floats_));
        return *fits;
      }
    }
    pack_keys(tile, floats_, work_.of_kernel, ahead_);
    return round([packed = work_.of_kernel, words = floats_](int key, int word) {
      return load(packed + key_offset(words, key, word));
    });
  }

  /// The exact scores of the tile's mean key.
  template <class S>
  SPLITFUSE_INLINE void score_mean(const Block& block, Floats (&scores)[S::kVectorsPerKey]) const {
    constexpr int kVectors = S::kVectorsPerKey;
    Floats sums[4 * kVectors] = {};
    for (int word = 0; word < floats_.stride; word += 4) {
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4 * kVectors; ++index) {
        const float* mean = keys_.mean + word;
        sums[index] = fma(load(part(block, floats_at() + word) + index * kLanes),
                          Target::kDoublesSteps ? load_two_words(mean + index / (2 * kVectors) * 2)
                                                : splat(mean[index / kVectors]),
                          sums[index]);
      }
    }
    for (int index = 0; index < 2 * kVectors; ++index) sums[index] += sums[index + 2 * kVectors];
    for (int at = 0; at < kVectors; ++at) {
      scores[at] = factor_ * (Target::kDoublesSteps ? add_steps(sums[2 * at], sums[2 * at + 1])
                                                    : sums[at] + sums[at + kVectors]);
    }
  }

  template <class S>
  [[gnu::noinline]] void score_int8(Block& block) {
    constexpr int kKeys = MatrixKernel::kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    if constexpr (Target::kAmx) {
      multiply_strips<S, Operands::kUnsignedAndSignedBytes>(
          int8_keys_, kMaxTileKeys, byte_words_ / kLine, part(block, bytes_at()), work_.scores);
    }
    Floats of_mean[kVectors];
    score_mean<S>(block, of_mean);
    Floats largest[kVectors];
    for (Floats& lanes : largest) lanes = splat(-kInfinity);
    const float* const units = part(block, units_at());
    float* score = work_.scores;
    for (int first = 0; first < kMaxTileKeys; first += kKeys) {
      ahead_.advance(words_.stride);
      Ints sums[kKeys][kVectors];
      SPLITFUSE_UNROLL
      for (int index = 0; index < kAccumulators; ++index)
        sums[index / kVectors][index % kVectors] =
            load<Ints>(units + S::kWidth + index % kVectors * kLanes);
      if constexpr (Target::kAmx) {
        add_stored(sums, score);
      } else {
        const float* line = int8_keys_ + value_offset(byte_words_, 0, first);
        const float* rows = part(block, bytes_at());
        do {
          multiply_bytes<true>(sums, rows, line);
          line += kPanel * 4;
        } while ((rows += 4 * S::kWidth) != units);
        settle(sums);
      }
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, score += kLanes) {
          const Floats sum =
              __builtin_convertvector(sums[key][vector], Floats) * keys_.units[first + key];
          const Floats scaled = fma(sum, load(units + vector * kLanes), of_mean[vector]);
          largest[vector] = max(scaled, largest[vector]);
          store(score, scaled);
        }
      }
    }
    std::copy_n(largest, kVectors, block.tile_max);
    block.knows_tile_max = true;
  }

  /// The softmax, with each row's largest weight in the tile as 255. Gives the step of those. The
  /// sum is that of the weights as rounded, so their rounding cancels where the values agree.
  template <class S>
  SPLITFUSE_INLINE void weigh(Block& block, Floats (&units)[S::kVectorsPerKey]) const {
    constexpr int kVectors = S::kVectorsPerKey;
    if (!std::exchange(block.knows_tile_max, true)) {
      std::fill_n(block.tile_max, kVectors, splat(-kInfinity));
      S::transform(work_.scores, {0, kMaxTileKeys}, [&](Floats score, int /*key*/, int vector) {
        block.tile_max[vector] = max(score, block.tile_max[vector]);
        return score;
      });
    }
    Floats reference[kVectors];
    raise_maxima<S, kVectors>(block, work_.scores, work_.scores, reference);
    Floats top[kVectors];
    std::copy_n(block.tile_max, kVectors, top);
    Ints sums[kVectors] = {};
    for (int key = 0; key < kMaxTileKeys; key += 4) {
      Floats weights[4 * kVectors];
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4 * kVectors; ++index)
        weights[index] =
            load(work_.scores + key * S::kWidth + index * kLanes) - top[index % kVectors];
      exp2_each<true>(weights);
      SPLITFUSE_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        const Floats bytes = join_bytes({weights[at], weights[at + kVectors],
                                         weights[at + 2 * kVectors], weights[at + 3 * kVectors]},
                                        splat(kLargestWeight));
        sums[at] = dot_bytes(bytes, as<Floats>(splat(0x01010101)), sums[at]);
        store(work_.weights + key / 4 * S::kWidth + at * kLanes, bytes);
      }
    }
    for (int at = 0; at < kVectors; ++at) {
      // A byte cannot be NaN, so the step carries that of a query.
      const Floats nan_check = load(part(block, units_at()) + at * kLanes) * 0.0F;
      units[at] = exp2(top[at] - reference[at]) / kLargestWeight + nan_check;
      block.sum[at] = fma(block.sum[at], block.decay[at],
                          __builtin_convertvector(sums[at], Floats) * units[at]);
    }
  }

  template <class S>
  [[gnu::noinline]] void accumulate_int8(Block& block) {
    constexpr int kChannels = MatrixKernel::kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    constexpr int kSteps = kMaxTileKeys / 4;
    Floats units[kVectors];
    weigh<S>(block, units);
    if constexpr (Target::kAmx) {
      multiply_strips<S, Operands::kSignedAndUnsignedBytes>(
          int8_values_, work_.value_words, kSteps / kLine, work_.weights, work_.staging);
    }
    float* output = block.outputs;
    for (int channel = 0; channel < call_.value_dim; channel += kChannels) {
      ahead_.advance(kMaxTileKeys / (value_pairs_ ? 2 : 1));
      Ints sums[kChannels][kVectors] = {};
      if constexpr (Target::kAmx) {
        add_stored(sums, work_.staging + channel * S::kWidth);
      } else {
        const float* values = int8_values_ + value_offset(kSteps, 0, channel);
        for (int step = 0; step < kSteps; step += 4)
          multiply_bytes<false>(sums, work_.weights + step * S::kWidth, values + step * kPanel);
        settle(sums);
      }
      SPLITFUSE_UNROLL
      for (int column = 0; column < kChannels; ++column) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, output += kLanes) {
          const Floats sum = __builtin_convertvector(sums[column][vector], Floats) *
                             values_.units[channel + column];
          store(output, fma(sum, units[vector], load(output) * block.decay[vector]));
        }
      }
    }
  }

  TileShapesScope shapes_;
  KeyWords floats_;
  int byte_words_;  ///< Of a rounded query or key.
  float* int8_keys_;
  float* int8_values_;
  Int8Keys keys_;
  Int8Values values_;
};

SPLITFUSE_TARGET_END
