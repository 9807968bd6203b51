#pragma once

// The streaming kernel with int16 products, for an int8 cache. Keys and values enter them as they
// are. Queries and weights are rounded, and a product goes back to floats unless the errors of that
// rounding are too small to matter even if they all add up.

#include <algorithm>
#include <cmath>

#include "cpu/kernels/int16_rounding.hpp"
#include "cpu/kernels/streaming.hpp"

SPLITFUSE_TARGET_BEGIN

/// Reads a row of int8 as pairs of neighbouring channels.
struct Int16Decoder {
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word) const {
    return as<Floats>(widen_to_int16(row + 2 * word));
  }
};

struct Int16ScoreWriter {
  using Sum = Ints;

  ScoreWriter floats;
  Floats query_units;

  template <class S>
  SPLITFUSE_INLINE void write(int64_t key, Ints products) const {
    floats.write<S>(key, __builtin_convertvector(products, Floats) * query_units);
  }
};

/// Rounds pairs of scaled vectors, and keeps count of how far each lane has moved.
struct Rounder {
  Floats factor;
  Floats error{};

  SPLITFUSE_INLINE Floats round(EvenOdd pairs, EvenOdd dither) {
    const Floats even = round_dithered(pairs.even, factor, dither.even);
    const Floats odd = round_dithered(pairs.odd, factor, dither.odd);
    error +=
        abs(fma(pairs.even, factor, kRounder - even)) + abs(fma(pairs.odd, factor, kRounder - odd));
    return pair_int16(even, odd);
  }
};

/// Writes weights times values to `sums`, as [row][dim]. The weights are [pair of keys][row].
template <class S, int Rows>
[[gnu::noinline]] void sum_int16_values(const float* weights, const KeyTile& tile, int64_t dim,
                                        float* sums, Prefetcher::Cursor& cursor) {
  constexpr int kPairs = 8;
  Prefetcher::Cursor ahead = cursor;
  for (int64_t channel = 0; channel < dim; channel += kLine) {
    Ints line[Rows][2] = {};
    const std::byte* const* values = tile.value_rows;
    const float* weight = weights;
    do {
      ahead.advance(2 * kPairs * 2 / value_vectors(Rows));
      SPLITFUSE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair, values += 2, weight += S::kWidth) {
        Floats halves[2];
        pair_rows(values[0] + channel, values[1] + channel, halves);
        SPLITFUSE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Floats both = load_word(weight + row);
          line[row][0] = dot_int16(both, halves[0], line[row][0]);
          line[row][1] = dot_int16(both, halves[1], line[row][1]);
        }
      }
    } while (values != tile.value_rows + tile.size());
    SPLITFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats first = __builtin_convertvector(line[row][0], Floats);
      Floats second = __builtin_convertvector(line[row][1], Floats);
      exchange<4>(first, second, LaneIndices{});
      store(sums + row * dim + channel, first);
      store(sums + row * dim + channel + kLanes, second);
    }
  }
  cursor = ahead;
}

/// After a block's queries come the same as int16.
class Int16StreamingKernel : public StreamingKernel {
 public:
  static constexpr const char* kName = "int16_streaming";
  static constexpr bool kIsAvailable = Target::kInt16Dot;

  using StreamingKernel::StreamingKernel;

  /// Up to 256 channels, no sum leaves int32.
  static bool serves(const Call& call, const Span& span) {
    return StreamingKernel::serves(call, span) && may_round(call) &&
           scores_by_channels(call, call.rows_of(span)) && is_plain_int8(call.cache.keys) &&
           is_plain_int8(call.cache.values) && call.head_dim <= 256;
  }

  [[nodiscard]] int query_words() const { return words_.stride + words_.stride / 2; }

  void load_queries(const ItemRows& rows, const Block& block) {
    StreamingKernel::load_queries(rows, block);
    State& state = state_of(block);
    state.has_even_values = false;
    float worst_error = 0;
    for (int row = 0; row < block.width; ++row) {
      const float* query = work_.staging + row * words_.stride;
      // A power of two leaves all but the smallest of bfloat16 numbers exact.
      const Floats bound = max_across(largest_of(query, words_.stride)) * (2 * 32768.0F / 32767);
      const Floats unit = as<Floats>(as<Bits>(bound) & 0x7F800000) * 0x1p-15F;
      Rounder rounder{1 / unit};
      for (int word = 0; word < words_.stride; word += kLine) {
        store(int16_queries(block) + word / 2 * block.width + row * kLanes,
              rounder.round(unzip(load(query + word), load(query + word + kLanes), LaneIndices{}),
                            {Floats{}, Floats{}}));
      }
      for (int lane = row; lane < kLanes; lane += block.width) state.query_units[lane] = unit[0];
      const float error = sum_across(rounder.error)[0] * unit[0];
      worst_error = std::isnan(error) ? kInfinity : std::max(worst_error, error);
    }
    state.score_error = worst_error * kLargestByte * std::abs(call_.scale);
  }

  template <class S>
  SPLITFUSE_INLINE void score(const Block& block, const KeyTile& tile, KeyRange keys) {
    if constexpr (S::kWidth <= 4) {
      if (is_whole(block, tile) && scores_are_close(state_of(block), tile)) {
        const Int16ScoreWriter writer{writer_for(tile), state_of(block).query_units};
        return with_rows<S>(block, [&](auto rows) {
          score_by_channels<S, rows, true>(Int16Decoder(), int16_queries(block), words_.stride / 2,
                                           tile, keys, writer, ahead_);
        });
      }
    }
    StreamingKernel::score<S>(block, tile, keys);
  }

  template <class S>
  SPLITFUSE_INLINE void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    weigh<S>(block, tile, keys);
    if constexpr (S::kWidth <= 4) {
      if (is_whole(block, tile) && try_int16_values<S>(block, tile)) return;
    }
    add_weighted<S>(block, tile, keys);
  }

 private:
  static constexpr float kLargestByte = 128;
  /// Both are for the worst case. On normal numbers the errors are twenty times smaller.
  static constexpr float kLargestScoreError = 2e-3F;
  static constexpr float kLargestSumError = 2.5e-3F;
  /// Of the energy of a row's sums, in one channel.
  static constexpr float kLargestChannelShare = 0.5F;

  struct State {
    Floats query_units;
    float score_error;  ///< At most, for a key scale of 1.
    /// A channel that dwarfs the others and cancels magnifies the errors of the scores. So they
    /// are rounded only after a tile whose sums had no such channel.
    bool has_even_values;
  };

  static bool is_plain_int8(const PagedRows& paged) {
    return Decoder<int8_t>::reads(paged) && paged.dim % kLine == 0;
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

  State& state_of(const Block& block) { return states_[&block - work_.blocks]; }

  [[nodiscard]] float* int16_queries(const Block& block) const {
    return block.queries + block.width * words_.stride;
  }

  /// Every key of a tile has a say in the choice, so the block must see them all.
  [[nodiscard]] bool is_whole(const Block& block, const KeyTile& tile) const {
    return &tile.source() == &call_.cache && tile.size() == tile_keys_ &&
           block.seen == Seen::kPlain;
  }

  static bool scores_are_close(const State& state, const KeyTile& tile) {
    const float* scales = tile.dynamic_key_scales();
    const float scale = scales == nullptr ? 1 : max_across(largest_of(scales, tile.size()))[0];
    return state.has_even_values && state.score_error * scale <= kLargestScoreError;
  }

  /// Changes no sum of the block if it returns false.
  /// The rounded weights take the room of packed keys, which scores by channels do without.
  template <class S>
  [[gnu::noinline]] bool try_int16_values(Block& block, const KeyTile& tile) {
    const int count = tile.size() * S::kWidth;
    const Floats largest = max_across<S::kWidth>(largest_of(work_.weights, count));
    Rounder rounder{32767 / largest};
    for (int index = 0; index < count; index += 2 * kLanes) {
      const float* weights = work_.weights + index;
      const float* dither = &kDither[index / S::kWidth];
      store(work_.of_kernel + index / 2,
            rounder.round(unzip<S::kWidth>(load(weights), load(weights + kLanes), LaneIndices{}),
                          {S::by_key(dither), S::by_key(dither + S::kKeysPerVector)}));
    }
    const int dim = call_.value_dim;
    Prefetcher::Cursor ahead = ahead_;
    with_rows<S>(block, [&](auto rows) {
      sum_int16_values<S, rows>(work_.of_kernel, tile, dim, work_.staging, ahead);
    });

    const Floats least = sum_across<S::kWidth>(rounder.error) * (kLargestByte / kLargestSumError);
    bool is_close = true;
    bool is_even = true;
    for (int row = 0; row < block.num_rows; ++row) {
      Floats energy{};
      Floats heaviest{};
      for (int channel = 0; channel < dim; channel += kLanes) {
        const Floats sum = load(work_.staging + row * dim + channel);
        energy += sum * sum;
        heaviest = max(sum * sum, heaviest);
      }
      const float total = sum_across(energy)[0];
      is_close &= total >= least[row] * least[row] * static_cast<float>(dim);
      is_even &= max_across(heaviest)[0] <= kLargestChannelShare * total;
    }
    state_of(block).has_even_values = is_even;
    if (!is_close) return false;

    for (int row = 0; row < block.num_rows; ++row) {
      const Floats decay = splat(block.decay[0][row]);
      const float unit = largest[row] / 32767;
      float* output = block.outputs + row * dim;
      for (int channel = 0; channel < dim; channel += kLanes) {
        const Floats sum = load(work_.staging + row * dim + channel) * unit;
        store(output + channel, fma(load(output + channel), decay, sum));
      }
    }
    ahead_ = ahead;
    return true;
  }

  State states_[2 * kMaxItemRows / kRowPadding];  ///< A head has up to two blocks.
};

SPLITFUSE_TARGET_END
