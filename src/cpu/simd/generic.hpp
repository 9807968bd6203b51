#pragma once

// The primitives that an instruction set without a better way shares with the portable target.

#include <cstring>

#include "cpu/simd/vectors.hpp"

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

// These two are templates, so that a target's own versions win.

/// x = n + fraction(x), with n whole and the fraction from 0 to 1. For x from -126 to 0.
template <class = void>
SPLITFUSE_INLINE Floats fraction(Floats x) {
  return x - (x - 0.5F + kRounder - kRounder);
}

/// value * 2^n for that n, or 0 where x < least.
template <class = void>
SPLITFUSE_INLINE Floats scale_by_whole_part(Floats value, Floats x, float least) {
  const Bits power = (as<Bits>(x - 0.5F + kRounder) + 127) << 23;
  return x < least ? Floats{} : value * as<Floats>(power);
}

SPLITFUSE_TARGET_END
