#pragma once

// The indexer's scores. Heads lie along the lanes, as the rows of the matrix kernel do, so the
// product is that kernel's first. A key then costs one fold across the lanes, whatever its heads.

#include <algorithm>
#include <numbers>

#include "backend/indexer_call.hpp"
#include "cpu/indexer/best_keys.hpp"
#include "cpu/kernels/matrix.hpp"

SPLITFUSE_TARGET_BEGIN

class KeyScores {
 public:
  /// With the queries of 64 heads, a packed tile stays in the L1 cache. Doubled steps read
  /// the queries twice as often, and leave more room to them.
  static constexpr int kTileKeys = Target::kDoublesSteps ? 32 : 64;

  /// Of `memory`, in whole lines.
  static int64_t words_for(const IndexerCall& call) {
    const KeyWords words(call, keys_in_pairs(call));
    return round_up(kTileKeys * words.stride + call.span_tokens * token_words(call, words), kLine);
  }

  KeyScores(const IndexerCall& call, const WorkItem& item, float* memory)
      : call_(call), words_(call, keys_in_pairs(call)), packed_(memory) {
    const KeyList all_keys;
    const ItemRows rows(call, item, all_keys);
    const int64_t num_tokens = call.spans[item.span].num_tokens;
    for (int64_t token = 0; token < num_tokens; ++token) {
      for (int head = 0; head < call.group; head += kMaxWidth) load_heads(rows, token, head);
    }
    rounds_per_key_ = num_tokens * ceil_div(call.group, kLanes) * words_.stride;
  }

  void begin_tile(const KeyTile& tile, Prefetcher& prefetcher, const Region& next) {
    const int64_t products = tile.padded_size() * rounds_per_key_ / kAccumulators;
    ahead_ = prefetcher.start({.keys = next}, products + packing_rounds(tile, words_));
    pack_keys(tile, words_, packed_, ahead_);
  }

  /// Writes the ranks of the tile's keys, padding included, for one of the span's tokens.
  void rank(const KeyTile& tile, int64_t token, int32_t* ranks) {
    std::fill_n(sums_, tile.padded_size(), Floats{});
    if (words_.pairs) {
      add_token<Target::kBf16Dot>(tile, token);
    } else {
      add_token<false>(tile, token);
    }
    for (int first = 0; first < tile.padded_size(); first += kLanes) {
      Floats keys[kLanes];
      SPLITFUSE_UNROLL
      for (int key = 0; key < kLanes; ++key) keys[key] = sums_[first + key];
      store(ranks + first, to_ranks(sum_each(keys)));
    }
  }

 private:
  static constexpr int kMaxWidth = MatrixKernel::kMaxWidth;

  /// Up to two vectors of one token's heads. Those that pad them are 0 throughout.
  struct Heads {
    int width;
    float* queries;  ///< [depth][head]
    float* weights;
    float* center_scores;
  };

  static int64_t token_words(const IndexerCall& call, const KeyWords& words) {
    return round_up(call.group, kLanes) * (words.stride + 2);
  }

  [[nodiscard]] Heads heads_of(int64_t token, int first_head) const {
    const int width = MatrixKernel::width_for(call_.group - first_head);
    float* queries = packed_ + kTileKeys * words_.stride + token * token_words(call_, words_) +
                     first_head * (words_.stride + 2);
    float* weights = queries + width * words_.stride;
    return {width, queries, weights, weights + width};
  }

  void load_heads(const ItemRows& rows, int64_t token, int first_head) const {
    const Heads heads = heads_of(token, first_head);
    Block block;
    block.head = 0;
    block.first_row = token * call_.group + first_head;
    block.num_rows = std::min(call_.group - first_head, kMaxWidth);
    block.width = heads.width;
    rows.start(block);
    rows.load_queries(block, words_, packed_);
    transpose(packed_, block.width, words_.stride, heads.queries);
    if (!words_.pairs) MatrixKernel::double_queries(block, heads.queries, words_.stride);
    std::fill_n(heads.weights, 2 * heads.width, 0.0F);
    rows.for_each(block, [&](int row, const Token& owner, int head) {
      heads.weights[row] = load_float(call_.weights.at(owner.place, head), call_.weights.dtype);
      heads.center_scores[row] =
          block.center_score[row / kLanes][row % kLanes] * std::numbers::ln2_v<float>;
    });
  }

  template <bool Pairs>
  void add_token(const KeyTile& tile, int64_t token) {
    for (int head = 0; head < call_.group; head += kMaxWidth) {
      const Heads heads = heads_of(token, head);
      heads.width == kLanes ? add_heads<1, Pairs>(tile, heads) : add_heads<2, Pairs>(tile, heads);
    }
  }

  template <int Vectors, bool Pairs>
  [[gnu::noinline]] void add_heads(const KeyTile& tile, const Heads& heads) {
    constexpr int kKeys = kAccumulators / Vectors;
    const float* key_scales = tile.dynamic_key_scales();
    const bool is_plain = key_scales == nullptr && call_.basis.center == nullptr;
    const auto num_words = static_cast<int>(round_up(words_.num_words, kUnrolledSteps));
    for (int first = 0; first < tile.padded_size(); first += kKeys) {
      ahead_.advance(words_.stride);
      Floats products[kKeys][Vectors] = {};
      const float* line = packed_ + key_offset(words_, first, 0);
      if constexpr (Target::kDoublesSteps) {
        multiply_doubled<Pairs, true>(products, heads.queries, line, num_words);
      } else {
        for (int word = 0; word < num_words; word += kLine, line += kPanel * kLine) {
          multiply<Pairs, 1, kLine>(products, heads.queries + word * Vectors * kLanes, line,
                                    std::min(kLine, num_words - word));
        }
      }
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        Floats sum = sums_[first + key];
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          Floats product = products[key][vector];
          if (!is_plain) {
            product = fma(product, splat(key_scales != nullptr ? key_scales[first + key] : 1.0F),
                          load(heads.center_scores + vector * kLanes));
          }
          sum = fma(max(Floats{}, product), load(heads.weights + vector * kLanes), sum);
        }
        sums_[first + key] = sum;
      }
    }
  }

  Floats sums_[kTileKeys];  ///< Of each key, over the heads that share a lane.
  const IndexerCall& call_;
  KeyWords words_;
  float* packed_;  ///< The tile, and after it the heads of all tokens.
  int64_t rounds_per_key_ = 0;
  Prefetcher::Cursor ahead_;
};

SPLITFUSE_TARGET_END
