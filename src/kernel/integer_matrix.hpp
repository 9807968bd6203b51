#pragma once

// The matrix kernel with int16 products, for a CPU that has no bfloat16 ones. Each product of a
// block and a tile goes back to floats unless a bound shows that rounding keeps the accuracy
// promise.

#include <cmath>
#include <cstdint>
#include <optional>

#include "kernel/matrix.hpp"
#include "kernel/shorts.hpp"

#ifdef SPLITFUSE_HAS_SHORTS
SPLITFUSE_TARGET_BEGIN

/// As `multiply`, over kLanes steps. With an addition for each product, no slot is left for a loop.
template <int StepStride, int ColumnStride, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply_unrolled(Ints (&sums)[Columns][Vectors], const float* rows,
                                        const float* scalars) {
  SPLITFUSE_UNROLL
  for (int step = 0; step < kLanes; ++step) {
    Floats row[Vectors];
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      row[vector] = load_once(rows + (step * Vectors + vector) * kLanes);
    }
    SPLITFUSE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const Floats scalar = load_word(scalars + step * StepStride + column * ColumnStride);
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[column][vector] = dot_shorts(row[vector], scalar, sums[column][vector]);
      }
    }
  }
}

/// After a block's queries come the same as int16, and then each row's unit.
class IntegerMatrixKernel : public MatrixKernel {
 public:
  using MatrixKernel::MatrixKernel;

  /// Only the promise for bfloat16 and int8 has room for the rounding. Keys that a mask or a tree
  /// hides would reach a row through the bounds, and short rows cancel too often by chance.
  static bool serves(const Call& call, const Span& span) {
    const DType dtype = call.cache.values.dtype;
    return (dtype == DType::kBFloat16 || dtype == DType::kInt8) && !call.mask && !call.bias &&
           !call.batch->requests[span.request].branches() && call.value_dim >= 32 &&
           call.value_dim % kLanes == 0 && span.num_tokens * call.group >= kLeastRows;
  }

  [[nodiscard]] int64_t query_words() const {
    return ScratchLayout::words_with_shorts(depth_.stride);
  }

  void load_queries(const ItemRows& rows, const Block& block) const {
    MatrixKernel::load_queries(rows, block);
    with_shape(block, [&]<class S>(S /*shape*/) {
      Floats units[S::kVectorsPerKey];
      round_rows<S, kLanes>(block.queries, depth_.stride, short_queries(block), units);
      for (int vector = 0; vector < S::kVectorsPerKey; ++vector) {
        store(query_units(block) + vector * kLanes, units[vector]);
      }
    });
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    MatrixKernel::begin_tile(tile, num_rows, prefetcher, ahead);
    tile_fits_.reset();
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile) && scores_are_small(block)) return score_shorts<S>(block, keys);
    MatrixKernel::score<S>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (is_rounded(block, tile)) return accumulate_shorts<S>(block, keys);
    MatrixKernel::accumulate<S>(block, tile, keys);
  }

 private:
  /// Fewer do not repay the rounding of a tile.
  static constexpr int64_t kLeastRows = 48;
  /// A score errs by about 1.25e-5 |q| |k| scale. This keeps that to a tenth of the promise.
  static constexpr float kLargestNormProduct = 64;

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
    if (!tile_fits_) tile_fits_ = tile_.round(tile, depth_, work_);
    return *tile_fits_;
  }

  [[nodiscard]] bool scores_are_small(const Block& block) const {
    Floats largest{};
    for (int row = 0; row < block.width; row += kLanes) {
      largest = max(load(query_units(block) + row), largest);
    }
    return max_across(largest)[0] * tile_.largest_key_unit * std::abs(call_.scale) <=
           kLargestNormProduct / (kShortNorm * kShortNorm);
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
        multiply_unrolled<1, kLanes>(sums, rows, line);
        line += kPanel * kLanes;
      } while ((rows += kLanes * S::kWidth) != end);
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, score += kLanes) {
          store(score, __builtin_convertvector(sums[key][vector], Floats) *
                           (factors[vector] * tile_.key_units[first + key]));
        }
      }
    }
    block.knows_tile_max = false;
  }

  template <class S>
  [[gnu::noinline]] void accumulate_shorts(Block& block, KeyRange keys) {
    constexpr int kChannels = kKeyStep<S>;
    constexpr int kVectors = S::kVectorsPerKey;
    softmax<S, false, kKeyStep<S>, true>(block, tile_.value_units, keys, work_);
    Floats units[kVectors];
    round_rows<S, 1>(work_.weights, keys.hi, work_.weights, units);
    for (Floats& unit : units) {
      unit *= tile_.value_scale;
      unit = unit < 0x1p-120F ? Floats{} : unit;  // Subnormal numbers would be slow.
    }
    const int steps = keys.hi / 2;
    float* output = block.outputs;
    for (int channel = 0; channel < call_.value_dim; channel += kChannels) {
      Ints sums[kChannels][kVectors] = {};
      ahead_.leap(keys.hi);
      const float* values = work_.short_values + value_offset(steps, 0, channel);
      for (int step = 0; step < steps; step += kLanes) {
        multiply_unrolled<kPanel, 1>(sums, work_.weights + step * S::kWidth,
                                     values + step * kPanel);
      }
      SPLITFUSE_UNROLL
      for (int column = 0; column < kChannels; ++column) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector, output += kLanes) {
          const Floats sum = __builtin_convertvector(sums[column][vector], Floats) * units[vector];
          store(output, fma(load(output), block.decay[vector], sum));
        }
      }
    }
  }

  ShortTile tile_;
  std::optional<bool> tile_fits_;  ///< Unknown until a block wants the tile rounded.
};

SPLITFUSE_TARGET_END
#endif
