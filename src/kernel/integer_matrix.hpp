#pragma once

// The matrix kernel with int16 products, for a CPU that has no bfloat16 ones. Each product of a
// block and a tile goes back to floats unless a bound shows that rounding keeps the accuracy
// promise.

#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernel/matrix.hpp"
#include "kernel/shorts.hpp"

#ifdef SPLITFUSE_HAS_SHORTS
SPLITFUSE_TARGET_BEGIN

/// After a block's queries come the same as int16, each row's unit, and the block's `Norms`.
class IntegerMatrixKernel : public MatrixKernel {
 public:
  static constexpr const char* kName = "int16_matrix";

  IntegerMatrixKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : MatrixKernel(call, work, num_rows) {
    // Rounded tiles are half the size, and only the largest outgrow the L2 cache.
    tile_keys_ = num_rows > 128 || depth_.stride <= 256 ? kMaxTileKeys : kMaxTileKeys / 2;
  }

  [[nodiscard]] int64_t query_words() const {
    return ScratchLayout::words_with_shorts(depth_.stride);
  }

  void load_queries(const ItemRows& rows, const Block& block) const {
    MatrixKernel::load_queries(rows, block);
    with_shape(block, [&]<class S>(S /*shape*/) {
      store(query_units(block) + block.width,
            round_queries<S>(block.queries, depth_.stride, call_.q.dtype, short_queries(block),
                             query_units(block)));
    });
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    const int64_t rounding =
        packing_rounds(tile, depth_) + ShortValues::rounding_rounds(tile.size(), work_.value_words);
    ahead_ = prefetcher.start(ahead, product_rounds(tile, num_rows) + rounding);
    tile_fits_.reset();
    has_float_keys_ = has_float_values_ = false;
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile) && scores_are_close(block)) return score_shorts<S>(block, keys);
    if (!std::exchange(has_float_keys_, true)) {
      Prefetcher::Cursor again = ahead_;  // The rounds allow for one form of the keys.
      pack_keys(tile, depth_, work_.packed_keys, again);
    }
    MatrixKernel::score<S>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile)) return accumulate_shorts<S>(block, keys);
    if (!std::exchange(has_float_values_, true)) pack_tile_values(tile);
    MatrixKernel::accumulate<S>(block, tile, keys);
  }

 private:
  /// For the worst case. Rounding the output to bfloat16 may take half of the promise of 7.8e-3.
  static constexpr float kLargestScoreError = 3e-3F;

  [[nodiscard]] float* short_queries(const Block& block) const {
    return block.queries + block.width * depth_.stride;
  }
  [[nodiscard]] float* query_units(const Block& block) const {
    return short_queries(block) + block.width * depth_.stride / 2;
  }

  /// Every key of a tile has a say in its rounding, so the block must see them all. A short tile
  /// may end where the work item's rows do, which depends on the rest of the batch.
  bool is_rounded(const Block& block, const KeyTile& tile) {
    if (tile.size() != tile_keys_) return false;
    if (!tile.segment->is_sinks && !block.seen_by_all.contains(tile.keys)) return false;
    if (!tile_fits_) {
      // Values that would magnify the weights' rounding would magnify that of the scores too.
      tile_fits_ = values_.round(tile, work_.short_values, ahead_);
      if (*tile_fits_) keys_.round(tile, depth_, work_.short_keys, ahead_);
    }
    return *tile_fits_;
  }

  /// By Cauchy-Schwarz.
  [[nodiscard]] bool scores_are_close(const Block& block) const {
    const auto queries = load<Norms>(query_units(block) + block.width);
    const float error = queries.error * keys_.norms.whole + queries.whole * keys_.norms.error;
    return error * std::abs(call_.scale) <= kLargestScoreError;
  }

  template <class S>
  [[gnu::noinline]] void score_shorts(Block& block, KeyRange keys) {
    constexpr int kKeys = kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    const float* const queries = short_queries(block);
    const float* const end = query_units(block);
    Floats factors[kVectors];
    for (int vector = 0; vector < kVectors; ++vector) {
      factors[vector] = load(query_units(block) + vector * kLanes) * factor_;
    }
    float* score = work_.scores;
    for (int first = 0; first < keys.hi; first += kKeys) {
      ahead_.leap(depth_.stride);
      Ints sums[kKeys][kVectors] = {};
      const float* line = work_.short_keys + key_offset(depth_, first, 0) / 2;
      const float* rows = queries;
      do {
        multiply_unrolled<true, kLanes, 1, kLanes>(sums, rows, line);
        line += kPanel * kLanes;
      } while ((rows += kLanes * S::kWidth) != end);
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
  [[gnu::noinline]] void accumulate_shorts(Block& block, KeyRange keys) {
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
    for (int channel = 0; channel < work_.value_words; channel += kChannels) {
      Ints sums[kChannels][kVectors] = {};
      ahead_.leap(keys.hi);
      const float* values = work_.short_values + value_offset(steps, 0, channel);
      for (int step = 0; step < steps; step += kLanes) {
        multiply_unrolled<true, kLanes, kPanel, 1>(sums, work_.weights + step * S::kWidth,
                                                   values + step * kPanel);
      }
      const int zipped = ShortValues::channel_at(channel);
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

  // Each form of a tile is made when a block first wants it.
  std::optional<bool> tile_fits_;
  bool has_float_keys_ = false;
  bool has_float_values_ = false;
  ShortKeys keys_;
  ShortValues values_;
};

SPLITFUSE_TARGET_END
#endif
