#pragma once

// What the targets for 64-bit Arm have in common.

#include <arm_neon.h>

#define SPLITFUSE_LANES 4
#include "cpu/simd/generic.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kAccumulators = 16;

SPLITFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

SPLITFUSE_INLINE Floats load_quad(const void* source) { return load(source); }

SPLITFUSE_INLINE Floats widen(const BFloat16* source) {
  return as<Floats>(vshll_n_u16(load<uint16x4_t>(source), 16));
}

SPLITFUSE_INLINE Floats widen(const Float16* source) {
  return vcvt_f32_f16(load<float16x4_t>(source));
}

SPLITFUSE_INLINE Ints extend(const int8_t* source) {
  return as<Ints>(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(source))))));
}

SPLITFUSE_INLINE void narrow(Float16* target, Floats value) { store(target, vcvt_f16_f32(value)); }

SPLITFUSE_TARGET_END
