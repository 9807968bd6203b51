#pragma once

// Recovers requests from a mask. llama.cpp writes causality, windows and sequences only there, but
// positions are cheaper: splitfuse would read a mask again in every layer.

#include <cstdint>
#include <optional>
#include <vector>

#include "visible_columns.hpp"

namespace splitfuse::ggml {

/// Consecutive queries of a slice, and the keys that they see.
struct Request {
  int64_t num_queries = 0;
  /// Then the last query sees the last key, and each query before it one key less. Otherwise every
  /// query sees every key.
  bool is_causal = true;
  /// Whether the window hides the first keys from some of the queries.
  bool slides = false;
  /// Columns, in an order that makes the above true. Cells are reused, so it need not be rising.
  std::vector<int32_t> keys;
};

struct ColumnRange {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// The smallest range around all that a slice's queries see.
ColumnRange visible_range(const VisibleColumns& visible, int64_t slice, int64_t num_queries);

/// Requests whose queries see exactly their visible columns, under a causal window of `window`
/// keys, which no query's set may exceed. Nothing, if one masked request over the visible range is
/// cheaper.
std::optional<std::vector<Request>> find_requests(const VisibleColumns& visible, int64_t slice,
                                                  int64_t num_queries, int64_t window);

}  // namespace splitfuse::ggml
