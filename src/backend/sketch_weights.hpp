#pragma once

#include "backend/work.hpp"
#include "core/arithmetic.hpp"

namespace splitfuse::detail {

/// The softmax weights that a sketch gives to one key split: a row for each query head.
struct SketchWeights {
  /// In floats: a cache line for the row's total, and then whole tiles.
  static constexpr int64_t kHeader = 16;
  static int64_t stride_for(int64_t num_keys) { return kHeader + round_up(num_keys, kMaxTileKeys); }

  float* data = nullptr;
  int64_t stride = 0;
  int32_t first_q_head = 0;

  /// The largest score, in base 2, and the sum of the weights, of which that one has 1.
  [[nodiscard]] float& largest(int64_t q_head) const { return row(q_head)[-2]; }
  [[nodiscard]] float& sum(int64_t q_head) const { return row(q_head)[-1]; }
  [[nodiscard]] float* row(int64_t q_head) const {
    return data + (q_head - first_q_head) * stride + kHeader;
  }
};

/// Which of some weights to keep, for the query heads of one KV head.
struct KeyChoice {
  SketchWeights weights;
  int32_t first_q_head = 0;
  int32_t num_rows = 0;
  KeyRange columns;  ///< They start at a multiple of 64, and end at one or with the row.
  /// The weight that each row may skip, and afterwards what it does.
  float skipped[kRowStep]{};
};

}  // namespace splitfuse::detail
