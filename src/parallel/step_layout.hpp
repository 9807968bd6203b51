#pragma once

// Who has which rows of a step, and how each request's queries will meet its keys. Every rank works
// out the same answers from the batch, so no rank ever has to be told the size of a message.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "batch/checked_batch.hpp"
#include "parallel/interval.hpp"
#include "parallel/link.hpp"
#include "parallel/setup.hpp"

namespace splitfuse::detail::parallel {

struct RequestLayout {
  int64_t index = 0;
  int64_t q_len = 0;
  int64_t kv_len = 0;
  int64_t q_start = 0;
  int64_t first_token = 0;
  int64_t first_row = 0;  ///< The same on every rank.
  /// The position of the first token's key: `q_start`, or with `separate_new_kv` kv_len - q_len.
  int64_t first_new_key = 0;
  /// Keys below this position are attended from the caches, and the rest as the step's own.
  int64_t num_cached = 0;
  int64_t offset = 0;  ///< Of this shard's first key, in the first page of the layout's table.
  bool causal = true;
  Route route = Route::kWhole;

  [[nodiscard]] Interval queries() const { return {q_start, q_start + q_len}; }
  [[nodiscard]] int64_t token_at(int64_t position) const {
    return first_token + position - q_start;
  }
  /// The positions of the keys that these queries' tokens bring, as far as they have a place.
  [[nodiscard]] Interval keys_of(Interval positions) const {
    const int64_t shift = first_new_key - q_start;
    return overlap({positions.begin + shift, positions.end + shift}, {0, kv_len});
  }
  [[nodiscard]] Interval uncached() const { return {num_cached, kv_len}; }
};

/// Consecutive positions in consecutive rows, without the pads that may follow.
struct Chunk {
  Interval positions;
  int64_t first_row = 0;
};

class StepLayout {
 public:
  explicit StepLayout(const Setup& setup);

  /// Checks the batch, which has this rank's shard.
  void assign(const Batch& batch, const Causal& causal);
  /// Says whether a run brings k and v to store, and returns whether that changes the routes. It
  /// never changes the rows.
  bool set_stores_keys(bool stores_keys);
  [[nodiscard]] bool stores_keys() const { return stores_keys_; }
  /// The flags last assigned, for the next step.
  [[nodiscard]] Causal causal() const { return batch_.causal.view(); }
  [[nodiscard]] const CheckedBatch& batch() const { return batch_; }
  void add_shared(SharedArguments& shared) const;
  void require_all_rows(std::string_view name, const ConstView& array) const;

  [[nodiscard]] const Setup& setup() const { return *setup_; }
  [[nodiscard]] const GridPosition& place() const { return setup_->place; }

  [[nodiscard]] std::span<const RequestLayout> requests() const { return requests_; }
  [[nodiscard]] bool has(Route route) const;
  /// The head and the tail of a request on a PCP index. Either may be empty, and two that touch
  /// count as the head.
  [[nodiscard]] std::array<Chunk, 2> chunks(const RequestLayout& request, int64_t pcp_index) const;
  /// The keys that any of these queries sees.
  [[nodiscard]] Interval visible(const RequestLayout& request, Interval queries) const;
  /// Those that the request's queries see among the cached keys.
  [[nodiscard]] Interval visible_context(const RequestLayout& request) const;
  /// Of a key of this shard that is stored now, or cached and visible.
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
  void choose_routes();
  [[nodiscard]] bool splits(const RequestLayout& request) const;
  [[nodiscard]] Route route_of_split(const RequestLayout& request) const;
  [[nodiscard]] int64_t rows_of(const RequestLayout& request) const;
  void copy_page_table(const ConstView& table);
  void list_rows(int64_t num_rows);

  const Setup* setup_;
  CheckedBatch batch_;
  std::vector<RequestLayout> requests_;
  bool has_split_requests_ = false;
  bool stores_keys_ = false;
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
