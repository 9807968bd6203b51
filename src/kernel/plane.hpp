#pragma once

#include <cstddef>
#include <cstdint>

#include "splitfuse/dtype.hpp"

namespace splitfuse {

/// Rows of one width, by page, head and row within the page. Strides count bytes.
struct Plane {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t dim = 0;  ///< 0 if there is no such plane.
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  /// Static int8 scales: x = stored * scale + bias. Both are [heads, channel_stride], with a
  /// vector's worth of finite numbers after the last channel.
  const float* channel_scale = nullptr;
  const float* channel_bias = nullptr;
  int64_t channel_stride = 0;

  explicit operator bool() const { return dim != 0; }

  [[nodiscard]] int64_t row_bytes() const {
    return int64_t{dim} * (dtype == DType::kFloat32 ? 4 : dtype == DType::kInt8 ? 1 : 2);
  }

  /// As in tokens-first pages.
  [[nodiscard]] bool has_heads_side_by_side() const { return head_stride == row_bytes(); }

  [[nodiscard]] const std::byte* at(int64_t page, int64_t head, int64_t row) const {
    return data + (page * page_stride + head * head_stride + row * row_stride);
  }
};

/// Keys and values: those of a cache, the sinks, or a step's own.
struct KeySource {
  Plane keys;
  Plane rope;  ///< The keys' last channels, if they lie apart.
  Plane values;
  /// Dynamic int8 scales, as rows of one float.
  Plane key_scale;
  Plane value_scale;
};

}  // namespace splitfuse
