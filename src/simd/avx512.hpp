#pragma once

// x86-64 with AVX-512 F, BW, DQ and VL, and optionally its bfloat16 dot products.

#include <immintrin.h>

#include <cstdint>

#include "simd/target.hpp"
#include "splitfuse/dtype.hpp"

SPLITFUSE_TARGET_BEGIN

inline constexpr int kAccumulators = 16;

inline constexpr Ints kIota = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

SPLITFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

SPLITFUSE_INLINE __m512i load_halves(const void* source) {
  return _mm512_castsi256_si512(load<__m256i>(source));
}

SPLITFUSE_INLINE Floats load_quad(const void* source) {
  return _mm512_broadcast_f32x4(load<__m128>(source));
}

SPLITFUSE_INLINE Floats widen(const BFloat16* source) {
  return as<Floats>(
      _mm512_maskz_permutexvar_epi16(0xAAAAAAAA, as<__m512i>(kIota << 16), load_halves(source)));
}

SPLITFUSE_INLINE Floats widen(const Float16* source) {
  return _mm512_cvtph_ps(load<__m256i>(source));
}

SPLITFUSE_INLINE Floats widen(const int8_t* source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(source)));
}

SPLITFUSE_INLINE void narrow(Float16* target, Floats value) {
  store(target, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

SPLITFUSE_INLINE __mmask64 first_bytes(int64_t count) {
  return count >= 64 ? ~__mmask64{0} : (__mmask64{1} << count) - 1;
}

SPLITFUSE_INLINE Floats load_first(const void* source, int64_t num_bytes) {
  return as<Floats>(_mm512_maskz_loadu_epi8(first_bytes(num_bytes), source));
}

SPLITFUSE_INLINE void store_first(void* target, Floats value, int64_t num_bytes) {
  _mm512_mask_storeu_epi8(target, first_bytes(num_bytes), as<__m512i>(value));
}

SPLITFUSE_INLINE Floats fraction(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

SPLITFUSE_INLINE Floats scale_by_whole_part(Floats value, Floats x, float least) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(least), _CMP_NLT_UQ), value, x);
}

#ifdef SPLITFUSE_TARGET_AVX512_BF16
// A pair is two bfloat16 numbers in the place of one float.
#define SPLITFUSE_HAS_PAIRS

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

/// Of floats that bfloat16 holds exactly: pairs of neighbours, from one vector and then the other.
SPLITFUSE_INLINE Floats pair_neighbours(Floats first, Floats second) {
  const auto order = as<__m512i>((4 * kIota + 1) | (4 * kIota + 3) << 16);
  return as<Floats>(_mm512_permutex2var_epi16(as<__m512i>(first), order, as<__m512i>(second)));
}

/// Each lane gets the 16-bit elements `low` and `high`, where those of `second` count from 32.
SPLITFUSE_INLINE Floats pick_halves(__m512i first, __m512i second, Ints low, Ints high) {
  return as<Floats>(_mm512_permutex2var_epi16(first, as<__m512i>(low | high << 16), second));
}

/// Pairs `Count` vectors of channels of two rows, channel by channel. Each two of them come
/// unzipped in runs of four, which spares a move across the register.
template <int Count>
SPLITFUSE_INLINE void load_pairs(const BFloat16* first, const BFloat16* second,
                                 Floats (&pairs)[Count]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index + 1 < Count; index += 2) {
    const auto a = load<__m512i>(first + index * kLanes);
    const auto b = load<__m512i>(second + index * kLanes);
    pairs[index] = as<Floats>(_mm512_unpacklo_epi16(a, b));
    pairs[index + 1] = as<Floats>(_mm512_unpackhi_epi16(a, b));
  }
  if constexpr (Count % 2 == 1) {
    constexpr int kLast = (Count - 1) * kLanes;
    pairs[Count - 1] =
        pick_halves(load_halves(first + kLast), load_halves(second + kLast), kIota, kIota + 32);
  }
}

/// The same, all in order.
template <int Count>
SPLITFUSE_INLINE void load_pairs(const int8_t* first, const int8_t* second,
                                 Floats (&pairs)[Count]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) {
    pairs[index] =
        pick_halves(as<__m512i>(widen(first + index * kLanes)),
                    as<__m512i>(widen(second + index * kLanes)), 2 * kIota + 1, 2 * kIota + 33);
  }
}
#endif

SPLITFUSE_TARGET_END
