#pragma once

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#include "cpu/simd/avx512.hpp"

struct splitfuse::detail::avx512::Target : XeonBase {
  static int preference(const Cpu& cpu) { return cpu.avx512 ? 30 : 0; }
};

SPLITFUSE_TARGET_BEGIN

SPLITFUSE_INLINE Ints dot_int16(Floats a, Floats b, Ints sum) {
  sum = as<Ints>(as<Bits>(sum) + as<Bits>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b))));
  asm("" : "+v"(sum));  // Compilers would regroup the additions, and run out of registers.
  return sum;
}

SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  const __m512i pairs = _mm512_maddubs_epi16(as<__m512i>(halves), as<__m512i>(splat(word)));
  return sum + as<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

SPLITFUSE_TARGET_END
