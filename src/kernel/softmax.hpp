#pragma once

#include "kernel/block.hpp"
#include "simd/math.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// Folds a tile's scores into the block's running softmax and writes their weights: floats in the
/// layout of the scores or, with `Pairs`, bfloat16 with two keys to a word. The sum is that of the
/// weights as written, so their rounding cancels where the values agree.
template <class S, bool Pairs>
void softmax(Block& block, const float* scores, KeyRange keys, float* weights) {
  constexpr int kVectors = S::kVectorsPerKey;
  constexpr int kStride = kVectors * kLanes;
  const float* const begin = scores + keys.lo * S::kWidth;
  const float* const end = scores + keys.hi * S::kWidth;

  Floats largest[kVectors];
  for (int vector = 0; vector < kVectors; ++vector) largest[vector] = block.max[vector];
  for (const float* at = begin; at < end; at += kStride) {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      largest[vector] = max(load(at + vector * kLanes), largest[vector]);
    }
  }

  Floats reference[kVectors];
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    const Floats now = max_across<S::kWidth>(largest[vector]);
    reference[vector] = now == -kInfinity ? Floats{} : now;  // -inf minus -inf would be NaN.
    block.decay[vector] = exp2(block.max[vector] - reference[vector]);
    block.max[vector] = now;
  }

  constexpr int kStep = Pairs ? 2 : 1;
  Floats sum[kVectors] = {};
  float* target = weights + keys.lo * S::kWidth / kStep;
  for (const float* at = begin; at < end; at += kStep * kStride, target += kStride) {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      Floats weight = exp2<Pairs>(load(at + vector * kLanes) - reference[vector]);
      if constexpr (Pairs) {
        const Floats second = exp2<true>(load(at + kStride + vector * kLanes) - reference[vector]);
        weight = round_to_pairs(weight, second);
        sum[vector] = dot_pairs(weight, as<Floats>(splat(0x3F803F80)), sum[vector]);  // (1, 1)
      } else {
        sum[vector] += weight;
      }
      store(target + vector * kLanes, weight);
    }
  }
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) {
    block.sum[vector] = fma(block.sum[vector], block.decay[vector], sum[vector]);
  }
}

SPLITFUSE_TARGET_END
