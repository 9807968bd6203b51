#pragma once

#include <utility>

#include "core/arrays.hpp"
#include "format/format.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse::detail {

/// One array of K, V or scale rows, by page, head and row within the page. Strides count bytes.
struct PagedRows {
  PagedRows() = default;
  /// Of [pages, heads, page_size] and an optional last axis. An axis of size 1 is broadcast.
  PagedRows(const ConstView& view, const Format& stored_as)
      : data(view.data),
        format(&stored_as),
        row_bytes((view.rank == 4 ? view.shape[3] : 1) * size_of(view.dtype)),
        dim(static_cast<int32_t>(row_bytes / format->block_bytes * format->block_channels)),
        page_stride(stride_of(view, 0)),
        head_stride(stride_of(view, 1)),
        row_stride(stride_of(view, 2)) {}

  const std::byte* data = nullptr;
  const Format* format = &kFloat32Format;
  int64_t row_bytes = 0;
  int32_t dim = 0;  ///< 0 if there is no such array.
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  /// Static scales: x = stored * scale + bias. Both are [heads, channel_stride], with a vector's
  /// worth of finite numbers after the last channel.
  const float* channel_scale = nullptr;
  const float* channel_bias = nullptr;
  int64_t channel_stride = 0;

  explicit operator bool() const { return dim != 0; }

  /// As in tokens-first pages.
  [[nodiscard]] bool has_heads_side_by_side() const { return head_stride == row_bytes; }

  [[nodiscard]] const std::byte* at(int64_t page, int64_t head, int64_t row) const {
    return data + (page * page_stride + head * head_stride + row * row_stride);
  }
};

/// Keys and values: those of a cache, the sinks, or a step's own.
struct KeySource {
  PagedRows keys;
  PagedRows rope;  ///< The keys' last channels, if they lie apart.
  PagedRows values;
  PagedRows key_scale;  ///< Both are dynamic scales, as rows of one float.
  PagedRows value_scale;
  bool values_in_keys = false;

  using Part = PagedRows KeySource::*;
  static constexpr Part kParts[] = {&KeySource::keys, &KeySource::rope, &KeySource::values,
                                    &KeySource::key_scale, &KeySource::value_scale};

  /// Of one row; 0 if there is no such part, or it lies within another.
  [[nodiscard]] int64_t own_bytes(Part part) const {
    const bool is_of_values = part == &KeySource::values || part == &KeySource::value_scale;
    return values_in_keys && is_of_values ? 0 : (this->*part).row_bytes;
  }

  /// Of one token and head.
  [[nodiscard]] int64_t bytes_per_key() const {
    int64_t bytes = 0;
    for (const Part part : kParts) bytes += own_bytes(part);
    return bytes;
  }
};

/// The view as [pages, heads, page_size, dim]. One without a page axis is a single page.
inline ConstView heads_first(ConstView view, Layout layout) {
  if (view.rank == 3) {
    view.rank = 4;
    view.shape = {1, view.shape[0], view.shape[1], view.shape[2]};
    view.strides = {0, view.strides[0], view.strides[1], view.strides[2]};
  }
  if (layout == Layout::kNHD) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return view;
}

}  // namespace splitfuse::detail
