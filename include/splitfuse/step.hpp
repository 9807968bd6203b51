#pragma once

#include <cstdint>
#include <vector>

#include "splitfuse/batch.hpp"
#include "splitfuse/shard.hpp"

namespace splitfuse {

/// Pairs of pages, for `KVCache::copy_pages`.
struct PageCopies {
  std::vector<int64_t> sources;
  std::vector<int64_t> targets;
};

/// Pairs of slots, for `KVCache::copy_slots`. With shards a token may change ranks: every rank gets
/// the same pairs, with -1 for a slot that lies on another, and the caller carries the token over.
struct SlotCopies {
  std::vector<int64_t> sources;
  std::vector<int64_t> targets;
  std::vector<int64_t> source_shards;
  std::vector<int64_t> target_shards;
};

/// What every layer needs for one step: it copies `page_copies`, writes K and V to `slots`, and
/// attends with `batch()`. A step owns its arrays, so several may exist at once.
struct Step {
  std::vector<int64_t> q_lens;   ///< [requests]
  std::vector<int64_t> kv_lens;  ///< [requests]
  /// [requests, table_width], with -1 behind the window and past the end.
  std::vector<int32_t> page_table;
  int64_t table_width = 0;
  std::vector<int64_t> parents;  ///< [tokens], or empty if none were given.
  Shard shard{};

  std::vector<int64_t> positions;  ///< [tokens]. A draft in a tree follows its parent.
  std::vector<int64_t> slots;      ///< [tokens], with -1 for the tokens of other shards.
  PageCopies page_copies;

  /// [requests, conv_width - 1] and [tokens], for `convolve`.
  std::vector<int64_t> state_reads;
  std::vector<int64_t> state_writes;
  int64_t conv_width = 1;

  /// A view of this step, good until the step changes.
  [[nodiscard]] Batch batch() const&;
  [[nodiscard]] Batch batch() const&& = delete;
};

}  // namespace splitfuse
