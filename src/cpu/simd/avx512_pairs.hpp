#pragma once

// Makes pairs with AVX-512. A pair is two bfloat16 numbers in the place of one float.

#include "cpu/simd/avx512.hpp"

SPLITFUSE_TARGET_BEGIN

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

/// Each byte becomes the one of 128 that it names. In assembly, since it needs VBMI,
/// which is checked as the code runs.
SPLITFUSE_INLINE Ints pick_bytes(Ints first, Ints second, Ints indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(first), "v"(second));
  return indices;
}

/// Two vectors of pairs from one of bytes: from the first and the second half of each 16 of them.
SPLITFUSE_INLINE void look_up_pairs(const ByteTable& table, __m512i bytes, Floats* pairs) {
  const auto indices = as<Ints>(bytes);
  const Ints low = pick_bytes(load<Ints>(table.low), load<Ints>(table.low + 64), indices);
  const Ints high = pick_bytes(load<Ints>(table.high), load<Ints>(table.high + 64), indices) |
                    as<Ints>(as<Bits>(bytes) & 0x80808080);
  pairs[0] = as<Floats>(_mm512_unpacklo_epi8(as<__m512i>(low), as<__m512i>(high)));
  pairs[1] = as<Floats>(_mm512_unpackhi_epi8(as<__m512i>(low), as<__m512i>(high)));
}

SPLITFUSE_INLINE void look_up_neighbours(const ByteTable& table, const void* bytes, Floats* pairs) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  look_up_pairs(table, _mm512_permutexvar_epi64(order, load<__m512i>(bytes)), pairs);
}

/// Pairs two rows, channel by channel.
SPLITFUSE_INLINE void look_up_rows(const ByteTable& table, const void* first, const void* second,
                                   Floats* pairs) {
  // A word of the result takes two channels of each row.
  const Ints channel = kIota / 4 * 4 + kIota % 2 * 2 + kIota / 2 % 2 * 16;
  const Ints order = channel * 0x01010101 + 0x41014000;
  look_up_pairs(
      table,
      as<__m512i>(pick_bytes(as<Ints>(load_halves(first)), as<Ints>(load_halves(second)), order)),
      pairs);
}

SPLITFUSE_TARGET_END
