#pragma once

#include <cstdint>

#include "splitfuse/shard.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// The requests of one step, in any order: a light view of the caller's int32 or int64 arrays.
/// A plan checks it and copies what it needs.
struct Batch {
  /// [requests]: new tokens. Their rows lie end to end in `q`.
  ConstView q_lens{};
  /// [requests]: keys, the new tokens included, over all shards.
  ConstView kv_lens{};
  /// [requests, width]: the pages that hold a request's keys. Only entries with a visible key are
  /// read. Without a table K and V are not paged: request r has page r to itself or, in a packed
  /// cache, the keys after those of request r - 1.
  ConstView page_table{};
  /// [requests]: the position of the first query, which may be negative or past the keys.
  /// By default kv_len - q_len, so that the queries are the last positions.
  ConstView q_starts{};
  /// [requests]: slots to skip before the first key, as for left padding. In a packed cache
  /// without a table: the row of the first key.
  ConstView kv_offsets{};
  /// [tokens]: makes each request's new tokens a tree of drafts. An entry is the index, within the
  /// request, of an earlier token, or -1 to follow the cached keys. A token gets the result that it
  /// would have if its branch were the only one. An ordinary request is the chain -1, 0, 1, ...
  ConstView parents{};
  /// The part of the keys that this rank's cache holds.
  Shard shard{};

  [[nodiscard]] int64_t num_requests() const { return q_lens.shape[0]; }
  /// The sum of `q_lens`.
  [[nodiscard]] int64_t num_tokens() const;
};

}  // namespace splitfuse
