#pragma once

// The streaming kernel with int16 products, for int8 and int4 caches. Keys and values enter them as
// they are. Queries and weights are rounded, and a product goes back to floats unless the errors of
// that rounding are too small to matter even if they all add up.

#include <algorithm>
#include <cmath>

#include "cpu/kernels/byte_products.hpp"
#include "cpu/kernels/int16_rounding.hpp"
#include "cpu/kernels/integer_products.hpp"
#include "cpu/kernels/streaming.hpp"

SPLITFUSE_TARGET_BEGIN

/// Rounds scaled vectors, and keeps count of how far each lane has moved.
struct Rounder {
  Floats factor;
  Floats error{};

  SPLITFUSE_INLINE Floats round(Floats x, Floats dither = Floats{}) {
    const Floats rounded = round_dithered(x, factor, dither);
    error += abs(fma(x, factor, kRounder - rounded));
    return rounded;
  }
};

/// After a block's queries come the same as int16.
class Int16StreamingKernel : public StreamingKernel {
 public:
  static constexpr const char* kName = "int16_streaming";
  static constexpr bool kIsAvailable = Target::kInt16Dot || Target::kSignedByteDot;

  Int16StreamingKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : StreamingKernel(call, work, num_rows, false) {}

  /// Up to 256 channels, no sum leaves int32.
  static bool serves(const Call& call, const Span& span) {
    return may_round(call) && scores_by_channels(call, call.rows_of(span)) &&
           has_integers(call.cache.keys) && has_integers(call.cache.values) && call.head_dim <= 256;
  }

  [[nodiscard]] int query_words() const {
    return words_.stride + static_cast<int>(round_up(words_.stride, kByteLanes)) / 2;
  }

  void load_queries(const ItemRows& rows, const Block& block) {
    StreamingKernel::load_queries(rows, block);
    State& state = state_of(block) = State{};
    state.has_even_values = call_.basis.rotates;
    if (scores_by_digits(block.width) && words_.stride % kByteLanes != 0)
      std::fill_n(int16_queries(block) + words_.stride / kByteLanes * 8 * kLanes, 8 * kLanes, 0.0F);
    float worst_error = 0;
    for (int row = 0; row < block.width; ++row) {
      const float* query = work_.staging + row * words_.stride;
      const Floats unit = unit_of(max_across(largest_of(query, words_.stride)));
      Rounder rounder{1 / unit};
      int32_t offset = 0;
      with_integers(call_.cache.keys, [&]<class Decode>(Decode /*decode*/) {
        offset = round_query<Decode>(block, row, rounder);
      });
      for (int lane = row; lane < kLanes; lane += block.width) {
        state.query_units[lane] = unit[0];
        state.offsets[lane] = offset;
      }
      const float error = sum_across(rounder.error)[0] * unit[0];
      worst_error = std::isnan(error) ? kInfinity : std::max(worst_error, error);
    }
    state.score_error = worst_error * kLargestByte * std::abs(call_.scale);
    if (Target::kSignedByteDot) {
      split_queries(int16_queries(block), block.width, words_.stride / 2);
    } else if (!scores_by_digits(block.width)) {
      skew_queries(int16_queries(block), block.width, block.num_rows, words_.stride / 2);
    }
  }

  template <class S>
  SPLITFUSE_INLINE void score(const Block& block, const KeyTile& tile, KeyRange keys) {
    if constexpr (S::kWidth <= 4) {
      if (is_whole(block, tile) && scores_are_close(state_of(block), tile))
        return score_rounded<S>(block, tile, keys);
    }
    StreamingKernel::score<S>(block, tile, keys);
  }

  template <class S>
  SPLITFUSE_INLINE void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    weigh<S>(block, tile, keys);
    if constexpr (S::kWidth <= 4) {
      state_of(block).slack *= block.decay[0];
      if (is_whole(block, tile) && try_int16_values<S>(block, tile)) return;
    }
    add_weighted<S>(block, tile, keys);
  }

 private:
  static constexpr float kLargestByte = 128;
  static constexpr float kLargestWeight = Target::kSignedByteDot ? kLargestTwoDigits : 32767;
  /// All three are for the worst case. On normal numbers the errors are twenty times smaller.
  /// Scores and sums share half of the promise, and the other half is for rounding the output.
  static constexpr float kLargestError = 3.8e-3F;
  static constexpr float kLargestScoreError = 2e-3F;
  static constexpr float kHarmlessScoreError = 1e-4F;
  /// Of the energy of a row's sums, in one channel.
  static constexpr float kLargestChannelShare = 0.5F;

  static constexpr bool scores_by_digits(int width) { return Target::kByteDot && width == 4; }

  struct State {
    Floats query_units;
    Ints offsets;       ///< For `score_by_digits`.
    Floats slack;       ///< What earlier tiles left of the error that they were allowed, by row.
    float score_error;  ///< At most, for a key scale of 1.
    float tile_score_error;
    /// A channel that dwarfs the others and cancels magnifies the errors of the scores. So they
    /// are rounded only after a tile whose sums had no such channel. A rotation leaves none.
    bool has_even_values;
  };

  template <class S>
  SPLITFUSE_INLINE void score_rounded(const Block& block, const KeyTile& tile, KeyRange keys) {
    const Int16ScoreWriter writer{writer_for(tile), state_of(block).query_units};
    const float* queries = int16_queries(block);
    with_integers(call_.cache.keys, [&](auto decode) {
      if constexpr (scores_by_digits(S::kWidth)) {
        score_by_digits(decode, queries, state_of(block).offsets, call_.head_dim, tile, keys.hi,
                        writer, ahead_);
      } else if constexpr (Target::kSignedByteDot) {
        with_rows<S>(block, [&](auto rows) {
          score_by_bytes<S, rows>(decode, queries, call_.head_dim, tile, writer, ahead_);
        });
      } else {
        with_rows<S>(block, [&](auto rows) {
          score_by_channels<S, rows, true>(decode, queries, words_.stride / 2, tile, keys, writer,
                                           ahead_);
        });
      }
    });
  }

  /// Lane by lane, and not so small that a factor from it would overflow. NaN is passed over.
  static Floats largest_of(const float* numbers, int count) {
    Floats first = splat(0x1p-110F);
    Floats second = first;
    for (int index = 0; index < count; index += 2 * kLanes) {
      first = max(abs(load(numbers + index)), first);
      second = max(abs(load(numbers + index + kLanes)), second);
    }
    return max(first, second);
  }

  /// Of a query. A power of two leaves all but the smallest of bfloat16 numbers exact.
  [[nodiscard]] Floats unit_of(Floats largest) const {
    const Floats unit = largest * (1 / (kLargestTwoDigits - 1));
    if (call_.q.dtype != DType::kBFloat16 || call_.basis.rotates) return unit;
    return as<Floats>(as<Bits>(2 * unit) & 0x7F800000);
  }

  /// From the staging area to the form that the block's scores take. Returns the row's offset.
  template <class Decode>
  int32_t round_query(const Block& block, int row, Rounder& rounder) const {
    const float* query = work_.staging + row * words_.stride;
    Ints offsets{};
    for (int channel = 0; channel < words_.stride; channel += kInt16Lanes) {
      Floats first = rounder.round(load(query + channel));
      Floats second = rounder.round(load(query + channel + kLanes));
      float* const target = int16_queries(block);
      if (scores_by_digits(block.width)) {
        offsets += put_digits(first, row, channel, target);
        offsets += put_digits(second, row, channel + kLanes, target);
      } else {
        if (!Target::kSignedByteDot) Decode::to_order(first, second);
        const auto [even, odd] = unzip(first, second, LaneIndices{});
        store(target + channel / 2 * block.width + row * kLanes, pair_int16(even, odd));
      }
    }
    return sum_across(offsets)[0];
  }

  State& state_of(const Block& block) { return states_[&block - work_.blocks]; }

  [[nodiscard]] float* int16_queries(const Block& block) const {
    return block.queries + block.width * words_.stride;
  }

  /// Every key so far has a say in the choice, so all rows of the block must have seen the same.
  [[nodiscard]] bool is_whole(const Block& block, const KeyTile& tile) const {
    return &tile.source() == &call_.cache && tile.size() == tile_keys_ &&
           block.seen == Seen::kPlain && !block.needs_masks && block.wanted_by == nullptr &&
           block.seen_by_all.lo == block.seen_by_any.lo;
  }

  static bool scores_are_close(State& state, const KeyTile& tile) {
    const float* scales = tile.dynamic_key_scales();
    const float scale = scales == nullptr ? 1 : max_across(largest_of(scales, tile.size()))[0];
    const float error = state.score_error * scale;
    const bool are_close =
        error <= (state.has_even_values ? kLargestScoreError : kHarmlessScoreError);
    state.tile_score_error = are_close ? error : 0;
    return are_close;
  }

  /// Changes no sum of the block if it returns false.
  /// The rounded weights take the room of packed keys, which scores by channels do without.
  template <class S>
  [[gnu::noinline]] bool try_int16_values(Block& block, const KeyTile& tile) {
    const int count = tile.size() * S::kWidth;
    const Floats largest = max_across<S::kWidth>(largest_of(work_.weights, count));
    Rounder rounder{kLargestWeight / largest};
    for (int index = 0; index < count; index += 2 * kLanes) {
      const float* weights = work_.weights + index;
      const float* dither = &kDither[index / S::kWidth];
      const auto [even, odd] =
          unzip<S::kWidth>(load(weights), load(weights + kLanes), LaneIndices{});
      const Floats low = rounder.round(even, S::by_key(dither));
      store(work_.of_kernel + index / 2,
            pair_int16(low, rounder.round(odd, S::by_key(dither + S::kKeysPerVector))));
    }
    const int dim = call_.value_dim;
    Prefetcher::Cursor ahead = ahead_;
    with_rows<S>(block, [&](auto rows) {
      with_integers(call_.cache.values, [&](auto decode) {
        if constexpr (Target::kSignedByteDot) {
          sum_values_by_bytes<S, rows>(decode, work_.of_kernel, work_.of_kernel + count / 2, tile,
                                       dim, work_.staging, ahead);
        } else {
          sum_int16_values<S, rows>(decode, work_.of_kernel, tile, dim, work_.staging, ahead);
        }
      });
    });
    const Floats units = largest * (1 / kLargestWeight);
    if (!sums_are_close<S>(block, sum_across<S::kWidth>(rounder.error), units)) return false;

    for (int row = 0; row < block.num_rows; ++row) {
      const Floats decay = splat(block.decay[0][row]);
      const Floats unit = splat(units[row]);
      float* output = block.outputs + row * dim;
      for (int channel = 0; channel < dim; channel += kLanes) {
        const Floats sum = load(work_.staging + row * dim + channel) * unit;
        store(output + channel, fma(load(output + channel), decay, sum));
      }
    }
    ahead_ = ahead;
    return true;
  }

  /// For the sums in the staging area, whose weights moved by `steps` in all. Both vectors are by
  /// row.
  template <class S>
  SPLITFUSE_INLINE bool sums_are_close(const Block& block, Floats steps, Floats units) {
    const int dim = call_.value_dim;
    Floats energies[4] = {};
    Floats heaviest[4] = {};
    for (int channel = 0; channel < dim; channel += kLanes) {
      SPLITFUSE_UNROLL
      for (int row = 0; row < 4; ++row) {
        const int source = std::min(row % S::kWidth, block.num_rows - 1);
        const Floats sum = load(work_.staging + source * dim + channel);
        energies[row] += sum * sum;
        heaviest[row] = max(sum * sum, heaviest[row]);
      }
    }
    const Floats totals = sum_across<4>(sum_each(energies));
    Floats excess{};
    SPLITFUSE_UNROLL
    for (int row = 0; row < 4; ++row)
      excess = max(heaviest[row] - kLargestChannelShare * totals[row], excess);

    State& state = state_of(block);
    state.has_even_values = max_across(excess)[0] == 0;
    const Floats allowed =
        (kLargestError - state.tile_score_error) * sqrt(totals / static_cast<float>(dim));
    const Floats left = fma(allowed - steps * kLargestByte, units, state.slack);
    const Ints is_padding = (counting<1>(LaneIndices{}) & (S::kWidth - 1)) >= block.num_rows;
    const bool are_close =
        max_across((is_padding | (left >= 0.0F)) ? Floats{} : splat(1.0F))[0] == 0;
    state.slack = are_close ? left : fma(allowed, units, state.slack);
    return are_close;
  }

  State states_[2 * kMaxItemRows / kRowPadding];  ///< A head has up to two blocks.
};

SPLITFUSE_TARGET_END
