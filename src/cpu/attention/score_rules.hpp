#pragma once

// Everything between a scaled product and the softmax. A new attention variant goes here.

#include <algorithm>

#include "backend/call.hpp"
#include "batch/visibility.hpp"
#include "cpu/attention/item_rows.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/codecs/rows.hpp"
#include "cpu/simd/math.hpp"

SPLITFUSE_TARGET_BEGIN

/// What a block sees of a tile: no key, every key with its score as it is, or anything else.
enum class Seen : uint8_t { kHidden, kPlain, kMixed };

/// Whether the call has options that may hide any key of any row.
inline bool has_masks(const Call& call) { return call.mask || call.bias; }

/// Scores are powers of 2 here, and a hidden key's is -inf whatever its product was.
class ScoreRules {
 public:
  ScoreRules(const Call& call, const WorkItem& item, const ItemRows& rows)
      : call_(call),
        rows_(rows),
        request_(call.batch->requests[call.spans[item.span].request]),
        num_cached_(request_.keys.num_cached()),
        first_draft_(request_.branches() && !call.spans[item.span].is_shared
                         ? request_.keys.count_below(request_.q_start)
                         : INT32_MAX) {}

  /// Whether anything but the rows' ranges may hide a key of the tile.
  [[nodiscard]] bool may_hide(const KeyTile& tile) const {
    return has_masks(call_) || has_drafts(tile);
  }

  /// Once per tile, before `apply`.
  void prepare(const KeyTile& tile) {
    if (tile.segment->is_sinks || !(may_hide(tile) || call_.alibi_slopes)) return;
    for (int key = 0; key < tile.size(); ++key) {
      const int32_t local = tile.keys.lo + key;
      const int64_t stored_at = local < num_cached_
                                    ? request_.keys.shard.position(local)
                                    : request_.keys.cached_len + local - num_cached_;
      stored_at_[key] = static_cast<int32_t>(stored_at);
      positions_[key] =
          local < first_draft_ ? stored_at_[key] : request_.q_start + draft_at(key).depth;
    }
    std::fill_n(positions_ + tile.size(), tile.padded_size() - tile.size() + kLanes, 0);
  }

  [[nodiscard]] SPLITFUSE_INLINE Seen classify(const Block& block, const KeyTile& tile) const {
    if (tile.segment->is_sinks) return Seen::kPlain;
    if ((tile.keys & block.seen_by_any).empty()) return Seen::kHidden;
    return block.seen_by_all.contains(tile.keys) && !may_hide(tile) ? Seen::kPlain : Seen::kMixed;
  }

  /// `keys` are indices in the tile, and may reach into its padding.
  /// Returns false if the scores are certainly as they were.
  template <class S>
  SPLITFUSE_INLINE bool apply(const Block& block, const KeyTile& tile, KeyRange keys, Seen seen,
                              float* scores) const {
    const KeyRange real = keys & KeyRange{0, tile.size()};
    bool changed = keys.hi > real.hi;
    const auto applies = [&](bool condition) { return changed |= condition, condition; };
    if (applies(call_.softcap != 0)) cap<S>(keys, scores);
    if (applies(call_.alibi_slopes && !tile.segment->is_sinks)) add_alibi<S>(block, keys, scores);
    if (applies(seen == Seen::kMixed)) {
      if (call_.bias) add_bias(block, real, scores);
      if (call_.mask) apply_mask(block, real, scores);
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
  [[nodiscard]] bool has_drafts(const KeyTile& tile) const { return tile.keys.hi > first_draft_; }

  [[nodiscard]] const DraftNode& draft(int64_t index) const {
    return call_.batch->nodes[request_.first_node + index];
  }
  [[nodiscard]] const DraftNode& draft_at(int key) const {
    return draft(stored_at_[key] - request_.q_start);
  }

  template <class S>
  void cap(KeyRange keys, float* scores) const {
    const float limit = call_.softcap * kLog2E;
    const float inverse = 1 / limit;
    S::transform(scores, keys, [=](Floats score, int /*key*/, int /*vector*/) {
      return limit * tanh(score * inverse);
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

  /// Calls change(score, element) for each pair of a row and a key, with its element of `array`.
  template <class Change>
  SPLITFUSE_INLINE void for_each_pair(const TokenInput& array, const Block& block, KeyRange keys,
                                      float* scores, const Change& change) const {
    rows_.for_each(block, [&](int row, const Token& token, int head) {
      const std::byte* elements = array.at(token.place, head);
      for (int key = keys.lo; key < keys.hi; ++key) {
        change(scores[key * block.width + row], elements + stored_at_[key] * array.element_stride);
      }
    });
  }

  void add_bias(const Block& block, KeyRange keys, float* scores) const {
    with_float_decoder(call_.bias.dtype, [&](auto decode) {
      using Element = typename decltype(decode)::Element;
      for_each_pair(call_.bias, block, keys, scores, [](float& score, const std::byte* element) {
        const auto bias = static_cast<float>(*reinterpret_cast<const Element*>(element));
        score = bias == -kInfinity ? bias : score + to_base_2(bias);
      });
    });
  }

  void apply_mask(const Block& block, KeyRange keys, float* scores) const {
    for_each_pair(call_.mask, block, keys, scores, [](float& score, const std::byte* visible) {
      score = *visible != std::byte{0} ? score : -kInfinity;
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
  const ItemRows& rows_;
  const Request& request_;
  int32_t num_cached_;
  int32_t first_draft_;  ///< The local index of the first key in a tree.
  /// A draft is stored by its index, but its position follows from its depth.
  int32_t stored_at_[kMaxTileKeys];
  int32_t positions_[kMaxTileKeys + kLanes];
};

SPLITFUSE_TARGET_END
