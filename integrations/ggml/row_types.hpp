#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "abi.hpp"
#include "splitfuse.h"

namespace splitfuse::ggml {

/// A type of K or V that the plug-in serves.
struct RowType {
  Type type;
  std::string_view ggml_name;
  int64_t block_channels;
  int64_t block_bytes;
  splitfuse_dtype dtype;
  const char* format;

  /// Blocks are viewed as bytes.
  [[nodiscard]] int64_t element_bytes() const { return dtype == SPLITFUSE_INT8 ? 1 : block_bytes; }
};

inline constexpr std::array<RowType, 5> kRowTypes{{
    {kF32, "f32", 1, 4, SPLITFUSE_FLOAT32, "float32"},
    {kF16, "f16", 1, 2, SPLITFUSE_FLOAT16, "float16"},
    {kBF16, "bf16", 1, 2, SPLITFUSE_BFLOAT16, "bfloat16"},
    {kQ8_0, "q8_0", 32, 34, SPLITFUSE_INT8, "q8_0"},
    {kQ4_0, "q4_0", 32, 18, SPLITFUSE_INT8, "q4_0"},
}};

}  // namespace splitfuse::ggml
