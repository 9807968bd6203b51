#pragma once

#include <cstdint>

#include "batch/checked_batch.hpp"
#include "parallel/grid_position.hpp"
#include "parallel/link.hpp"
#include "splitfuse/parallel_plan.hpp"

namespace splitfuse::detail::parallel {

enum class Route : uint8_t {
  kWhole,        ///< Not split: every PCP rank has all its rows, and they visit the shards.
  kNewKeysOnly,  ///< Split, like the next two, and sees no cached key.
  kMoveQueries,
  kMoveKeys,
};

/// The most that a step can have, for which memory is taken at once. All 0 if it grows on demand.
struct Capacity {
  int64_t requests = 0;
  int64_t tokens = 0;
  int64_t kv_len = 0;
  int64_t rows = 0;  ///< Of one rank, with its pads.
  int64_t split_requests = 0;
  int64_t split_rows = 0;

  explicit operator bool() const { return requests != 0; }
};

/// What stays the same from step to step.
struct Setup {
  /// Checks the arguments of a plan.
  Setup(const Link& link, const Grid& grid, const KVCache& cache, int64_t own_q_heads,
        const PlanOptions& plan_options, const ParallelOptions& parallel_options);

  void add_shared(SharedArguments& shared) const;
  /// None for a route that no request can take. All split requests count as `kNewKeysOnly`.
  [[nodiscard]] Capacity capacity_for(Route route) const;
  /// The cache's heads that the queries of a DCP index attend to.
  [[nodiscard]] HeadRange kv_heads_of(int64_t dcp_index) const {
    return share_of_heads(geometry.num_kv_heads, dcp_index, place.dcp);
  }
  /// Up to this many cached keys, moving them sends no more bytes than moving `q_len` queries.
  [[nodiscard]] int64_t most_keys_to_move(int64_t q_len) const;

  GridPosition place;
  BatchRules rules;  ///< With the heads of the DCP group.
  CacheGeometry geometry;
  int64_t num_q_heads;  ///< Of this rank.
  Window window;
  bool share_prefixes;
  ParallelOptions options;
  Capacity capacity;
  int64_t query_bytes = 0;  ///< Per row and query head, there and back.
  int64_t key_bytes = 0;    ///< Per token and KV head, with the value.
};

}  // namespace splitfuse::detail::parallel
