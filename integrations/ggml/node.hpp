#pragma once

#include <cstdint>
#include <optional>

#include "abi.hpp"
#include "host.hpp"
#include "row_types.hpp"

namespace splitfuse::ggml {

/// An attention node whose inputs and parameters are all understood. Sizes, innermost first:
///
///     q     head_dim, queries, heads, slices        mask     columns, queries, any, any
///     k, v  dim, cells, KV heads, slices or 1       kv_rows  columns, slices
///     out   value_dim, heads, queries, slices       sinks    heads
struct Node {
  const Tensor* q;
  const Tensor* k;
  const Tensor* v;
  const Tensor* out;
  /// These three may be null.
  const Tensor* mask;
  const Tensor* sinks;
  const Tensor* kv_rows;
  const RowType* key_type;
  const RowType* value_type;
  float scale;
  float max_bias;
  float softcap;

  [[nodiscard]] int64_t num_queries() const { return q->ne[1]; }
  [[nodiscard]] int64_t num_heads() const { return q->ne[2]; }
  [[nodiscard]] int64_t num_slices() const { return q->ne[3]; }
  [[nodiscard]] int64_t num_cells() const { return k->ne[1]; }
  [[nodiscard]] int64_t num_kv_heads() const { return k->ne[2]; }

  /// The cells from one slice's first to the next one's, if the slices can be read as one long
  /// list of tokens over one list of cells.
  [[nodiscard]] std::optional<int64_t> slice_pitch() const;
};

std::optional<Node> read_node(const Functions& ggml, const Tensor& tensor);

}  // namespace splitfuse::ggml
