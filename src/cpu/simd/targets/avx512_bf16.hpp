#pragma once

#include "cpu/simd/x86.hpp"

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "cpu/simd/avx512.hpp"

struct splitfuse::detail::avx512_bf16::Target : Avx512Base {
  static constexpr bool kBf16Dot = true, kByteDot = true;
  static int preference() {
    const x86::Leaf features(7);
    const bool can_run = x86::has_avx512() && x86::has(features.ecx, bit_AVX512VNNI) &&
                         features.eax >= 1 && x86::has(x86::Leaf(7, 1).eax, bit_AVX512BF16);
    return can_run ? (x86::has_slow_bf16_dot() ? 25 : 40) : 0;
  }
  /// All but Cooper Lake.
  static bool looks_up_bytes() {
    static const bool has_vbmi = x86::has(x86::Leaf(7).ecx, bit_AVX512VBMI);
    return has_vbmi;
  }
};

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

/// Each byte, from 0 to 15, becomes that one of the 16 that `table` repeats.
SPLITFUSE_INLINE Floats look_up_int8(Bits table, Bits indices) {
  return as<Floats>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
}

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

/// Of floats that bfloat16 holds exactly: pairs them lane by lane.
SPLITFUSE_INLINE Floats pair_lanes(Floats first, Floats second) {
  return pick_halves(as<__m512i>(first), as<__m512i>(second), 2 * kIota + 1, 2 * kIota + 33);
}

/// Each byte becomes the one of 128 that it names. In assembly, since the target does not need
/// VBMI.
SPLITFUSE_INLINE Ints pick_bytes(Ints first, Ints second, Ints indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(first), "v"(second));
  return indices;
}

/// Two vectors of pairs from one of bytes. Lane i pairs the bytes i * Step and i * Step + Apart.
template <int Step, int Apart>
SPLITFUSE_INLINE void look_up_pairs(const ByteTable& table, Ints bytes, Floats* pairs) {
  const Ints low = pick_bytes(load<Ints>(table.low), load<Ints>(table.low + 64), bytes);
  const Ints high = pick_bytes(load<Ints>(table.high), load<Ints>(table.high + 64), bytes) |
                    as<Ints>(as<Bits>(bytes) & 0x80808080);
  SPLITFUSE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Ints first = (kIota + half * kLanes) * Step;
    const Ints order = first * 0x01010101 + (0x40004000 + Apart * 0x01010000);
    pairs[half] = as<Floats>(pick_bytes(low, high, order));
  }
}

SPLITFUSE_INLINE void look_up_neighbours(const ByteTable& table, const void* bytes, Floats* pairs) {
  look_up_pairs<2, 1>(table, load<Ints>(bytes), pairs);
}

/// Pairs two rows, channel by channel.
SPLITFUSE_INLINE void look_up_rows(const ByteTable& table, const void* first, const void* second,
                                   Floats* pairs) {
  look_up_pairs<1, 32>(
      table, as<Ints>(_mm512_inserti64x4(load_halves(first), load<__m256i>(second), 1)), pairs);
}

SPLITFUSE_TARGET_END
