#pragma once

#include <cstdint>
#include <vector>

#include "backend/work.hpp"
#include "batch/checked_batch.hpp"
#include "plan/prefixes.hpp"

namespace splitfuse::detail {

/// Divides a step's work, and runs no kernel.
///
/// Cutting keys changes the rounding, so where they are cut follows from the request alone. Cutting
/// rows and heads changes no bit, so it follows from the batch and the thread count.
class Schedule : public Work {
 public:
  Schedule(const CacheGeometry& geometry, int64_t num_q_heads, bool share_prefixes);

  /// `masked` has an entry for each token if the run has a mask or a bias.
  void assign(const CheckedBatch& batch, int num_threads, std::span<const MaskedKeys> masked = {},
              bool skips_keys = false);
  /// Takes the memory for any batch within the rules, and returns the most partials that one needs.
  int64_t reserve(const BatchRules& rules);

  /// What a run with `selected` adds to its batch.
  struct Listing {
    int64_t keys_per_token;  ///< At most.
    int64_t max_kv_len;      ///< Of any batch that should find its memory ready.
    bool needs_masks;
  };
  /// The same two for such a run. It shares no prefixes, and needs no more partials.
  void assign_selected(const CheckedBatch& batch, int num_threads, const Listing& listing);
  void reserve_selected(const BatchRules& rules);

 private:
  /// Keys are cut until a request alone could make this many items: a few for each of 192 cores.
  static constexpr int64_t kItemsPerRequest = 512;
  /// Reading a key from memory takes about as long as multiplying it with this many rows.
  static constexpr int64_t kRowsPerRead = 16;

  /// How a request's keys are spread over spans.
  struct Share {
    int32_t own_from = 0;
    int32_t num_splits = 0;
    int32_t next_split = 0;
    int64_t first_partial = 0;
  };

  /// Whether memory bounds it, and not arithmetic.
  [[nodiscard]] bool is_reading(const Span& span) const {
    return span.num_tokens * group_ <= kRowsPerRead;
  }
  [[nodiscard]] bool may_skip(const Request& request, KeyRange keys) const;
  void add_spans(const CheckedBatch& batch);
  int32_t add_span(int32_t request, int64_t num_tokens, KeyRange keys, bool is_shared,
                   int64_t spans_in_request = 1, bool may_skip = false);
  void add_listed_span(const Request& request, int64_t first_token, int64_t num_tokens,
                       int64_t max_keys);
  void add_tokens(const CheckedBatch& batch);
  void add_members(const CheckedBatch& batch, int32_t number, const Span& span);
  void add_all_items(const CheckedBatch& batch, int num_threads);
  void link_queues(const CheckedBatch& batch, int num_threads);
  void plan_merge(Span& span, bool fits_one_item);
  void add_items(int32_t number, int64_t target_cost, int64_t target_of_heads);
  [[nodiscard]] int64_t cost_of(const Span& span, int64_t first_row, int64_t num_rows,
                                KeyRange keys) const;

  int64_t num_pages_;
  int64_t page_size_;
  int64_t num_kv_heads_;
  int64_t group_;
  int64_t width_;  ///< head_dim + value_dim
  bool share_prefixes_;
  bool has_lists_ = false;
  bool skips_keys_ = false;
  SharedPrefixes prefixes_;
  std::vector<Share> shares_;
  std::span<const MaskedKeys> masked_;  ///< During `assign`.
};

}  // namespace splitfuse::detail
