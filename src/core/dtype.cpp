#include "splitfuse/dtype.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/require.hpp"

namespace splitfuse {
namespace {

struct Description {
  std::string_view name;
  int64_t size;
};

// In the order of `DType`.
constexpr std::array<Description, 7> kDescriptions{{{"float32", 4},
                                                    {"bfloat16", 2},
                                                    {"float16", 2},
                                                    {"int8", 1},
                                                    {"bool", 1},
                                                    {"int32", 4},
                                                    {"int64", 8}}};

const Description& describe(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  require<TypeError>(index < kDescriptions.size(), "dtype is {}, which is no DType", index);
  return kDescriptions[index];
}

/// Drops the low `count` bits, rounding to the nearest and ties to even.
uint32_t round_off(uint32_t bits, uint32_t count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

constexpr uint32_t kFloat16Rebias = (127U - 15U) << 23U;

}  // namespace

BFloat16::BFloat16(float value)
    : bits(std::isnan(value) ? 0x7FC0 : round_off(std::bit_cast<uint32_t>(value), 16)) {}

Float16::Float16(float value) {
  const float magnitude = std::abs(value);
  if (std::isnan(value)) {
    bits = 0x7E00;
  } else if (magnitude >= 65520.0F) {
    bits = 0x7C00;
  } else if (magnitude < 0x1p-14F) {
    // In integers, which the thread's rounding mode cannot reach.
    const auto word = std::bit_cast<uint32_t>(magnitude);
    bits = round_off((word & 0x7FFFFFU) | 0x800000U, std::min(126U - (word >> 23U), 25U));
  } else {
    bits = round_off(std::bit_cast<uint32_t>(magnitude) - kFloat16Rebias, 13);
  }
  if (std::signbit(value)) bits |= 0x8000U;
}

Float16::operator float() const {
  const uint32_t rest = bits & 0x7FFFU;
  float magnitude = static_cast<float>(rest) * 0x1p-24F;  // Subnormal.
  if (rest >= 0x7C00U) {
    magnitude = std::bit_cast<float>(rest << 13U | 0x7F800000U);
  } else if (rest >= 0x0400U) {
    magnitude = std::bit_cast<float>((rest << 13U) + kFloat16Rebias);
  }
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

std::string_view to_string(DType dtype) { return describe(dtype).name; }

int64_t size_of(DType dtype) { return describe(dtype).size; }

DType parse_dtype(std::string_view name) {
  for (size_t index = 0; index < kDescriptions.size(); ++index) {
    if (kDescriptions[index].name == name) return static_cast<DType>(index);
  }
  fail("dtype is '{}', but must be float32, bfloat16, float16, int8, bool, int32 or int64", name);
}

}  // namespace splitfuse
