#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/workspace.hpp"

SPLITFUSE_TARGET_BEGIN

/// A float32 sum drops every term under 2^-24 of itself, and over a million keys such terms add up.
/// So a long work item moves its blocks' sums into float64 after each stretch of tiles. Stretches
/// follow from the request alone, and an empty one changes nothing, which keeps results invariant.
class LongSums {
 public:
  /// They lose at most 4e-6 of a sum, a fifth of the promise for float32.
  static constexpr int kTilesPerStretch = 64;

  LongSums(const Call& call, const WorkItem& item, const Workspace& work, int stretch_keys)
      : work_(work),
        dim_(call.value_dim),
        first_key_(item.keys.lo),
        stretch_keys_(stretch_keys),
        is_needed_(std::max(item.keys.size(), call.num_sinks) > stretch_keys_) {}

  [[nodiscard]] bool is_needed() const { return is_needed_; }

  [[nodiscard]] int32_t stretch_of(const Region& tile) const {
    return tile.segment->is_sinks ? -1 - tile.keys.lo / stretch_keys_
                                  : (tile.keys.lo - first_key_) / stretch_keys_;
  }

  /// Blocks start in order.
  void start(Block& block) {
    block.stretch = 0;
    block.totals = work_.totals + num_rows_ * row_size();
    num_rows_ += block.num_rows;
    std::fill_n(block.totals, block.num_rows * row_size(), 0.0);
    for (int row = 0; row < block.num_rows; ++row) total_of(block, row)[kMax] = -kInfinity;
  }

  /// Adds the block's sums, whose outputs are given row by row, to its totals and clears them.
  [[gnu::noinline]] void take_from(Block& block, const float* outputs) const {
    for (int row = 0; row < block.num_rows; ++row, outputs += work_.value_words) {
      double* total = total_of(block, row);
      const double largest = block.max_of(row);
      const double decay = total[kMax] == largest ? 1 : std::exp2(total[kMax] - largest);
      total[kMax] = largest;
      total[kSum] = total[kSum] * decay + block.sum_of(row);
      for (int channel = 0; channel < dim_; ++channel) {
        total[kOutputs + channel] = total[kOutputs + channel] * decay + outputs[channel];
      }
    }
    for (Floats& sum : block.sum) sum = Floats{};
    std::fill_n(block.outputs, block.width * work_.value_words, 0.0F);
  }

  /// Gives the block its whole sums at the end, and returns its outputs row by row.
  [[gnu::noinline]] const float* finish(Block& block, const float* outputs) const {
    take_from(block, outputs);
    for (int row = 0; row < block.num_rows; ++row) {
      const double* total = total_of(block, row);
      block.sum[row / kLanes][row % kLanes] = static_cast<float>(total[kSum]);
      std::copy_n(total + kOutputs, dim_, work_.staging + row * work_.value_words);
    }
    return work_.staging;
  }

 private:
  /// The places in a row's totals.
  enum : uint8_t { kMax, kSum, kOutputs };

  [[nodiscard]] int64_t row_size() const { return kOutputs + dim_; }
  [[nodiscard]] double* total_of(const Block& block, int row) const {
    return block.totals + row * row_size();
  }

  const Workspace& work_;
  int dim_;
  int32_t first_key_;
  int32_t stretch_keys_;
  bool is_needed_;
  int64_t num_rows_ = 0;
};

SPLITFUSE_TARGET_END
