#pragma once

// The integer dot products of the targets with AVX-512 VNNI.

#include "cpu/simd/avx512.hpp"

SPLITFUSE_TARGET_BEGIN

/// GCC's intrinsic would copy the sum to another register and back.
SPLITFUSE_INLINE Ints dot_int16(Floats a, Floats b, Ints sum) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/// sum + the four products of a's unsigned bytes and b's signed ones, in each lane.
SPLITFUSE_INLINE Ints dot_bytes(Floats a, Floats b, Ints sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  return dot_bytes(as<Floats>(halves), as<Floats>(splat(word)), sum);
}

/// Half a vector of bytes, or a quarter and then zeros, each widened to 16 bits.
template <bool Whole>
SPLITFUSE_INLINE Bits spread_bytes(const void* source) {
  return as<Bits>(_mm512_cvtepu8_epi16(Whole ? load<__m256i>(source)
                                             : _mm256_zextsi128_si256(load<__m128i>(source))));
}

/// Each byte, from 0 to 15, becomes that one of the 16 that `table` repeats.
SPLITFUSE_INLINE Floats look_up_int8(Bits table, Bits indices) {
  return as<Floats>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
}

SPLITFUSE_TARGET_END
