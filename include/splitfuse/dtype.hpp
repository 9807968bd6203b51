#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace splitfuse {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kInt8, kBool, kInt32, kInt64 };

/// The upper half of a float32. Conversion rounds to the nearest, ties to even.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

/// IEEE binary16. Conversion rounds to the nearest, ties to even.
struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;
};

/// "float32", "bfloat16", "float16", "int8", "bool", "int32" or "int64".
std::string_view to_string(DType dtype);
/// The inverse of `to_string`.
DType parse_dtype(std::string_view name);
/// Bytes per element.
int64_t size_of(DType dtype);

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, BFloat16> ||
    std::is_same_v<T, Float16> || std::is_same_v<T, int8_t> || std::is_same_v<T, bool> ||
    std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>;

template <Element T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>      ? DType::kFloat32
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                  : std::is_same_v<T, Float16>  ? DType::kFloat16
                                  : std::is_same_v<T, int8_t>   ? DType::kInt8
                                  : std::is_same_v<T, bool>     ? DType::kBool
                                  : std::is_same_v<T, int32_t>  ? DType::kInt32
                                                                : DType::kInt64;

}  // namespace splitfuse
