#pragma once

// Any CPU: the compiler's own vectors. This header lists what every instruction set supplies.

#define SPLITFUSE_LANES 4
#include "cpu/simd/generic.hpp"

struct splitfuse::detail::portable::Target : TargetBase {
  static int preference(const Cpu& /*cpu*/) { return 1; }
};

SPLITFUSE_TARGET_BEGIN

/// Vectors that a micro-kernel may keep as sums: half of the registers.
inline constexpr int kAccumulators = 8;

SPLITFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

/// Four words, repeated across the vector.
SPLITFUSE_INLINE Floats load_quad(const void* source) { return load(source); }

SPLITFUSE_INLINE Floats widen(const BFloat16* source) {
  return as<Floats>(__builtin_convertvector(load<Halves>(source), Bits) << 16);
}

SPLITFUSE_INLINE Floats widen(const Float16* source) {
  const Bits half = __builtin_convertvector(load<Halves>(source), Bits);
  const Bits rest = (half & 0x7FFF) << 13;
  const Bits finite = as<Bits>(as<Floats>(rest) * 0x1p112F);  // Rebiases subnormals too.
  return as<Floats>((rest >= 0x0F800000 ? rest | 0x7F800000 : finite) | (half & 0x8000) << 16);
}

SPLITFUSE_INLINE Ints extend(const int8_t* source) {
  return __builtin_convertvector(load<Bytes>(source), Ints);
}

SPLITFUSE_INLINE void narrow(Float16* target, Floats value) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = Float16(value[lane]);
}

SPLITFUSE_TARGET_END
