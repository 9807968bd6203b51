#pragma once

#include <cstdint>

#include "splitfuse/shard.hpp"

namespace splitfuse {

/// The model's heads [begin, end).
struct HeadRange {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] constexpr int64_t size() const { return end - begin; }
  friend bool operator==(const HeadRange&, const HeadRange&) = default;
};

/// How ranks share a request. Rank p * tp + t has the prompt rows of `pcp` index p and the query
/// heads of `tp` index t. A run of `dcp` neighbours has the same KV heads, and with its likes at
/// the other p it divides their keys into pcp * dcp shards.
///
///     pcp 2, tp 4, dcp 2:   rank   0 1  2 3      shard   0 1  0 1
///                                  4 5  6 7              2 3  2 3
struct Grid {
  int64_t pcp = 1;         ///< Prefill context parallelism: adds ranks.
  int64_t dcp = 1;         ///< Decode context parallelism: divides `tp`, and adds none.
  int64_t tp = 0;          ///< Tensor parallelism; 0 means `dcp`.
  int64_t interleave = 1;  ///< Consecutive positions that a shard holds.

  [[nodiscard]] int64_t num_ranks() const;
  /// The keys in a rank's cache.
  [[nodiscard]] Shard shard(int64_t rank) const;
  /// The heads of a rank's queries and output.
  [[nodiscard]] HeadRange q_heads(int64_t rank, int64_t num_q_heads) const;
  /// The query heads of a rank's whole DCP group, which its slopes, sink logits and masks cover.
  [[nodiscard]] HeadRange group_q_heads(int64_t rank, int64_t num_q_heads) const;
  /// The heads of a rank's cache, keys and values: those that its DCP group attends to.
  [[nodiscard]] HeadRange kv_heads(int64_t rank, int64_t num_kv_heads) const;

  friend bool operator==(const Grid&, const Grid&) = default;
};

}  // namespace splitfuse
