#pragma once

// Who has which rows of a step, and how each request's queries will meet its keys. Every rank works
// out the same answers from the batch, so no rank ever has to be told the size of a message.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "batch/checked_batch.hpp"
#include "parallel/grid_position.hpp"
#include "parallel/interval.hpp"
#include "parallel/link.hpp"
#include "splitfuse/parallel_plan.hpp"

namespace splitfuse::detail::parallel {

/// What stays the same from step to step.
struct Setup {
  GridPosition place;
  BatchRules rules;  ///< With the heads of the DCP group.
  CacheGeometry geometry;
  int64_t num_q_heads = 0;  ///< Of this rank.
  Window window;
  bool share_prefixes = false;
  ParallelOptions options;
  int64_t query_bytes = 0;  ///< Per row and query head, there and back.
  int64_t key_bytes = 0;    ///< Per token and KV head, with the value.
};

enum class Route : uint8_t {
  kWhole,        ///< Not split: every PCP rank has all its rows, and they visit the shards.
  kNewKeysOnly,  ///< Split, like the next two, and sees no cached key.
  kMoveQueries,
  kMoveKeys,
};

struct RequestLayout {
  int64_t index = 0;
  int64_t q_len = 0;
  int64_t kv_len = 0;
  int64_t first_token = 0;
  int64_t first_row = 0;  ///< The same on every rank.
  bool causal = true;
  Route route = Route::kWhole;

  [[nodiscard]] Interval new_tokens() const { return {kv_len - q_len, kv_len}; }
  [[nodiscard]] int64_t token_at(int64_t position) const {
    return first_token + position - new_tokens().begin;
  }
};

/// Consecutive positions in consecutive rows, without the pads that may follow.
struct Chunk {
  Interval positions;
  int64_t first_row = 0;
};

class StepLayout {
 public:
  /// Checks the batch, which has this rank's shard.
  void assign(const Setup& setup, const Batch& batch, const Causal& causal);
  /// The flags last assigned, for the next step.
  [[nodiscard]] Causal causal() const { return batch_.causal.view(); }
  [[nodiscard]] const CheckedBatch& batch() const { return batch_; }
  void add_shared(SharedArguments& shared) const;
  void require_all_rows(std::string_view name, const ConstView& array) const;

  [[nodiscard]] const Setup& setup() const { return *setup_; }
  [[nodiscard]] const GridPosition& place() const { return setup_->place; }
  /// The cache's heads that the queries of a DCP index attend to.
  [[nodiscard]] HeadRange kv_heads_of(int64_t dcp_index) const {
    return share_of_heads(setup_->geometry.num_kv_heads, dcp_index, place().dcp);
  }

  [[nodiscard]] std::span<const RequestLayout> requests() const { return requests_; }
  [[nodiscard]] bool has(Route route) const;
  /// The head and the tail of a request on a PCP index. Either may be empty, and two that touch
  /// count as the head.
  [[nodiscard]] std::array<Chunk, 2> chunks(const RequestLayout& request, int64_t pcp_index) const;
  /// The keys that any of these queries sees.
  [[nodiscard]] Interval visible(const RequestLayout& request, Interval queries) const;
  /// Those that the request's queries see among the keys of earlier steps.
  [[nodiscard]] Interval visible_context(const RequestLayout& request) const;
  /// Of a key of this shard that is new or visible.
  [[nodiscard]] int64_t slot(const RequestLayout& request, int64_t local_index) const;

  [[nodiscard]] int64_t num_rows() const { return std::ssize(row_tokens_); }
  [[nodiscard]] int64_t num_tokens() const { return std::ssize(restore_order_); }
  [[nodiscard]] bool has_split_requests() const { return has_split_requests_; }
  [[nodiscard]] bool is_split(int64_t token) const { return is_split_[token]; }
  [[nodiscard]] std::span<const int64_t> row_tokens() const { return row_tokens_; }
  [[nodiscard]] std::span<const int64_t> row_positions() const { return row_positions_; }
  /// -1 for pads, and for the tokens of other shards.
  [[nodiscard]] std::span<const int64_t> row_slots() const { return row_slots_; }
  [[nodiscard]] std::span<const int64_t> restore_order() const { return restore_order_; }
  /// Empty unless some request's tokens branch.
  [[nodiscard]] std::span<const int64_t> parents() const { return parents_; }
  [[nodiscard]] ConstView page_table() const {
    return {page_table_.data(), {std::ssize(requests_), table_width_}};
  }

 private:
  void read_requests(const Batch& batch);
  [[nodiscard]] Route choose_route(const RequestLayout& request) const;
  [[nodiscard]] int64_t rows_of(const RequestLayout& request) const;
  void copy_page_table(const ConstView& table);
  void list_rows(int64_t num_rows);

  const Setup* setup_ = nullptr;
  CheckedBatch batch_;
  std::vector<RequestLayout> requests_;
  bool has_split_requests_ = false;
  std::vector<int64_t> parents_;
  std::vector<int32_t> page_table_;
  int64_t table_width_ = 0;

  std::vector<int64_t> row_tokens_;
  std::vector<int64_t> row_positions_;
  std::vector<int64_t> row_slots_;
  std::vector<int64_t> restore_order_;
  std::vector<bool> is_split_;
};

}  // namespace splitfuse::detail::parallel
