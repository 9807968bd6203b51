#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "splitfuse/dtype.hpp"

namespace splitfuse::detail {

/// How a row of K or V is stored: as whole blocks, each for a run of channels.
struct Format {
  static constexpr int kMaxBlockChannels = 32;

  std::string_view name;
  DType element = DType::kInt8;  ///< Of the arrays that hold the rows; int8 for raw bytes.
  int block_channels = 1;
  int block_bytes = 1;
  bool is_coarse = false;  ///< Its accuracy promise is 2^-7, which has room for 16-bit products.
  bool has_static_scales = false;  ///< Whether it takes a scale and an offset for each channel.
  bool has_row_scales = false;     ///< Whether it needs one for each row, failing those.
  /// Plain C++, for whole blocks. Both are null where a row is simply an array of `element`.
  void (*encode)(const float* numbers, int64_t dim, std::byte* row) = nullptr;
  void (*decode)(const std::byte* row, int64_t dim, float* numbers) = nullptr;
  /// With row scales: makes a row ready for `encode`, and returns its scale. Null for that of int8.
  float (*normalize)(float* numbers, int64_t dim) = nullptr;

  [[nodiscard]] int64_t bytes_of(int64_t dim) const { return dim / block_channels * block_bytes; }
  [[nodiscard]] int64_t elements_of(int64_t dim) const { return bytes_of(dim) / size_of(element); }
};

inline constexpr Format kFloat32Format{"float32", DType::kFloat32, 1, 4};
inline constexpr Format kBFloat16Format{"bfloat16", DType::kBFloat16, 1, 2, true};
inline constexpr Format kFloat16Format{"float16", DType::kFloat16, 1, 2};
inline constexpr Format kInt8Format{"int8", DType::kInt8, 1, 1, true, true, true};

/// `argument` names the source of `name`, for the error.
const Format& find_format(std::string_view argument, std::string_view name);

}  // namespace splitfuse::detail
