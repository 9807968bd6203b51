#pragma once

// What the targets with AVX-512 F, BW, DQ and VL have in common.

#include <immintrin.h>

#define SPLITFUSE_LANES 16
#include "cpu/simd/vectors.hpp"

SPLITFUSE_TARGET_BEGIN

/// Tuned on Zen 4.
struct Avx512Base : TargetBase {
  static constexpr bool kInt16Dot = true;
  static constexpr int kUnroll = 1;
  static constexpr int kSpareVectors = 2;
  static constexpr bool kSplitsBf16 = false, kPacksEarly = false, kFillsAccumulators = false;
  static constexpr bool kLongTiles = true, kPrefetchesInLoops = true;
  static constexpr int kPrefetchStreams = 1, kLongTileKeyBytes = 192;
};

/// Tuned on Ice Lake.
struct XeonBase : Avx512Base {
  static constexpr bool kSplitsBf16 = true, kConvertsInPassing = true, kDoublesSteps = true;
  static constexpr bool kPipelines = true, kProbesForLead = true, kFixesSmallDim = true;
  static constexpr bool kFetchesWholeTiles = true, kPromotesKeys = false;
  static constexpr int kPrefetchStreams = 4, kLongTileKeyBytes = 256, kLongestHitNanoseconds = 140;
};

inline constexpr int kAccumulators = 16;

inline constexpr Ints kIota = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

SPLITFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

/// GCC would compare and blend.
SPLITFUSE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

/// GCC's intrinsic would move the sums from register to register.
SPLITFUSE_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/// After a loop. What is done with its sums next would make GCC move them in every round.
SPLITFUSE_INLINE void settle(Floats& sum) { asm volatile("" : "+v"(sum)); }
SPLITFUSE_INLINE void settle(Ints& sum) { asm volatile("" : "+v"(sum)); }
template <class Sum, int Count>
SPLITFUSE_INLINE void settle(Sum (&sums)[Count]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) settle(sums[index]);
}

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

SPLITFUSE_INLINE Ints extend(const int8_t* source) {
  return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(source)));
}

SPLITFUSE_INLINE Halves extend_to_halves(const void* source) {
  return as<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(source)));
}

SPLITFUSE_INLINE void store_bytes(void* target, Ints numbers) {
  store(target, _mm512_cvtepi32_epi8(as<__m512i>(numbers)));
}

SPLITFUSE_INLINE Floats look_up(const float* table, Bits indices) {
  return _mm512_permutexvar_ps(as<__m512i>(indices), load(table));
}

SPLITFUSE_INLINE int store_chosen(int32_t* target, Ints numbers, Floats flags) {
  const __mmask16 chosen = _mm512_cmp_ps_mask(flags, Floats{}, _CMP_NEQ_UQ);
  store(target, _mm512_maskz_compress_epi32(chosen, as<__m512i>(numbers)));
  return __builtin_popcount(chosen);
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

/// False if any is NaN.
SPLITFUSE_INLINE bool all_below(Floats x, float limit) {
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_NLT_UQ) == 0;
}

SPLITFUSE_INLINE Floats fraction(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

SPLITFUSE_INLINE Floats scale_by_whole_part(Floats value, Floats x, float least) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(least), _CMP_NLT_UQ), value, x);
}

// Int16, as targets/avx2.hpp describes it. Each target has its own `dot_int16`.

SPLITFUSE_INLINE Ints widen_to_int16(const void* source) {
  return as<Ints>(_mm512_cvtepi8_epi16(load<__m256i>(source)));
}

SPLITFUSE_INLINE Bits load_quarter(const void* source) { return as<Bits>(load_quad(source)); }

SPLITFUSE_INLINE Floats look_up_int16(const int8_t* table, Bits indices) {
  using Words = int16_t __attribute__((vector_size(sizeof(Floats))));
  Words twice{};  // The instruction reads five bits. A constant table is folded.
  SPLITFUSE_UNROLL
  for (int index = 0; index < 32; ++index) twice[index] = table[index % 16];
  return as<Floats>(_mm512_permutexvar_epi16(as<__m512i>(indices), as<__m512i>(twice)));
}

SPLITFUSE_INLINE void pair_rows(Floats first, Floats second, Floats* halves) {
  halves[0] = as<Floats>(_mm512_unpacklo_epi16(as<__m512i>(first), as<__m512i>(second)));
  halves[1] = as<Floats>(_mm512_unpackhi_epi16(as<__m512i>(first), as<__m512i>(second)));
}

/// Pairs half a vector of int16 from each source, in order.
SPLITFUSE_INLINE Bits zip_int16(const void* first, const void* second) {
  const auto order = as<__m512i>(kIota | (kIota + 32) << 16);
  return as<Bits>(_mm512_permutex2var_epi16(load_halves(first), order, load_halves(second)));
}

SPLITFUSE_INLINE Floats pair_int16(Floats first, Floats second) {
  return as<Floats>(
      _mm512_mask_blend_epi16(0xAAAAAAAA, as<__m512i>(first), as<__m512i>(as<Bits>(second) << 16)));
}

SPLITFUSE_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

SPLITFUSE_TARGET_END
