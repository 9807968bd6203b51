#pragma once

// The kernel for many rows, which arithmetic bounds. Rows lie along the lanes, so nothing is summed
// across them, and both products are one micro-kernel on a tile that is packed once for all blocks.

#include <algorithm>
#include <cstdint>

#include "kernel/block.hpp"
#include "kernel/call.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/packing.hpp"
#include "kernel/prefetcher.hpp"
#include "kernel/softmax.hpp"
#include "kernel/workspace.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// sums[column] += rows[step] * scalars[step * StepStride + column * ColumnStride], over `steps`
/// steps, at least one. `rows` has `Vectors` vectors to a step.
template <bool Pairs, int StepStride, int ColumnStride, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply(Floats (&sums)[Columns][Vectors], const float* rows,
                               const float* scalars, int steps) {
  const float* const end = rows + steps * Vectors * kLanes;
  do {
    SPLITFUSE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const Floats scalar = as<Floats>(splat(load<int32_t>(scalars + column * ColumnStride)));
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        Floats& sum = sums[column][vector];
        sum = multiply_add<Pairs>(load(rows + vector * kLanes), scalar, sum);
      }
    }
    scalars += StepStride;
  } while ((rows += Vectors * kLanes) != end);
}

/// A block's queries are [depth][row] and its sums [channel][row].
class MatrixKernel {
 public:
  static constexpr int kMaxWidth = 2 * kLanes;

  /// `num_rows` are those of the whole span, so that the tiles follow from the request alone.
  MatrixKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : work_(work),
        depth_(call, keys_in_pairs(call)),
        value_pairs_(values_in_pairs(call)),
        value_dim_(call.value_dim),
        tile_keys_(num_rows <= kRowStep ? 32 : kMaxTileKeys),
        factor_(call.scale * kLog2E) {}

  [[nodiscard]] int tile_keys() const { return tile_keys_; }
  [[nodiscard]] const Depth& depth() const { return depth_; }
  [[nodiscard]] static int64_t row_stride() { return 1; }
  [[nodiscard]] static int64_t channel_stride(const Block& block) { return block.width; }

  static int width_for(int num_rows) { return num_rows <= kLanes ? kLanes : kMaxWidth; }

  template <class Use>
  SPLITFUSE_INLINE static void with_shape(const Block& block, const Use& use) {
    if (block.width == kLanes) return use(Shape<kLanes>());
    use(Shape<kMaxWidth>());
  }

  /// Keys, or channels, to a call of the micro-kernel.
  template <class S>
  static constexpr int kKeyStep = kAccumulators / S::kVectorsPerKey;

  void load_queries(const ItemRows& rows, const Block& block) const {
    rows.load_queries(block, depth_, work_.staging);
    transpose(work_.staging, block.width, depth_.stride, block.queries);
  }

  [[nodiscard]] const float* outputs_by_row(const Block& block) const {
    transpose(block.outputs, work_.value_words, block.width, work_.staging);
    return work_.staging;
  }

  void begin_tile(const KeyTile& tile, const KeyTile& next, int num_vectors) {
    pack_keys(tile, depth_, work_.packed_keys);
    if (value_pairs_) {
      pack_values<kHasPairs>(tile, work_.packed_values);
    } else {
      pack_values<false>(tile, work_.packed_values);
    }
    const int calls = tile.padded_size() * depth_.stride / kLine + work_.value_words;
    prefetcher_.start(next, calls * num_vectors / kAccumulators);
  }

  template <class S>
  void score(const Block& block, const KeyTile& tile, KeyRange keys) {
    if (depth_.pairs) return score_with<S, kHasPairs>(block, tile, keys);
    score_with<S, false>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (value_pairs_) return accumulate_with<S, kHasPairs>(block, tile, keys);
    accumulate_with<S, false>(block, tile, keys);
  }

 private:
  /// Only where nothing is rounded: an outlier channel would magnify the error.
  static bool keys_in_pairs(const Call& call) {
    const auto is_exact = [](const Plane& keys) {
      return !keys || keys.dtype == DType::kBFloat16 ||
             (keys.dtype == DType::kInt8 && keys.channel_scale == nullptr);
    };
    return kHasPairs && call.q.dtype == DType::kBFloat16 && is_exact(call.cache.keys) &&
           is_exact(call.sinks.keys) && is_exact(call.fresh.keys);
  }

  /// Rounding the weights costs a row about 2e-3. Short rows cancel too often by chance for that.
  static bool values_in_pairs(const Call& call) {
    const DType dtype = call.cache.values.dtype;
    return kHasPairs && call.value_dim >= 32 &&
           (dtype == DType::kBFloat16 || dtype == DType::kInt8);
  }

  template <class S, bool Pairs>
  [[gnu::noinline]] void score_with(const Block& block, const KeyTile& tile, KeyRange keys) {
    constexpr int kKeys = kKeyStep<S>;
    const bool is_scaled = static_cast<bool>(tile.source().key_scale);
    for (int first = keys.lo; first < keys.hi; first += kKeys) {
      Floats sums[kKeys][S::kVectorsPerKey] = {};
      const float* line = work_.packed_keys + key_offset(depth_, first, 0);
      int word = 0;
      do {
        prefetcher_.step();
        multiply<Pairs, 1, kLine>(sums, block.queries + word * S::kWidth, line,
                                  std::min(kLine, depth_.num_words - word));
        line += kPanel * kLine;
      } while ((word += kLine) < depth_.num_words);
      float* score = work_.scores + first * S::kWidth;
      const Floats factor = splat(factor_);
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < S::kVectorsPerKey; ++vector, score += kLanes) {
          store(score, sums[key][vector] * factor);
        }
      }
    }
    if (is_scaled) {
      S::transform(work_.scores, keys, [&](Floats score, int key, int /*vector*/) {
        return score * tile.key_scales[key];
      });
    }
  }

  template <class S, bool Pairs>
  [[gnu::noinline]] void accumulate_with(Block& block, const KeyTile& tile, KeyRange keys) {
    constexpr int kChannels = kKeyStep<S>;
    constexpr int kKeysPerStep = Pairs ? 2 : 1;
    softmax<S, Pairs>(block, work_.scores, keys, work_.weights);
    const int first = keys.lo / kKeysPerStep;
    const int steps = (keys.hi - keys.lo) / kKeysPerStep;
    const int tile_steps = tile.padded_size() / kKeysPerStep;
    float* output = block.outputs;
    for (int channel = 0; channel < value_dim_; channel += kChannels) {
      prefetcher_.step();
      // A tile is summed from zero, which keeps rounding from piling up over a long request.
      Floats sums[kChannels][S::kVectorsPerKey] = {};
      multiply<Pairs, kPanel, 1>(sums, work_.weights + first * S::kWidth,
                                 work_.packed_values + value_offset(tile_steps, first, channel),
                                 steps);
      SPLITFUSE_UNROLL
      for (int column = 0; column < kChannels; ++column) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < S::kVectorsPerKey; ++vector, output += kLanes) {
          store(output, fma(load(output), block.decay[vector], sums[column][vector]));
        }
      }
    }
  }

  Workspace work_;
  Depth depth_;
  bool value_pairs_;
  int value_dim_;
  int tile_keys_;
  float factor_;
  Prefetcher prefetcher_;
};

SPLITFUSE_TARGET_END
