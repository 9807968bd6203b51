#pragma once

// Any 64-bit Arm.

#include "cpu/simd/neon.hpp"

struct splitfuse::detail::neon::Target : TargetBase {
  static constexpr bool kWasOnlyEmulated = true;
  static int preference(const Cpu& /*cpu*/) { return 20; }
};

SPLITFUSE_TARGET_BEGIN

SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  const auto a = as<int8x16_t>(halves);
  const auto b = as<int8x16_t>(splat(word));
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return as<Ints>(vpadalq_s16(as<int32x4_t>(sum), pairs));
}

SPLITFUSE_TARGET_END
