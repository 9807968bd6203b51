#pragma once

// x86-64 with AVX2, FMA and F16C.

#include <immintrin.h>

#define SPLITFUSE_FEATURES "avx2,fma,f16c"
#define SPLITFUSE_LANES 8
#include "cpu/simd/generic.hpp"

struct splitfuse::detail::avx2::Target : TargetBase {
  static constexpr bool kInt16Dot = true, kInt16Matrix = true;
  static constexpr bool kPipelines = true, kFetchesAcrossHeads = true;
  static constexpr int kBytesAhead = 8 << 10;
  static int preference(const Cpu& cpu) { return cpu.avx2 ? 20 : 0; }
};

SPLITFUSE_TARGET_BEGIN

inline constexpr int kAccumulators = 8;

SPLITFUSE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

/// GCC would compare and blend.
SPLITFUSE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

/// False if any is NaN.
SPLITFUSE_INLINE bool all_below(Floats x, float limit) {
  return _mm256_movemask_ps(_mm256_cmp_ps(x, splat(limit), _CMP_NLT_UQ)) == 0;
}

SPLITFUSE_INLINE Floats fraction(Floats x) { return x - _mm256_floor_ps(x); }

/// Adds to the exponent. Where x is NaN that adds 0, so NaN stays.
SPLITFUSE_INLINE Floats scale_by_whole_part(Floats value, Floats x, float least) {
  const Bits power = as<Bits>(_mm256_cvtps_epi32(_mm256_floor_ps(x))) << 23;
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(least), _CMP_LT_OQ),
                          as<Floats>(as<Bits>(value) + power));
}

/// `fma` for a running sum. GCC would move it from register to register in an unrolled loop.
SPLITFUSE_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

/// After a loop. What is done with its sums next would make GCC move them in every round.
SPLITFUSE_INLINE void settle(Floats& sum) { asm volatile("" : "+x"(sum)); }
SPLITFUSE_INLINE void settle(Ints& sum) { asm volatile("" : "+x"(sum)); }
template <class Sum, int Count>
SPLITFUSE_INLINE void settle(Sum (&sums)[Count]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) settle(sums[index]);
}

/// GCC would load it for each use, and AVX2 has no loads to spare.
SPLITFUSE_INLINE Floats load_once(const float* source) {
  Floats value = load(source);
  asm("" : "+x"(value));
  return value;
}

SPLITFUSE_INLINE Floats load_quad(const void* source) {
  return as<Floats>(_mm256_broadcastsi128_si256(load<__m128i>(source)));
}

/// The load fills both halves of the register, so one byte shuffle does the rest.
SPLITFUSE_INLINE Floats widen(const BFloat16* source) {
  const Bits order = {0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                      0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF};
  return as<Floats>(_mm256_shuffle_epi8(as<__m256i>(load_quad(source)), as<__m256i>(order)));
}

SPLITFUSE_INLINE Floats widen(const Float16* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}

SPLITFUSE_INLINE Ints extend(const int8_t* source) {
  return as<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}

SPLITFUSE_INLINE Halves extend_to_halves(const void* source) {
  return as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
}

SPLITFUSE_INLINE Floats look_up(const float* table, Bits indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), as<__m256i>(indices)),
                          _mm256_permutevar8x32_ps(load(table + 8), as<__m256i>(indices)),
                          as<Floats>(indices << 28));
}

SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  const __m256i pairs = _mm256_maddubs_epi16(as<__m256i>(halves), as<__m256i>(splat(word)));
  return sum + as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

SPLITFUSE_INLINE void narrow(Float16* target, Floats value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// Two int16 numbers in the place of one float. Their products are worth having where there are no
// bfloat16 ones, and integer additions do not compete with them for the multipliers.

/// sum + a.first * b.first + a.second * b.second in each lane.
SPLITFUSE_INLINE Ints dot_int16(Floats a, Floats b, Ints sum) {
  sum = as<Ints>(as<Bits>(sum) + as<Bits>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))));
  asm("" : "+x"(sum));  // Compilers would regroup the additions, and run out of registers.
  return sum;
}

/// Two vectors' worth of int8, as pairs of neighbours.
SPLITFUSE_INLINE Ints widen_to_int16(const void* source) {
  return as<Ints>(_mm256_cvtepi8_epi16(load<__m128i>(source)));
}

/// A quarter of a vector, repeated across it.
SPLITFUSE_INLINE Bits load_quarter(const void* source) {
  return as<Bits>(_mm256_set1_epi64x(load<int64_t>(source)));
}

/// For the same 16 bytes in both halves. The first half looks up their low four bits, and the
/// second their high ones.
SPLITFUSE_INLINE Floats look_up_nibbles(const int8_t* table, Bits packed) {
  const Bits indices = packed >> Bits{0, 0, 0, 0, 4, 4, 4, 4} & 0x0F0F0F0F;
  return as<Floats>(_mm256_shuffle_epi8(as<__m256i>(load_quad(table)), as<__m256i>(indices)));
}

/// The first or the last eight int8 of each half, as int16.
SPLITFUSE_INLINE Floats widen_in_halves(Floats bytes, bool last) {
  const auto both = as<__m256i>(bytes);
  return as<Floats>(_mm256_srai_epi16(
      last ? _mm256_unpackhi_epi8(both, both) : _mm256_unpacklo_epi8(both, both), 8));
}

/// Pairs two vectors of int16, channel by channel. Each half takes every other four of those.
SPLITFUSE_INLINE void pair_rows(Floats first, Floats second, Floats* halves) {
  halves[0] = as<Floats>(_mm256_unpacklo_epi16(as<__m256i>(first), as<__m256i>(second)));
  halves[1] = as<Floats>(_mm256_unpackhi_epi16(as<__m256i>(first), as<__m256i>(second)));
}

/// Pairs the low halves of two vectors' words, lane by lane.
SPLITFUSE_INLINE Floats pair_int16(Floats first, Floats second) {
  return as<Floats>(
      _mm256_blend_epi16(as<__m256i>(first), _mm256_slli_epi32(as<__m256i>(second), 16), 0xAA));
}

SPLITFUSE_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

SPLITFUSE_TARGET_END
