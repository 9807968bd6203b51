#pragma once

// Checked arrays as the kernels take them. Those only write to outputs.

#include "backend/call.hpp"
#include "cuda/kernels/arguments.hpp"

namespace splitfuse::detail::cuda {

/// [pages, rows, kv_heads]
inline Rows rows_of(const PagedRows& paged) {
  return {const_cast<std::byte*>(paged.data),
          paged.format->element,
          {paged.page_stride, paged.row_stride, paged.head_stride}};
}

/// [requests, tokens, heads]
template <class Byte>
Rows rows_of(const TokenArray<Byte>& array) {
  return {const_cast<std::byte*>(array.data),
          array.dtype,
          {array.request_stride, array.row_stride + array.index_stride, array.head_stride}};
}

/// The view's first `num_axes` axes become the last of the three.
inline Rows rows_of(const ConstView& view, int num_axes) {
  if (!view) return {};
  Rows rows{const_cast<std::byte*>(view.data), view.dtype};
  for (int axis = 0; axis < num_axes; ++axis) {
    rows.strides[3 - num_axes + axis] = stride_of(view, axis);
  }
  return rows;
}

}  // namespace splitfuse::detail::cuda
