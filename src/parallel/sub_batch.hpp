#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/rows.hpp"
#include "parallel/step_layout.hpp"
#include "plan/run_arrays.hpp"
#include "splitfuse/plan.hpp"

namespace splitfuse::detail::parallel {

/// Some of a request's queries with some of its keys: one request to the `Plan` that attends them.
struct SubRequest {
  const RequestLayout* request = nullptr;
  Interval queries;
  /// Positions, of which the sub-batch's shard holds its share. The first is one where shard 0
  /// begins a run, so that shifting all positions by it leaves each key with its owner.
  Interval keys;
  int64_t first_key_row = 0;  ///< In a packed cache.
};

/// Sub-requests whose rows lie end to end, attended to one cache by an ordinary `Plan`.
class SubBatch {
 public:
  /// Starts a new list of sub-requests for a packed cache that holds `shard` of their keys.
  void start_packed(const StepLayout& layout, const Shard& shard);
  /// The same for the rank's own cache. It takes a sub-request for each request, with keys from 0.
  void start_paged(const StepLayout& layout);

  void add(const SubRequest& part);
  /// Rows that see nothing.
  void skip_rows(int64_t count);
  /// Takes the parents of the layout's tokens for the sub-requests, which must be whole requests.
  void follow_trees();

  [[nodiscard]] int64_t num_rows() const { return num_rows_; }

  /// `options` are those of the whole batch, with the heads of `q`, and without `lse` or `q_rope`.
  void run(const ConstView& q, const KVCache& cache, const Partial& result, RunOptions options);

 private:
  void load_plan(const CacheGeometry& geometry, int64_t num_q_heads);
  ConstView select_scores(const ConstView& scores, Buffer& buffer) const;

  const StepLayout* layout_ = nullptr;
  Shard shard_;
  bool is_paged_ = false;
  int64_t num_rows_ = 0;
  std::vector<SubRequest> parts_;
  std::vector<int64_t> q_lens_;
  std::vector<int64_t> kv_lens_;
  std::vector<int64_t> q_starts_;
  std::vector<int64_t> kv_offsets_;
  std::vector<int64_t> causal_;
  std::vector<int64_t> parents_;

  std::optional<Plan> plan_;
  CacheGeometry planned_geometry_;
  bool is_loaded_ = false;
  std::array<Buffer, kRunArrays.size()> selected_;
};

/// The options of a partial result that must not count the sinks again.
RunOptions without_sinks(RunOptions options);

}  // namespace splitfuse::detail::parallel
