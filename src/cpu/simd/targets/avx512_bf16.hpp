#pragma once

#include "cpu/simd/x86.hpp"

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "cpu/simd/avx512.hpp"

struct splitfuse::detail::avx512_bf16::Target : Avx512Base {
  static constexpr bool kBf16Dot = true;
  static int preference() {
    const x86::Leaf features(7);
    const bool can_run = x86::has_avx512() && x86::has(features.ecx, bit_AVX512VNNI) &&
                         features.eax >= 1 && x86::has(x86::Leaf(7, 1).eax, bit_AVX512BF16);
    return can_run ? (x86::has_slow_bf16_dot() ? 25 : 40) : 0;
  }
};

SPLITFUSE_TARGET_BEGIN

// A pair is two bfloat16 numbers in the place of one float.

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
        pick_halves(as<__m512i>(__builtin_convertvector(extend(first + index * kLanes), Floats)),
                    as<__m512i>(__builtin_convertvector(extend(second + index * kLanes), Floats)),
                    2 * kIota + 1, 2 * kIota + 33);
  }
}

SPLITFUSE_TARGET_END
