#pragma once

// The matrix kernel with int16 products, for a CPU with no fast bfloat16 ones. Each product of a
// block and a tile goes back to floats unless a bound shows that rounding keeps the accuracy
// promise.

#include <cmath>
#include <utility>

#include "cpu/kernels/int16_rounding.hpp"
#include "cpu/kernels/rounding_matrix.hpp"
#include "cpu/kernels/streaming.hpp"

SPLITFUSE_TARGET_BEGIN

/// After a block's queries come the same as int16, each row's unit, and the block's `Norms`.
class Int16MatrixKernel : public RoundingMatrixKernel<MatrixKernel> {
 public:
  static constexpr const char* kName = "int16_matrix";
  static constexpr bool kIsAvailable = Target::kInt16Matrix;

  /// Each part of a row must be padded to whole vectors of int16. It repays its packing with fewer
  /// rows than floats do, but needs more with wide heads, whose scores often stay in floats.
  static bool serves(const Call& call, const Span& span) {
    const KeyWords words(call, false);
    const int64_t rows = call.rows_of(span);
    const int64_t least = words.stride <= 128 ? kMaxWidth : 4 * kMaxWidth;
    const bool has_rows = !StreamingKernel::serves(call, span) ||
                          (rows >= least && round_up(rows, kLanes) - rows <= rows / 7);
    return has_rows && may_round(call) && words.stride % kInt16Lanes == 0 &&
           words.rope_word % kInt16Lanes == 0 && round_up(call.value_dim, kLine) % kInt16Lanes == 0;
  }
  static int64_t scratch_words(const Workspace& work) {
    return MatrixKernel::scratch_words(work) * 3 / 2;
  }

  Int16MatrixKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : RoundingMatrixKernel(call, work, num_rows),
        int16_keys_(work.of_kernel + MatrixKernel::scratch_words(work)),
        int16_values_(int16_keys_ + kMaxTileKeys * work.key_words / 2) {
    // Rounded tiles are half the size, and only the largest outgrow the L2 cache.
    tile_keys_ = num_rows > 128 || words_.stride <= 256 ? kMaxTileKeys : kMaxTileKeys / 2;
  }

  [[nodiscard]] int64_t query_words() const { return words_.stride * 3 / 2 + 2; }

  void load_queries(const ItemRows& rows, const Block& block) const {
    load_columns(rows, block);
    with_shape(block, [&]<class S>(S /*shape*/) {
      store(query_units(block) + block.width,
            round_queries<S>(block.queries, words_.stride, call_.q.dtype, int16_queries(block),
                             query_units(block)));
    });
    double_queries(block, block.queries, words_.stride * 3 / 2);
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    const int64_t rounding =
        packing_rounds(tile, words_) + Int16Values::rounding_rounds(tile.size(), work_.value_words);
    begin_unpacked(prefetcher.start(ahead, product_rounds(tile, num_rows) + rounding));
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile) && takes_rounded_keys(block, tile))
      return score_int16<S>(block, keys);
    score_exactly<S>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile)) return accumulate_int16<S>(block, keys);
    accumulate_exactly<S>(block, tile, keys);
  }

 private:
  /// For the worst case. Rounding the output to bfloat16 may take half of the promise of 7.8e-3.
  static constexpr float kLargestScoreError = 3e-3F;

  [[nodiscard]] float* int16_queries(const Block& block) const {
    return block.queries + block.width * words_.stride;
  }
  [[nodiscard]] float* query_units(const Block& block) const {
    return int16_queries(block) + block.width * words_.stride / 2;
  }

  bool is_rounded(const Block& block, const KeyTile& tile) {
    return rounds_once(block, tile, [&] {
      // Values that would magnify the weights' rounding would magnify that of the scores too.
      if (!values_.round(tile, int16_values_, ahead_)) return false;
      if constexpr (Target::kDoublesSteps)
        double_steps<kPanel>(int16_values_, tile.size() / 2 * work_.value_words / kPanel);
      keys_.round(tile, {0, kPanel}, words_, int16_keys_, ahead_);
      has_all_keys_ = false;
      return true;
    });
  }

  /// More keys only raise the bound. So where the first panel fails, the rest need no rounding.
  bool takes_rounded_keys(const Block& block, const KeyTile& tile) {
    if (!scores_are_close(block)) return false;
    if (std::exchange(has_all_keys_, true)) return true;
    keys_.round(tile, {kPanel, tile.size()}, words_, int16_keys_, ahead_);
    return scores_are_close(block);
  }

  /// By Cauchy-Schwarz.
  [[nodiscard]] bool scores_are_close(const Block& block) const {
    const auto queries = load<Norms>(query_units(block) + block.width);
    const float error = queries.error * keys_.norms.whole + queries.whole * keys_.norms.error;
    return error * std::abs(call_.scale) <= kLargestScoreError;
  }

  template <class S>
  [[gnu::noinline]] void score_int16(Block& block, KeyRange keys) {
    constexpr int kKeys = kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    const float* const queries = int16_queries(block);
    Floats factors[kVectors];
    for (int vector = 0; vector < kVectors; ++vector) {
      factors[vector] = load(query_units(block) + vector * kLanes) * factor_;
    }
    float* score = work_.scores;
    for (int first = 0; first < keys.hi; first += kKeys) {
      ahead_.advance(words_.stride);
      Ints sums[kKeys][kVectors] = {};
      const float* line = int16_keys_ + Int16Keys::offset_of(words_, first, 0);
      if constexpr (Target::kDoublesSteps) {
        multiply_doubled<true, true>(sums, queries, line, words_.stride / 2);
      } else {
        const float* rows = queries;
        do {
          multiply_unrolled<true, kLanes, 1, kLanes>(sums, rows, line);
          line += kPanel * kLanes;
        } while ((rows += kLanes * S::kWidth) != query_units(block));
      }
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, score += kLanes) {
          store(score, __builtin_convertvector(sums[key][vector], Floats) *
                           (factors[vector] * keys_.units[first + key]));
        }
      }
    }
    block.knows_tile_max = false;
  }

  template <class S>
  [[gnu::noinline]] void accumulate_int16(Block& block, KeyRange keys) {
    constexpr int kChannels = kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    softmax<S, false, kKeyStep<S>, true>(block, values_.units, keys, work_);
    Floats units[kVectors];
    round_weights<S>(work_.weights, keys.hi, units);
    for (Floats& unit : units) {
      unit *= values_.scale;
      unit = unit < 0x1p-120F ? Floats{} : unit;  // Subnormal numbers would be slow.
    }
    const int steps = keys.hi / 2;
    if constexpr (Target::kDoublesSteps) double_steps<S::kWidth>(work_.weights, steps);
    for (int channel = 0; channel < work_.value_words; channel += kChannels) {
      Ints sums[kChannels][kVectors] = {};
      ahead_.advance(keys.hi);
      const float* values = int16_values_ + value_offset(steps, 0, channel);
      if constexpr (Target::kDoublesSteps) {
        multiply_doubled<true, false>(sums, work_.weights, values, steps);
      } else {
        for (int step = 0; step < steps; step += kLanes) {
          multiply_unrolled<true, kLanes, kPanel, 1>(sums, work_.weights + step * S::kWidth,
                                                     values + step * kPanel);
        }
      }
      const int zipped = Int16Values::channel_at(channel);
      SPLITFUSE_UNROLL
      for (int column = 0; column < kChannels; ++column) {
        float* output = block.outputs + (zipped + 2 * column) * S::kWidth;
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, output += kLanes) {
          const Floats sum = __builtin_convertvector(sums[column][vector], Floats) * units[vector];
          store(output, fma(load(output), block.decay[vector], sum));
        }
      }
    }
  }

  float* int16_keys_;
  float* int16_values_;
  Int16Keys keys_;
  Int16Values values_;
  bool has_all_keys_ = false;
};

SPLITFUSE_TARGET_END
