#pragma once

// Everything between a scaled product and the softmax. A new attention variant goes here.

#include <algorithm>
#include <span>

#include "backend/call.hpp"
#include "batch/visibility.hpp"
#include "cpu/attention/item_rows.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/tile_masks.hpp"
#include "cpu/simd/math.hpp"

SPLITFUSE_TARGET_BEGIN

/// Gives each key its share of the weight of those that were skipped: see `KeyList::stands_for`.
template <class S>
[[gnu::noinline]] void add_skipped(const Block& block, const float* stands_for, KeyRange keys,
                                   float* scores) {
  Floats extra[S::kVectorsPerKey];
  for (int lane = 0; lane < S::kVectorsPerKey * kLanes; ++lane) {
    const int row = std::min(lane % S::kWidth, block.num_rows - 1);
    extra[lane / kLanes][lane % kLanes] = stands_for[block.first_row + row];
  }
  S::transform(scores, keys, [&](Floats score, int /*key*/, int vector) {
    return extra[vector] > -kInfinity ? log2_add_exp2(extra[vector], score) : score;
  });
}

/// Scores are powers of 2 here, and a hidden key's is -inf whatever its product was.
class ScoreRules {
 public:
  ScoreRules(const Call& call, const WorkItem& item, const KeyList& list, const ItemRows& rows)
      : call_(call),
        list_(list),
        rows_(rows),
        request_(call.batch->requests[call.spans[item.span].request]),
        masks_(call, rows, request_.keys, list),
        first_draft_(request_.branches() && !call.spans[item.span].is_shared
                         ? list.count_below(request_.keys.count_below(request_.q_start))
                         : INT32_MAX) {}

  /// Whether no rule below but the rows' ranges applies to the span, and those all start together.
  /// A kernel may then do without the rules, if it hides keys and calls `add_skipped` itself.
  static bool are_plain(const Call& call, const Span& span) {
    const std::span tokens(call.tokens + span.first_token, span.num_tokens);
    return call.softcap == 0 && !call.alibi_slopes && !call.selected &&
           !call.batch->requests[span.request].branches() &&
           std::ranges::all_of(tokens, [&](const Token& token) {
             return !token.needs_masks && token.visible.lo == span.keys.lo;
           });
  }

  /// Sets what the block sees of a tile. This is the one list of what may hide a key.
  SPLITFUSE_INLINE void classify(Block& block, const Region& tile) const {
    block.is_masked = false;
    block.seen = Seen::kPlain;
    if (tile.segment->is_sinks) return;
    const KeyRange in_range = tile.keys & block.seen_by_any;
    block.seen = in_range.empty()    ? Seen::kHidden
                 : block.needs_masks ? masks_.classify(block, in_range)
                                     : Seen::kPlain;
    if (block.wanted_by != nullptr && block.seen != Seen::kHidden) {
      const Seen wanted = classify_wanted(block, in_range);
      if (wanted != Seen::kPlain) block.seen = wanted;
    }
    if (block.seen == Seen::kHidden) return;
    block.is_masked = block.seen == Seen::kMixed || has_drafts(tile);
    if (block.is_masked || !block.seen_by_all.contains(tile.keys)) block.seen = Seen::kMixed;
  }

  /// Once per tile, before `apply`.
  void prepare(const KeyTile& tile) {
    if (tile.segment->is_sinks || !(has_drafts(tile) || call_.alibi_slopes)) return;
    for (int key = 0; key < tile.size(); ++key) {
      const int32_t entry = tile.keys.lo + key;
      stored_at_[key] = static_cast<int32_t>(request_.keys.position(list_.key_at(entry)));
      positions_[key] =
          entry < first_draft_ ? stored_at_[key] : request_.q_start + draft_at(key).depth;
    }
    std::fill_n(positions_ + tile.size(), tile.padded_size() - tile.size() + kLanes, 0);
  }

  /// `keys` are indices in the tile, and may reach into its padding.
  /// Returns false if the scores are certainly as they were.
  template <class S>
  SPLITFUSE_INLINE bool apply(const Block& block, const KeyTile& tile, KeyRange keys,
                              float* scores) const {
    const KeyRange real = keys & KeyRange{0, tile.size()};
    bool changed = keys.hi > real.hi;
    const auto applies = [&](bool condition) { return changed |= condition, condition; };
    if (applies(call_.softcap != 0)) cap<S>(block, keys, scores);
    if (applies(call_.alibi_slopes && !tile.segment->is_sinks)) add_alibi<S>(block, keys, scores);
    if (applies(list_.stands_for != nullptr && !tile.segment->is_sinks))
      add_skipped<S>(block, list_.stands_for, keys, scores);
    if (applies(block.seen == Seen::kMixed)) {
      if (block.is_masked && block.needs_masks) masks_.apply<S>(block, tile, real, scores);
      if (block.is_masked && block.wanted_by != nullptr)
        hide_unwanted<S>(block, tile, keys, scores);
      if (has_drafts(tile)) hide_other_branches(block, tile, real, scores);
      if (!block.seen_by_all.contains(tile.keys)) hide_out_of_range<S>(block, tile, keys, scores);
    }
    for (int index = real.hi * S::kWidth; index < keys.hi * S::kWidth; index += kLanes) {
      store_first(scores + index, splat(-kInfinity),
                  std::min(keys.hi * S::kWidth - index, kLanes) * 4);
    }
    return changed;
  }

 private:
  [[nodiscard]] bool has_drafts(const Region& tile) const { return tile.keys.hi > first_draft_; }

  [[nodiscard]] const DraftNode& draft(int64_t index) const {
    return call_.batch->nodes[request_.first_node + index];
  }
  [[nodiscard]] const DraftNode& draft_at(int key) const {
    return draft(stored_at_[key] - request_.q_start);
  }

  template <class S>
  void cap(const Block& block, KeyRange keys, float* scores) const {
    const float limit = call_.softcap * kLog2E;
    const float inverse = 1 / limit;
    S::transform(scores, keys, [=, &block](Floats score, int /*key*/, int vector) {
      return limit * tanh((score + block.center_score[vector]) * inverse);
    });
  }

  template <class S>
  void add_alibi(const Block& block, KeyRange keys, float* scores) const {
    S::transform(scores, keys, [&](Floats score, int key, int vector) {
      const Ints distance = block.position[vector] - S::by_key(positions_ + key);
      return fma(-block.slope[vector], abs(__builtin_convertvector(distance, Floats)), score);
    });
  }

  template <class S>
  static void hide_out_of_range(const Block& block, const KeyTile& tile, KeyRange keys,
                                float* scores) {
    const Ints first = counting<S::kWidth>(LaneIndices{}) + tile.keys.lo;
    S::transform(scores, keys, [&](Floats score, int key, int vector) {
      const Ints index = first + key;
      const Floats hidden = splat(-kInfinity);
      return index < block.lo[vector] ? hidden : (index < block.hi[vector] ? score : hidden);
    });
  }

  [[gnu::noinline]] static Seen classify_wanted(const Block& block, KeyRange entries) {
    int32_t any = 0;
    int32_t all = block.token_bits;
    for (int32_t entry = entries.lo; entry < entries.hi; ++entry) {
      any |= block.wanted_by[entry];
      all &= block.wanted_by[entry];
    }
    if ((any & block.token_bits) == 0) return Seen::kHidden;
    return all == block.token_bits ? Seen::kPlain : Seen::kMixed;
  }

  template <class S>
  [[gnu::noinline]] static void hide_unwanted(const Block& block, const KeyTile& tile,
                                              KeyRange keys, float* scores) {
    const int32_t* wanted_by = block.wanted_by + tile.keys.lo;
    S::transform(scores, keys, [&](Floats score, int key, int vector) {
      return (S::by_key(wanted_by + key) & block.token_bit[vector]) != 0 ? score
                                                                         : splat(-kInfinity);
    });
  }

  void hide_other_branches(const Block& block, const KeyTile& tile, KeyRange keys,
                           float* scores) const {
    keys.lo = std::max(keys.lo, first_draft_ - tile.keys.lo);
    rows_.for_each(block, [&](int row, const Token& token, int /*head*/) {
      for (int key = keys.lo; key < keys.hi; ++key) {
        if (!sees_draft(draft(token.place.index), draft_at(key), request_.band)) {
          scores[key * block.width + row] = -kInfinity;
        }
      }
    });
  }

  const Call& call_;
  const KeyList& list_;
  const ItemRows& rows_;
  const Request& request_;
  TileMasks masks_;
  int32_t first_draft_;  ///< The entry of the first key in a tree.
  /// A draft is stored by its index, but its position follows from its depth.
  int32_t stored_at_[kMaxTileKeys];
  int32_t positions_[kMaxTileKeys + kLanes];
};

SPLITFUSE_TARGET_END
