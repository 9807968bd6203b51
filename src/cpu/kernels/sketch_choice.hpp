#pragma once

// For `skip_mass`: weighs every key on the cache's sketch, and keeps those that matter.

#include <algorithm>
#include <cmath>

#include "cpu/kernels/sketch_scores.hpp"
#include "cpu/simd/math.hpp"

SPLITFUSE_TARGET_BEGIN

/// Weights are taken this many at a time.
inline constexpr int kWeightVectors = 4;
inline constexpr int kWeightStep = kWeightVectors * kLanes;

/// From scores to weights. Those past `size`, up to a whole step, become 0.
inline void exponentiate_row(const SketchWeights& weights, int64_t q_head, int size) {
  float* const row = weights.row(q_head);
  float* const end = row + round_up(size, kWeightStep);
  std::fill(row + size, end, -kInfinity);
  Floats largest = splat(-kInfinity);
  for (const float* at = row; at < end; at += kWeightStep)
    largest = max(
        max(max(load(at), load(at + kLanes)), max(load(at + 2 * kLanes), load(at + 3 * kLanes))),
        largest);
  largest = max_across(largest);
  Floats sum{};
  for (float* at = row; at < end; at += kWeightStep) {
    Floats four[4];
    SPLITFUSE_UNROLL
    for (int index = 0; index < 4; ++index) four[index] = load(at + index * kLanes) - largest;
    exp2_each<true>(four);
    SPLITFUSE_UNROLL
    for (int index = 0; index < 4; ++index) store(at + index * kLanes, four[index]);
    sum += (four[0] + four[1]) + (four[2] + four[3]);
  }
  weights.largest(q_head) = largest[0];
  weights.sum(q_head) = sum_across(sum)[0];
}

inline float weigh_sketch(const Call& call, const Span& span, int32_t kv_head,
                          std::span<const KeyRange> runs, const SketchWeights& weights) {
  const int32_t first = kv_head * call.group;
  const float error = score_sketch(call, span, first, first + call.group, runs, weights);
  int size = 0;
  for (const KeyRange keys : runs) size += keys.size();
  for (int32_t head = first; head < first + call.group; ++head)
    exponentiate_row(weights, head, size);
  return error;
}

/// A weight below which the row's add up to at most `budget`, within a quarter of the largest such.
inline float threshold_for(const float* row, int size, float budget) {
  constexpr int kSteps = 6;
  constexpr float kAlwaysKept = 0.25F;  // The skipped weight needs some keys to go to.
  const auto sum_below = [&](float threshold) {
    Floats sums[4] = {};
    for (int at = 0; at < size; at += kWeightStep) {
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4; ++index) {
        const Floats weight = load(row + at + index * kLanes);
        sums[index] = weight < threshold ? sums[index] + weight : sums[index];
      }
    }
    return sum_across((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
  };
  float low = budget / static_cast<float>(size);
  if (!(low > 0)) return 0;
  if (low >= kAlwaysKept) return kAlwaysKept;
  float high = std::min(budget, kAlwaysKept);
  for (int step = 0; step < kSteps && high > 1.25F * low; ++step) {
    const float middle = low * std::sqrt(high / low);
    (sum_below(middle) <= budget ? low : high) = middle;
  }
  return low;
}

/// Lists the columns that any row needs, as `first_key` + column. Returns their number.
inline int32_t choose_keys(KeyChoice& choice, int32_t first_key, int32_t* keys) {
  const auto [begin, end] = choice.columns;
  const float* const first = choice.weights.row(choice.first_q_head);
  const int64_t stride = choice.weights.stride;
  float thresholds[kRowStep];
  for (int row = 0; row < choice.num_rows; ++row)
    thresholds[row] = threshold_for(first + row * stride + begin, end - begin, choice.skipped[row]);
  Floats skipped[kRowStep];
  std::fill_n(skipped, choice.num_rows, Floats{});
  const Ints lanes = counting<1>(LaneIndices{});
  int32_t count = 0;
  for (int32_t column = begin; column < end; column += kWeightStep) {
    Floats is_needed[kWeightVectors] = {};  // A weight of NaN is, so that it shows.
    for (int row = 0; row < choice.num_rows; ++row) {
      const float* weights = first + row * stride + column;
      SPLITFUSE_UNROLL
      for (int at = 0; at < kWeightVectors; ++at)
        is_needed[at] = load(weights + at * kLanes) < thresholds[row] ? is_needed[at] : splat(1.0F);
    }
    SPLITFUSE_UNROLL
    for (int at = 0; at < kWeightVectors; ++at) {
      const int32_t from = column + at * kLanes;
      is_needed[at] = lanes < end - from ? is_needed[at] : Floats{};
      count += store_chosen(keys + count, lanes + (first_key + from), is_needed[at]);
    }
    for (int row = 0; row < choice.num_rows; ++row) {
      const float* weights = first + row * stride + column;
      Floats sum{};
      SPLITFUSE_UNROLL
      for (int at = 0; at < kWeightVectors; ++at)
        sum = is_needed[at] == 0.0F ? sum + load(weights + at * kLanes) : sum;
      skipped[row] += sum;
    }
  }
  for (int row = 0; row < choice.num_rows; ++row) choice.skipped[row] = sum_across(skipped[row])[0];
  return count;
}

SPLITFUSE_TARGET_END
