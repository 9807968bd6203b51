#pragma once

// What a plan hands to a back end.
//
// A span is some tokens and the keys that they attend to together: a request and its own keys, or
// several requests and a prefix that they share. For each KV head its rows are its tokens times the
// query heads of the group, token by token. A work item is a box of rows, KV heads and keys.
//
// With `selected`, a span is one token or a few neighbours, and has a `KeyList`. The keys of the
// span and of its items then count the entries that this list may have.

#include <array>
#include <cstdint>
#include <vector>

#include "batch/checked_batch.hpp"

namespace splitfuse::detail {

/// Items are cut at multiples of this many rows, the widest block of any kernel.
inline constexpr int kRowStep = 32;
/// Of all the heads of an item. A packed tile is reused this often, and the rows' queries and sums
/// (384 KB at head size 128) stay in a 1 MB L2 cache beside it.
inline constexpr int kMaxItemRows = 512;
/// A kernel pads each head's rows to a multiple of this, at most.
inline constexpr int kRowPadding = 16;
inline constexpr int kMaxTileKeys = 128;
/// The most tokens that share one list of selected keys.
inline constexpr int kMaxListTokens = 128;

/// The partial results of a token whose keys are split: for each query head `count` in a row.
struct Partials {
  int64_t first = 0;
  int32_t count = 0;  ///< 0 if one item does it all.

  [[nodiscard]] int64_t row(int64_t head, int64_t num_heads) const {
    return first * num_heads + head * count;
  }
};

/// What a mask and a bias leave of a token's keys, over all heads.
struct MaskedKeys {
  KeyRange keys;             ///< From the first that they show to the last.
  bool needs_masks = false;  ///< False if they change no score in between.
};

/// A token as a member of one span.
struct Token {
  TokenPlace place;
  int32_t position = 0;
  KeyRange visible;
  bool needs_masks = false;
  Partials partials;
  int32_t first_split = 0;  ///< Which of its partials takes the span's first key split.
};

struct Span {
  int64_t first_token = 0;
  int64_t num_tokens = 0;
  int32_t request = 0;  ///< Whose pages hold the keys.
  KeyRange keys;
  int32_t num_splits = 1;
  int32_t split_keys = 0;
  bool is_shared = false;
  bool may_skip = false;  ///< Under `skip_mass`. It then has `SketchWeights`, from this one on.
  int64_t first_weight = 0;
  /// Whether one item takes all its key splits, and merges them while they are at hand.
  bool merges_in_item = false;
  double cost = 0;  ///< Of all its items.
};

struct WorkItem {
  int64_t cost = 0;
  int64_t first_row = 0;
  int32_t num_rows = 0;
  int32_t span = 0;
  int32_t first_head = 0;
  int32_t num_heads = 0;
  int32_t key_split = 0;
  int32_t next = -1;  ///< In its queue.
  KeyRange
      keys{};  ///< Whole key splits. Tiles count from the start of each, whatever the item's rows.
};

/// A token whose partial results are merged after the work items have run.
struct SplitToken {
  TokenPlace place;
  Partials partials;
};

/// A step's work, divided: a plain value.
struct Work {
  static constexpr int kMaxQueues = 9;

  std::vector<Span> spans;
  std::vector<Token> tokens;
  std::vector<WorkItem> items;  ///< The costliest first.
  /// Queue 0 has the items that arithmetic bounds. Each other has one share of those that memory
  /// bounds. These are their first items, or -1.
  std::array<int32_t, kMaxQueues> queues{};
  int num_queues = 0;
  std::vector<SplitToken> split_tokens;
  int64_t num_partials = 0;
  int64_t max_item_rows = 0;  ///< Over all the heads of an item, with padding.
  int64_t total_cost = 0;
  int64_t max_list_keys = 0;  ///< No `KeyList` has more.
  int64_t num_weights = 0;    ///< On a sketch, for each query head.
};

}  // namespace splitfuse::detail
