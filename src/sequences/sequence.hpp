#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "sequences/archive.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {

/// Which pages and state rows a sequence needs to go on, and which it holds besides.
struct Retention {
  static constexpr int64_t kNoWindow = limits::kMaxLength;

  int64_t page_span = 1;      ///< Positions to a page, over all shards.
  int64_t reach = kNoWindow;  ///< Earlier keys that a query sees.
  int64_t history = 0;        ///< Earlier inputs that the convolution reads.
  int64_t max_rollback = 0;
  int64_t interval = 1;  ///< Positions between checkpoints, the lengths at which a prefix may end.

  [[nodiscard]] int64_t first_needed_page(int64_t length) const {
    return std::max<int64_t>(0, length - reach) / page_span;
  }

  /// The last checkpoint that no rollback passes. A sequence can always be resumed there, so that
  /// even one with a window leaves a prefix behind.
  [[nodiscard]] int64_t last_safe_checkpoint(int64_t length) const {
    return std::max<int64_t>(0, length - max_rollback) / interval * interval;
  }

  /// Whether the input at `position` gets a state row, in a step that ends at `length`.
  [[nodiscard]] bool saves_input(int64_t position, int64_t length) const {
    return position >= length - max_rollback - history || interval - position % interval <= history;
  }

  /// Whether it keeps that row, in a step that starts at `length`.
  [[nodiscard]] bool holds_input(int64_t position, int64_t length) const {
    return saves_input(position, length) &&
           (reach == kNoWindow || position >= last_safe_checkpoint(length) - history);
  }
};

/// Where the convolution's input at a position is kept.
struct StateRow {
  int64_t position = 0;
  int32_t row = 0;

  void transfer(Archive& archive) { archive(position, row); }
};

/// One request's pages and state rows.
struct Sequence {
  int64_t length = 0;
  int64_t first_page = 0;  ///< The table entries before it fell behind the window.
  std::vector<int32_t> pages{};
  std::vector<StateRow> rows{};  ///< By position, with gaps.

  int64_t step_start = 0;       ///< The length before the tokens that `accept` chooses from.
  std::vector<int64_t> tree{};  ///< Their parents if they branch, else empty.

  void transfer(Archive& archive) { archive(length, first_page, pages, rows, step_start, tree); }

  [[nodiscard]] int64_t end_page() const { return first_page + std::ssize(pages); }
  [[nodiscard]] int32_t page(int64_t entry) const { return pages[entry - first_page]; }
  /// The length without drafts that still branch.
  [[nodiscard]] int64_t settled_length() const { return tree.empty() ? length : step_start; }

  [[nodiscard]] int64_t num_rows_before(int64_t position) const {
    const auto is_before = [=](const StateRow& row) { return row.position < position; };
    return std::partition_point(rows.begin(), rows.end(), is_before) - rows.begin();
  }

  /// The rows of the `history` positions before `end`, as far as it has them.
  [[nodiscard]] std::span<const StateRow> state_at(int64_t end, int64_t history) const {
    return {rows.begin() + num_rows_before(end - history), rows.begin() + num_rows_before(end)};
  }

  [[nodiscard]] bool has_state_at(int64_t end, int64_t history) const {
    return std::ssize(state_at(end, history)) == std::min(end, history);
  }

  [[nodiscard]] bool has_pages_at(int64_t end, const Retention& retention) const {
    return end == 0 || retention.first_needed_page(end) >= first_page;
  }

  /// The greatest length up to `limit` with both its keys and its state.
  [[nodiscard]] int64_t resumable_length(int64_t limit, const Retention& retention) const {
    int64_t end = std::min(limit, settled_length());
    // A state ends just after some row, so only those lengths are tried.
    for (int64_t count = num_rows_before(end); !has_state_at(end, retention.history); --count) {
      end = count == 0 ? 0 : rows[count - 1].position + 1;
    }
    return has_pages_at(end, retention) ? end : 0;
  }
};

}  // namespace splitfuse::detail
