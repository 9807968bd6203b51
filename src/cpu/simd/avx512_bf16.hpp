#pragma once

// The bfloat16 dot product of the targets with AVX-512 BF16.

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "cpu/simd/avx512_pairs.hpp"
#include "cpu/simd/avx512_vnni.hpp"

SPLITFUSE_TARGET_BEGIN

/// sum + a.first * b.first + a.second * b.second in each lane, at the cost of one FMA.
SPLITFUSE_INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) {
  return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
}

/// Rounds two vectors to bfloat16. Taken as one, they are runs of `Run` lanes, and each even run is
/// paired with the next, lane by lane.
template <int Run>
SPLITFUSE_INLINE Floats round_to_pairs(Floats first, Floats second) {
  const Ints low = kIota + kIota / Run * Run;
  const auto order = as<__m512i>(low | (low + Run) << 16);
  return as<Floats>(
      _mm512_permutexvar_epi16(order, as<__m512i>(_mm512_cvtne2ps_pbh(second, first))));
}

SPLITFUSE_INLINE Floats add_pairs(Floats pairs, Floats sum) {
  return dot_pairs(pairs, as<Floats>(splat(0x3F803F80)), sum);
}

SPLITFUSE_TARGET_END
