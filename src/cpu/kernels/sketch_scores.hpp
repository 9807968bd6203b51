#pragma once

// For `skip_mass`: the scores of one token's query heads on a cache's sketch.

#include <algorithm>
#include <cmath>

#include "backend/call.hpp"
#include "backend/sketch_weights.hpp"
#include "core/buffer.hpp"
#include "cpu/attention/base2.hpp"
#include "cpu/codecs/rotation.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// Up to four query heads, rounded to bytes, whose errors vanish beside those of the sketch.
template <int Rows>
class SketchScores {
 public:
  SketchScores(const Call& call, const Span& span, int32_t first_q_head)
      : call_(call), request_(call.batch->requests[span.request]), first_q_head_(first_q_head) {
    for (int row = 0; row < Rows; ++row) load_query(call.tokens[span.first_token].place, row);
  }

  /// Those of the runs of keys, one after another. Returns the usual error of a score.
  float write(std::span<const KeyRange> runs, const SketchWeights& weights) const {
    float* target = weights.row(first_q_head_);
    float scale_sum = 0;
    for (const KeyRange keys : runs) prefetch(keys & KeyRange{keys.lo, keys.lo + kKeysAhead});
    for (const KeyRange keys : runs) {
      for (int32_t key = keys.lo, count = 0; key < keys.hi; key += count, target += count) {
        if (key + kKeysAhead < keys.hi) prefetch({key + kKeysAhead, key + kKeysAhead + 1});
        const Place place = place_of(key);
        count = std::min(place.count, keys.hi - key);
        if (count == Sketch::kBlockKeys) {
          score_block(place.block, target, weights.stride);
        } else {
          float whole[Rows][Sketch::kBlockKeys];
          score_block(place.block, whole[0], Sketch::kBlockKeys);
          for (int row = 0; row < Rows; ++row)
            std::copy_n(whole[row] + place.lane, count, target + row * weights.stride);
        }
        scale_sum +=
            static_cast<float>(count) * load<float>(scales_of(place.block) + 4 * place.lane);
      }
    }
    const auto num_keys = static_cast<float>(target - weights.row(first_q_head_));
    const float error = Sketch::kUsualError * scale_sum / num_keys * std::sqrt(query_squares_) *
                        std::abs(call_.scale);
    return std::isnan(error) ? kInfinity : error;
  }

 private:
  static constexpr int kKeysAhead = 12 * Sketch::kBlockKeys;

  struct Place {
    const std::byte* block;
    int32_t lane;
    int32_t count;  ///< Of keys in the block, from that one on.
  };

  void load_query(TokenPlace token, int row) {
    const int dim = call_.head_dim;
    float query[limits::kMaxHeadDim];
    widen_row(call_.q.at(token, first_q_head_ + row), call_.q.dtype, call_.q.dim, query);
    if (call_.q_rope)
      widen_row(call_.q_rope.at(token, first_q_head_ + row), call_.q.dtype, call_.q_rope.dim,
                query + call_.q.dim);
    enter_basis({.rotates = true, .split = call_.basis.shared_dim}, query, dim);
    Floats squares{};
    for (int at = 0; at < dim; at += kLanes)
      squares = fma(load(query + at), load(query + at), squares);
    const float total = sum_across(squares)[0];
    query_squares_ = std::isnan(total) ? kInfinity : std::max(query_squares_, total);
    factors_[row] = normalize_row(query, dim) * call_.scale * kLog2E;
    Ints sum{};
    for (int at = 0; at < dim; at += kLanes) {
      narrow(bytes_[row] + at, load(query + at));
      sum += extend(bytes_[row] + at);
    }
    offsets_[row] = -Sketch::kMiddle * static_cast<float>(sum_across(sum)[0]);
  }

  [[nodiscard]] SPLITFUSE_INLINE Place place_of(int32_t key) const {
    const int64_t slot = request_.offset + key;
    const int64_t row = slot % call_.page_size;
    const int32_t page = call_.batch->pages[request_.first_page + slot / call_.page_size];
    const auto lane = static_cast<int32_t>(row % Sketch::kBlockKeys);
    return {
        call_.sketch->at(page, first_q_head_ / call_.group, row - lane), lane,
        static_cast<int32_t>(std::min<int64_t>(Sketch::kBlockKeys - lane, call_.page_size - row))};
  }

  [[nodiscard]] const std::byte* scales_of(const std::byte* block) const {
    return block + call_.head_dim / Sketch::kWordChannels * Sketch::kLineBytes;
  }

  SPLITFUSE_INLINE void prefetch(KeyRange keys) const {
    for (int32_t key = keys.lo; key < keys.hi; key += Sketch::kBlockKeys) {
      const std::byte* block = place_of(key).block;
      for (const std::byte* line = block; line <= scales_of(block); line += kCacheLine)
        __builtin_prefetch(line);
      asm volatile("");  // GCC drops a loop that does nothing but prefetch.
    }
  }

  SPLITFUSE_INLINE void score_block(const std::byte* block, float* target, int64_t stride) const {
    for (int lane = 0; lane < Sketch::kBlockKeys; lane += kLanes) {
      Ints low[Rows] = {};
      Ints high[Rows] = {};
      const std::byte* line = block + 4 * lane;
      for (int at = 0; at < call_.head_dim;
           at += Sketch::kWordChannels, line += Sketch::kLineBytes) {
        const auto word = load<Bits>(line);
        SPLITFUSE_UNROLL
        for (int row = 0; row < Rows; ++row) {
          low[row] = dot_halves(word & 0x0F0F0F0F, load<int32_t>(bytes_[row] + at), low[row]);
          high[row] =
              dot_halves(word >> 4 & 0x0F0F0F0F, load<int32_t>(bytes_[row] + at + 4), high[row]);
        }
      }
      SPLITFUSE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats sum = __builtin_convertvector(low[row] + high[row], Floats) + offsets_[row];
        store(target + row * stride + lane, sum * factors_[row] * load(line));
      }
    }
  }

  const Call& call_;
  const Request& request_;
  int32_t first_q_head_;
  int8_t bytes_[Rows][limits::kMaxHeadDim];
  float factors_[Rows];
  float offsets_[Rows];
  float query_squares_ = 0;  ///< Of the longest query.
};

/// For the query heads from `first` to `end`: `Rows` at a time, and then the rest.
template <int Rows = 4>
float score_sketch(const Call& call, const Span& span, int32_t first, int32_t end,
                   std::span<const KeyRange> runs, const SketchWeights& weights) {
  float error = 0;
  for (; first + Rows <= end; first += Rows)
    error = std::max(error, SketchScores<Rows>(call, span, first).write(runs, weights));
  if constexpr (Rows > 1)
    error = std::max(error, score_sketch<Rows - 1>(call, span, first, end, runs, weights));
  return error;
}

SPLITFUSE_TARGET_END
