#pragma once

// Which keys a query sees. This is the only place that decides it.

#include <algorithm>
#include <cstdint>

#include "splitfuse/limits.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/shard.hpp"

namespace splitfuse::detail {

/// Local key indices [lo, hi).
struct KeyRange {
  int32_t lo = 0;
  int32_t hi = 0;

  [[nodiscard]] bool empty() const { return lo >= hi; }
  [[nodiscard]] int32_t size() const { return std::max(hi - lo, 0); }
  [[nodiscard]] bool contains(KeyRange other) const { return lo <= other.lo && other.hi <= hi; }
  /// The keys in both.
  KeyRange operator&(KeyRange other) const {
    return {std::max(lo, other.lo), std::min(hi, other.hi)};
  }
  /// The smallest range around both.
  KeyRange operator|(KeyRange other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(lo, other.lo), std::max(hi, other.hi)};
  }
};

/// A query at position p sees positions p - left to p + right.
struct Band {
  static constexpr int64_t kOpen = 4 * limits::kMaxLength;
  int64_t left = kOpen;
  int64_t right = kOpen;

  friend bool operator==(const Band&, const Band&) = default;

  /// Checks the window.
  static Band from(const Window& window);
  [[nodiscard]] Band causal() const { return {left, std::min<int64_t>(right, 0)}; }
};

/// A token in a tree of drafts. In depth-first order it and its descendants are [enter, exit).
struct DraftNode {
  int32_t depth = 0;
  int32_t enter = 0;
  int32_t exit = 0;
};

/// A request's keys on this rank, by local index: its shard of the cached positions, and then any
/// new keys that are not in the cache.
struct KeyOrder {
  Shard shard;
  int64_t kv_len = 0;
  int64_t cached_len = 0;

  /// The local keys at positions below `end`.
  [[nodiscard]] int32_t count_below(int64_t end) const {
    end = std::clamp<int64_t>(end, 0, kv_len);
    const int64_t cached = std::min(end, cached_len);
    return static_cast<int32_t>(shard.local_length(cached) + end - cached);
  }

  [[nodiscard]] int32_t num_cached() const { return count_below(cached_len); }

  /// Where the key at a local index is stored, among the positions of all shards.
  [[nodiscard]] int64_t position(int64_t local) const {
    if (shard.count == 1) return local;
    return local < num_cached() ? shard.position(local) : cached_len + local - num_cached();
  }

  [[nodiscard]] KeyRange visible(int64_t position, Band band) const {
    return {count_below(position - band.left), count_below(position + band.right + 1)};
  }

  /// For a draft stored at `stored_at` in a tree that starts at `root`. Its ancestors lie anywhere
  /// before it, so the range is only a bound on the tree's own keys: `sees_draft` picks among them.
  [[nodiscard]] KeyRange visible_to_draft(int64_t position, int64_t stored_at, int64_t root,
                                          Band band) const {
    KeyRange range = visible(position, band);
    if (position + band.right >= root) range.hi = count_below(stored_at + 1);
    return range;
  }
};

inline bool sees_draft(const DraftNode& query, const DraftNode& key, Band band) {
  const int32_t ahead = key.depth - query.depth;
  return key.enter <= query.enter && query.enter < key.exit && -band.left <= ahead &&
         ahead <= band.right;
}

}  // namespace splitfuse::detail
