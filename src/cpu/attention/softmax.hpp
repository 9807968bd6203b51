#pragma once

#include <algorithm>
#include <utility>

#include "cpu/attention/workspace.hpp"
#include "cpu/simd/math.hpp"

SPLITFUSE_TARGET_BEGIN

/// Of one vector of the block's rows. Returns what to subtract from their scores.
SPLITFUSE_INLINE Floats set_maxima(Block& block, int vector, Floats now) {
  const Floats reference = now == -kInfinity ? Floats{} : now;  // -inf minus -inf would be NaN.
  block.decay[vector] = exp2(block.max[vector] - reference);
  block.max[vector] = now;
  return reference;
}

/// Raises the block's maxima to cover a tile's scores, and gives what to subtract from them.
template <class S, int Batch>
SPLITFUSE_INLINE void raise_maxima(Block& block, const float* begin, const float* end,
                                   Floats (&reference)[S::kVectorsPerKey]) {
  constexpr int kVectors = S::kVectorsPerKey;
  Floats largest[Batch];
  SPLITFUSE_UNROLL
  for (int index = 0; index < Batch; ++index) largest[index] = block.max[index % kVectors];
  if (block.knows_tile_max) {
    for (int vector = 0; vector < kVectors; ++vector)
      largest[vector] = max(block.tile_max[vector], largest[vector]);
    end = begin;
  }
  for (const float* at = begin; at < end; at += Batch * kLanes) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Batch; ++index) {
      largest[index] = max(load(at + index * kLanes), largest[index]);
    }
  }
  SPLITFUSE_UNROLL
  for (int index = Batch - 1; index >= kVectors; --index) {
    largest[index - kVectors] = max(largest[index], largest[index - kVectors]);
  }
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    reference[vector] = set_maxima(block, vector, max_across<S::kWidth>(largest[vector]));
  }
}

/// Folds a tile's scores into the block's running softmax, a batch of keys at a time, and writes
/// their weights: floats in the layout of the scores or, with `Pairs`, bfloat16 with two keys to a
/// word. The keys are multiples of `KeyStep`.
template <class S, bool Pairs, int KeyStep, bool Coarse = Pairs>
class Softmax {
  static constexpr int kVectors = S::kVectorsPerKey;
  static constexpr int kBatch = std::min(KeyStep * S::kWidth / kLanes, kAccumulators / 2);

 public:
  static constexpr int kBatchKeys = kBatch * kLanes / S::kWidth;

  SPLITFUSE_INLINE void start(Block& block, KeyRange keys, const float* scores, float* weights) {
    raise_maxima<S, kBatch>(block, scores + keys.lo * S::kWidth, scores + keys.hi * S::kWidth,
                            reference_);
    aim(keys, scores, weights);
  }

  /// For few keys, where finding the maxima would be half of the work. A row's stays as it is until
  /// a weight would reach 16.
  SPLITFUSE_INLINE void start_lazily(Block& block, KeyRange keys, const float* scores,
                                     float* weights) {
    static_assert(kVectors == 1);
    constexpr float kSlack = 4;
    Floats largest = block.max[0];
    for (int key = keys.lo; key < keys.hi; key += kBatchKeys) {
      SPLITFUSE_UNROLL
      for (int index = 0; index < kBatch; ++index)
        largest = max(load(scores + key * S::kWidth + index * kLanes), largest);
    }
    reference_[0] = block.max[0];
    block.decay[0] = splat(1.0F);
    if (!all_below(largest - block.max[0], kSlack)) {
      const Floats now = max_across<S::kWidth>(largest);
      reference_[0] = set_maxima(block, 0, now - block.max[0] < kSlack ? block.max[0] : now);
    }
    aim(keys, scores, weights);
  }

  [[nodiscard]] bool is_done() const { return left_.empty(); }

  /// With `IsScaled`, the values' scales go into the weights.
  template <bool IsScaled>
  SPLITFUSE_INLINE void weigh_batch(const float* value_scales) {
    const int key = std::exchange(left_.lo, left_.lo + kBatchKeys);
    Floats weight[kBatch];
    SPLITFUSE_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      weight[index] =
          load(scores_ + key * S::kWidth + index * kLanes) - reference_[index % kVectors];
    }
    exp2_each<Coarse>(weight);
    SPLITFUSE_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      if (!Pairs || IsScaled) sum_[index % kVectors] += weight[index];
      if (IsScaled) weight[index] *= S::by_key(value_scales + key + index * kLanes / S::kWidth);
    }
    SPLITFUSE_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      if constexpr (Pairs) {
        if (index / kVectors % 2 == 1) continue;
        weight[index] =
            round_to_pairs<std::min(S::kWidth, kLanes)>(weight[index], weight[index + kVectors]);
        // With the sum of the weights as rounded, their rounding cancels where the values agree.
        if (!IsScaled) sum_[index % kVectors] = add_pairs(weight[index], sum_[index % kVectors]);
      }
      store(target_, weight[index]);
      target_ += kLanes;
    }
  }

  /// Weighs all that is left.
  template <bool IsScaled>
  SPLITFUSE_INLINE void finish(Block& block, const float* value_scales) {
    while (!is_done()) weigh_batch<IsScaled>(value_scales);
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      block.sum[vector] = fma(block.sum[vector], block.decay[vector], sum_[vector]);
  }

 private:
  SPLITFUSE_INLINE void aim(KeyRange keys, const float* scores, float* weights) {
    left_ = keys;
    scores_ = scores;
    target_ = weights + keys.lo * S::kWidth / (Pairs ? 2 : 1);
  }

  Floats reference_[kVectors] = {};
  Floats sum_[kVectors] = {};
  KeyRange left_;
  const float* scores_ = nullptr;
  float* target_ = nullptr;
};

/// All at once. The values' scales may be null.
template <class S, bool Pairs, int KeyStep, bool Coarse = Pairs>
[[gnu::noinline, gnu::flatten]] void softmax(Block& block, const float* value_scales, KeyRange keys,
                                             const Workspace& work) {
  Softmax<S, Pairs, KeyStep, Coarse> all;
  all.start(block, keys, work.scores, work.weights);
  value_scales != nullptr ? all.template finish<true>(block, value_scales)
                          : all.template finish<false>(block, nullptr);
}

SPLITFUSE_TARGET_END
