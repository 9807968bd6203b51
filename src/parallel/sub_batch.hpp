#pragma once

#include <cstdint>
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
  /// begins a run, so that shifting all positions by it leaves each key with its owner. With
  /// `selected`, it also begins a block, or all lie in one.
  Interval keys;
  int64_t first_key_row = 0;  ///< In a message, or in the first page.
};

/// Sub-requests whose rows lie end to end, attended to one cache by an ordinary `Plan`.
class SubBatch {
 public:
  /// For the rank's own cache, with the heads of its DCP group. It takes a sub-request for each
  /// request, with keys from 0. Those of `kWhole` include the new keys.
  static SubBatch for_own_shard(const Setup& setup, Route route);
  /// For messages of keys, with the rank's own heads.
  static SubBatch for_messages(const Setup& setup);

  /// Starts a new list of sub-requests, for a cache that holds `shard` of their keys.
  void start(const StepLayout& layout, const Shard& shard);
  void add(const SubRequest& part);
  /// Rows that see nothing.
  void skip_rows(int64_t count);
  /// Takes the parents of the layout's tokens for the sub-requests, which must be whole requests.
  void follow_trees();

  [[nodiscard]] int64_t num_rows() const { return num_rows_; }

  /// `options` are those of the whole batch, with the heads of `q`, and without `lse` or `q_rope`.
  /// Those that go by rows have the rows of `q`.
  void run(const ConstView& q, const KVCache& cache, const Partial& result, RunOptions options);

 private:
  SubBatch(const CacheGeometry& geometry, int64_t num_q_heads, const PlanOptions& options);

  void load_plan();
  [[nodiscard]] int64_t most_keys() const;
  View cut_scores(const ConstView& scores, Buffer& buffer) const;
  ConstView mask_without_new_keys(const ConstView& mask);
  ConstView cut_selected(const ConstView& selected, int64_t block);

  const StepLayout* layout_ = nullptr;
  Shard shard_;
  bool is_paged_ = false;
  bool hides_new_keys_ = false;
  int64_t most_rows_;
  int64_t num_rows_ = 0;
  std::vector<SubRequest> parts_;
  std::vector<int64_t> q_lens_;
  std::vector<int64_t> kv_lens_;
  std::vector<int64_t> q_starts_;
  std::vector<int64_t> kv_offsets_;
  std::vector<int64_t> causal_;
  std::vector<int64_t> parents_;

  Plan plan_;
  bool is_loaded_ = false;
  std::array<Buffer, kRunArrays.size()> scores_;
  Buffer hiding_mask_;
  Buffer selected_;
};

/// The options of a partial result that must not count the sinks again.
RunOptions without_sinks(RunOptions options);

}  // namespace splitfuse::detail::parallel
