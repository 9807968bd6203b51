#pragma once

// What a plan hands to the kernels.
//
// A span is some tokens and the keys that they attend to together: a request and its own keys, or
// several requests and a prefix that they share. For each KV head its rows are its tokens times the
// query heads of the group, token by token. A work item is a box of rows, KV heads and keys.

#include <cstdint>

#include "batch/visibility.hpp"

namespace splitfuse {

/// Items are cut at multiples of this many rows, the widest block of any kernel.
inline constexpr int kRowStep = 32;
/// Of all the heads of an item. A packed tile is reused this often, and the rows' queries and sums
/// (384 KB at head size 128) stay in a 1 MB L2 cache beside it.
inline constexpr int kMaxItemRows = 512;
/// A kernel pads each head's rows to a multiple of this, at most.
inline constexpr int kRowPadding = 16;
inline constexpr int kMaxTileKeys = 128;

/// Where a token lies in the caller's arrays, packed or by request.
struct TokenPlace {
  int32_t request = 0;
  int32_t index = 0;  ///< Within the request.
  int32_t row = 0;    ///< Within the batch.
};

/// The partial results of a token whose keys are split: for each query head `count` in a row.
struct PartialSlots {
  int64_t first = 0;
  int32_t count = 0;  ///< 0 if one item does it all.

  [[nodiscard]] int64_t row(int64_t head, int64_t num_heads) const {
    return first * num_heads + head * count;
  }
};

/// A token as a member of one span.
struct Token {
  TokenPlace place;
  int32_t position = 0;
  KeyRange visible;
  PartialSlots slots;
  int32_t first_piece = 0;  ///< Which of its slots takes the span's first piece.
};

struct Span {
  int64_t first_token = 0;
  int64_t num_tokens = 0;
  int32_t request = 0;  ///< Whose pages hold the keys.
  KeyRange keys;
  int32_t num_pieces = 1;
  int32_t piece_keys = 0;
  bool is_shared = false;
  double cost = 0;  ///< Of all its items.
};

struct WorkItem {
  int64_t cost = 0;
  int64_t first_row = 0;
  int32_t num_rows = 0;
  int32_t span = 0;
  int32_t first_head = 0;
  int32_t num_heads = 0;
  int32_t piece = 0;
  KeyRange keys;  ///< The whole piece. Tiles count from its start, whichever rows the item has.
};

}  // namespace splitfuse
