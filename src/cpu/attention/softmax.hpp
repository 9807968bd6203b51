#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/attention/workspace.hpp"
#include "cpu/simd/math.hpp"

SPLITFUSE_TARGET_BEGIN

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
    const Floats now = max_across<S::kWidth>(largest[vector]);
    reference[vector] = now == -kInfinity ? Floats{} : now;  // -inf minus -inf would be NaN.
    block.decay[vector] = exp2(block.max[vector] - reference[vector]);
    block.max[vector] = now;
  }
}

/// Folds a tile's scores into the block's running softmax and writes their weights: floats in the
/// layout of the scores or, with `Pairs`, bfloat16 with two keys to a word.
/// `keys` are multiples of `KeyStep`. The values' scales, unless null, go into the weights.
template <class S, bool Pairs, int KeyStep, bool Coarse = Pairs>
[[gnu::noinline, gnu::flatten]] void softmax(Block& block, const float* value_scales, KeyRange keys,
                                             const Workspace& work) {
  const float* scores = work.scores;
  constexpr int kVectors = S::kVectorsPerKey;
  constexpr int kBatch = std::min(KeyStep * S::kWidth / kLanes, kAccumulators / 2);
  Floats reference[kVectors];
  raise_maxima<S, kBatch>(block, scores + keys.lo * S::kWidth, scores + keys.hi * S::kWidth,
                          reference);

  Floats sum[kVectors] = {};
  float* target = work.weights + keys.lo * S::kWidth / (Pairs ? 2 : 1);
  const auto weigh = [&](auto is_scaled) {
    for (int key = keys.lo; key < keys.hi; key += kBatch * kLanes / S::kWidth) {
      Floats weight[kBatch];
      SPLITFUSE_UNROLL
      for (int index = 0; index < kBatch; ++index) {
        weight[index] =
            load(scores + key * S::kWidth + index * kLanes) - reference[index % kVectors];
      }
      exp2_each<Coarse>(weight);
      SPLITFUSE_UNROLL
      for (int index = 0; index < kBatch; ++index) {
        if (!Pairs || is_scaled) sum[index % kVectors] += weight[index];
        if (is_scaled) weight[index] *= S::by_key(value_scales + key + index * kLanes / S::kWidth);
      }
      SPLITFUSE_UNROLL
      for (int index = 0; index < kBatch; ++index) {
        if constexpr (Pairs) {
          if (index / kVectors % 2 == 1) continue;
          weight[index] =
              round_to_pairs<std::min(S::kWidth, kLanes)>(weight[index], weight[index + kVectors]);
          // With the sum of the weights as rounded, their rounding cancels where the values agree.
          const auto ones = as<Floats>(splat(0x3F803F80));
          if (!is_scaled)
            sum[index % kVectors] = dot_pairs(weight[index], ones, sum[index % kVectors]);
        }
        store(target, weight[index]);
        target += kLanes;
      }
    }
  };
  value_scales != nullptr ? weigh(std::true_type()) : weigh(std::false_type());
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    block.sum[vector] = fma(block.sum[vector], block.decay[vector], sum[vector]);
  }
}

SPLITFUSE_TARGET_END
