#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "abi.hpp"

namespace splitfuse::ggml {

/// All that decides which keys a node's queries see. Layers mostly have the same.
struct Masking {
  const Tensor* mask = nullptr;
  const Tensor* kv_rows = nullptr;
  int64_t num_queries = 0;
  int64_t num_slices = 0;
  int64_t num_cells = 0;

  [[nodiscard]] int64_t num_columns() const {
    return kv_rows != nullptr ? kv_rows->ne[0] : num_cells;
  }
  /// The cell of a column, or a negative number for padding.
  [[nodiscard]] int32_t cell_of(int64_t slice, int64_t column) const {
    if (kv_rows == nullptr) return static_cast<int32_t>(column);
    return static_cast<const int32_t*>(kv_rows->data)[slice * kv_rows->nb[1] / 4 + column];
  }

  friend bool operator==(const Masking&, const Masking&) = default;
};

/// A set of columns, a bit each.
using Columns = std::span<const uint64_t>;

/// The columns that each query sees: those that have a cell, and that the mask does not hide.
class VisibleColumns {
 public:
  /// Reads the whole mask, on the calling thread's team.
  explicit VisibleColumns(const Masking& masking);

  /// With a mask for each head: those that any head sees.
  [[nodiscard]] Columns of(int64_t slice, int64_t query) const {
    return Columns(words_).subspan((slice * num_queries_ + query) * num_words_, num_words_);
  }
  /// Whether the sets are all that the slice's mask says: it is 0 or -inf, the same for all heads.
  [[nodiscard]] bool is_plain(int64_t slice) const;
  /// The size of the largest set.
  [[nodiscard]] int64_t most_visible() const;

 private:
  struct Row {
    int64_t num_visible = 0;
    bool is_plain = true;
  };

  void read_row(const Masking& masking, int64_t number, Columns with_cells);

  int64_t num_queries_;
  int64_t num_words_;
  std::vector<uint64_t> words_;
  std::vector<Row> rows_;
};

}  // namespace splitfuse::ggml
