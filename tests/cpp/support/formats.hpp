#pragma once

// Caches in any pair of formats, with or without a rotation and a centre.

#include <array>
#include <functional>
#include <string>
#include <string_view>

#include "splitfuse/splitfuse.hpp"
#include "support/array.hpp"
#include "support/random.hpp"

namespace splitfuse::test {

struct CacheFormat {
  std::string_view name{};
  DType element = DType::kInt8;
  int64_t block_channels = 1;
  int64_t block_elements = 1;

  [[nodiscard]] int64_t whole_blocks(int64_t dim) const {
    return (dim + block_channels - 1) / block_channels * block_channels;
  }
  [[nodiscard]] int64_t elements_of(int64_t dim) const {
    return dim / block_channels * block_elements;
  }
  [[nodiscard]] bool is_float8() const { return name.starts_with("float8"); }
};

inline constexpr std::array<CacheFormat, 9> kCacheFormats{{{"int8"},
                                                           {"int4", DType::kInt8, 16, 8},
                                                           {"float8_e4m3fn"},
                                                           {"float8_e5m2"},
                                                           {"q8_0", DType::kInt8, 32, 34},
                                                           {"q4_0", DType::kInt8, 32, 18},
                                                           {"float32", DType::kFloat32},
                                                           {"bfloat16", DType::kBFloat16},
                                                           {"float16", DType::kFloat16}}};

/// How a test's cache stores its rows.
struct Formats {
  CacheFormat keys{};
  CacheFormat values{};
  bool rotate = false;
  bool center = false;
  bool sketch = false;
  uint64_t seed = 0;  ///< Decides the centre and any static scales.

  /// Mostly those that have kernels of their own.
  static Formats draw(Random& random, bool values_in_keys);

  /// The plain type with the same accuracy promise.
  [[nodiscard]] DType promise() const;
  [[nodiscard]] std::string describe() const;
};

struct FormattedSizes {
  int64_t num_pages;
  int64_t page_size;
  HeadRange heads;  ///< Of the model's, which decide the centre and the scales.
  int64_t head_dim;
  int64_t value_dim;
  int64_t key_rope_dim = 0;
  bool values_in_keys = false;
  Layout layout = Layout::kNHD;
};

/// Wraps the arrays that make(dtype, shape, whether it has rows) gives.
KVCache wrap_formatted(const Formats& formats, const FormattedSizes& sizes,
                       const std::function<View(DType, const Shape&, bool)>& make);

}  // namespace splitfuse::test
