#pragma once

// Arm with bfloat16 and int8 dot products: Graviton 3 and later, Grace, Axion and Cobalt.
// Those are in assembly, since older Clang declares them only under a flag for the whole file.

#ifdef __clang__
#define SPLITFUSE_FEATURES "bf16,dotprod"
#else
#define SPLITFUSE_FEATURES "arch=armv8.2-a+bf16+dotprod"
#endif
#include "cpu/simd/neon.hpp"

struct splitfuse::detail::neon_bf16::Target : TargetBase {
  static constexpr bool kWasOnlyEmulated = true;
  static constexpr bool kBf16Dot = true, kBf16Squares = true, kSignedByteDot = true;
  static constexpr bool kSplitsBf16 = false;
  static int preference(const Cpu& cpu) {
    if (!cpu.int8_dot || !cpu.bf16_dot) return 0;
    return cpu.has_slow_bf16_dot() ? 15 : 30;
  }
};

SPLITFUSE_TARGET_BEGIN

// Pairs, as avx512_bf16.hpp describes them. These products round to odd.

SPLITFUSE_INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

SPLITFUSE_INLINE Floats add_pairs(Floats pairs, Floats sum) {
  return dot_pairs(pairs, as<Floats>(splat(0x3F803F80)), sum);
}

/// Each operand is two vectors of four numbers. Adds a0 b0, a0 b1, a1 b0 and a1 b1 to the lanes.
SPLITFUSE_INLINE Floats dot_square(Floats a, Floats b, Floats sum) {
  asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

template <int Run>
SPLITFUSE_INLINE Floats round_to_pairs(Floats first, Floats second) {
  uint16x8_t both;
  asm("bfcvtn %0.4h, %1.4s\n bfcvtn2 %0.8h, %2.4s" : "=&w"(both) : "w"(first), "w"(second));
  constexpr auto kLow = [](int lane) { return lane + lane / Run * Run; };
  return as<Floats>(__builtin_shufflevector(both, both, kLow(0), kLow(0) + Run, kLow(1),
                                            kLow(1) + Run, kLow(2), kLow(2) + Run, kLow(3),
                                            kLow(3) + Run));
}

SPLITFUSE_INLINE Floats pair_neighbours(Floats first, Floats second) {
  return as<Floats>(vuzp2q_u16(as<uint16x8_t>(first), as<uint16x8_t>(second)));
}

SPLITFUSE_INLINE Floats pair_lanes(Floats first, Floats second) {
  return as<Floats>(vtrn2q_u16(as<uint16x8_t>(first), as<uint16x8_t>(second)));
}

/// The first half of a vector. The rest is 0.
SPLITFUSE_INLINE Ints load_half(const void* source) {
  return as<Ints>(vcombine_u8(load<uint8x8_t>(source), uint8x8_t{}));
}

template <int Count>
SPLITFUSE_INLINE void load_pairs(const BFloat16* first, const BFloat16* second,
                                 Floats (&pairs)[Count]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index + 1 < Count; index += 2) {
    const auto a = load<uint16x8_t>(first + index * kLanes);
    const auto b = load<uint16x8_t>(second + index * kLanes);
    pairs[index] = as<Floats>(vzip1q_u16(a, b));
    pairs[index + 1] = as<Floats>(vzip2q_u16(a, b));
  }
  if constexpr (Count % 2 == 1) {
    constexpr int kLast = (Count - 1) * kLanes;
    pairs[Count - 1] = as<Floats>(vzip1q_u16(as<uint16x8_t>(load_half(first + kLast)),
                                             as<uint16x8_t>(load_half(second + kLast))));
  }
}

// Integers. Arm has no dot product of int16, so those enter as two bytes each.

/// sum + the four products of signed bytes in each lane.
SPLITFUSE_INLINE Ints dot_signed_bytes(Ints a, Ints b, Ints sum) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  return dot_signed_bytes(as<Ints>(halves), splat(word), sum);
}

/// The bytes of the first halves of two vectors, in turn.
SPLITFUSE_INLINE Ints zip_bytes(Ints first, Ints second) {
  return as<Ints>(vzip1q_u8(as<uint8x16_t>(first), as<uint8x16_t>(second)));
}

SPLITFUSE_INLINE Floats look_up_int8(Bits table, Bits indices) {
  return as<Floats>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(indices)));
}

SPLITFUSE_INLINE void pair_rows(Floats first, Floats second, Floats* halves) {
  halves[0] = as<Floats>(vzip1q_u16(as<uint16x8_t>(first), as<uint16x8_t>(second)));
  halves[1] = as<Floats>(vzip2q_u16(as<uint16x8_t>(first), as<uint16x8_t>(second)));
}

SPLITFUSE_INLINE Floats pair_int16(Floats first, Floats second) {
  return as<Floats>(vtrn1q_u16(as<uint16x8_t>(first), as<uint16x8_t>(second)));
}

SPLITFUSE_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }

SPLITFUSE_TARGET_END
