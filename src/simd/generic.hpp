#pragma once

// The primitives that an instruction set without a better way shares with the portable target.

#include <cstdint>
#include <cstring>

#include "simd/target.hpp"

SPLITFUSE_TARGET_BEGIN

/// The first `num_bytes` of a vector, then zeros. Nothing beyond them is touched.
SPLITFUSE_INLINE Floats load_first(const void* source, int64_t num_bytes) {
  Floats value{};
  std::memcpy(&value, source, num_bytes);
  return value;
}

SPLITFUSE_INLINE void store_first(void* target, Floats value, int64_t num_bytes) {
  std::memcpy(target, &value, num_bytes);
}

/// Adding this to a small float rounds it to a whole number, which then stands in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

/// x = n + fraction(x), with n whole and the fraction from 0 to 1. For x from -126 to 0.
SPLITFUSE_INLINE Floats fraction(Floats x) { return x - (x - 0.5F + kRounder - kRounder); }

/// value * 2^n for that n, or 0 where x < least.
SPLITFUSE_INLINE Floats scale_by_whole_part(Floats value, Floats x, float least) {
  const Bits power = (as<Bits>(x - 0.5F + kRounder) + 127) << 23;
  return x < least ? Floats{} : value * as<Floats>(power);
}

SPLITFUSE_TARGET_END
