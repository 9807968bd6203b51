#pragma once

// Queries that visit the shards. Each rank attends them to its own shard, in place, with the heads
// of its whole DCP group. The partial results return in two hops: over DCP, where they are merged,
// and then over PCP, to those ranks only that have the row.

#include <cstdint>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/link.hpp"
#include "parallel/rows.hpp"
#include "parallel/step_layout.hpp"
#include "parallel/sub_batch.hpp"

namespace splitfuse::detail::parallel {

/// Serves the requests of one route: `kWhole` ones see all their keys this way, and `kMoveQueries`
/// ones the cached keys. Call the four stages in order; each starts the transfer for the next.
class QueryFlow {
 public:
  QueryFlow(const Link& link, const Setup& setup, Route route);

  void plan(const StepLayout& layout);

  /// `selected` goes with them, if it is given.
  void send_queries(const ConstView& q, const ConstView& selected);
  void attend(const KVCache& cache, RunOptions options);
  void merge_over_dcp();
  /// Adds the results to `total`, which has all the rank's rows.
  void merge_over_pcp(const Partial& total);

 private:
  /// Rows that are consecutive both on their rank and in the flow, where they are in token order.
  struct Run {
    int64_t rank_row = 0;
    int64_t flow_row = 0;
    int64_t count = 0;
  };
  /// The rows of the flow that one PCP index has. In a message they lie end to end.
  struct Share {
    std::vector<Run> runs;
    int64_t num_rows = 0;
    View selected;
    Buffer selected_memory;

    /// From the rank's rows to a message, and from a message to the flow's rows.
    void pack(const ConstView& rows, const View& message) const;
    void spread(const ConstView& message, const View& flow) const;
  };

  [[nodiscard]] bool is_idle() const { return sub_batch_.num_rows() == 0; }
  [[nodiscard]] bool sends_queries_to(int64_t pcp_index) const;
  void reserve();
  void send_selected(const ConstView& selected);
  ConstView gather_selected();
  ConstView pack_new_rows(const ConstView& rows, Buffer& buffer) const;

  Link link_;
  Route route_;
  Channel channel_;
  const Setup& setup_;
  GridPosition place_;
  int64_t num_heads_;
  int64_t value_dim_;
  Capacity most_;
  int64_t most_share_rows_;
  std::vector<Share> shares_;
  SubBatch sub_batch_;

  std::vector<Buffer> sent_;
  std::vector<Buffer> received_;
  Buffer gathered_;
  Buffer attended_;
  Buffer selected_;
  Buffer new_keys_;
  Buffer new_values_;
  std::vector<View> queries_;      ///< By shard.
  std::vector<Partial> partials_;  ///< By DCP index, and later by PCP index.
  Merger merger_;
};

}  // namespace splitfuse::detail::parallel
