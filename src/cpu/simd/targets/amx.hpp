#pragma once

// Xeons from Sapphire Rapids on. Many rows are multiplied in tile registers. Vectors multiply
// floats, since the bfloat16 dot product of these CPUs is slower.

#include <sys/syscall.h>
#include <unistd.h>

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "cpu/simd/avx512_pairs.hpp"
#include "cpu/simd/avx512_vnni.hpp"

struct splitfuse::detail::amx::Target : XeonBase {
  static constexpr bool kWasOnlyEmulated = true;
  static constexpr bool kAmx = true, kByteDot = true, kByteTables = true;
  static int preference(const Cpu& cpu) { return cpu.amx && cpu.int8_dot ? 50 : 0; }

  /// The permission holds for all threads, and survives a fork. It also makes signal frames 8 KiB
  /// larger, so it is asked for only when this target is chosen.
  static const char* enable() {
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    if (this_cpu().amx_is_granted || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0)
      return nullptr;
    return "Linux refused the tile registers (it does before 5.16, in some sandboxes, and if a "
           "thread has a small signal stack)";
  }
};

SPLITFUSE_TARGET_BEGIN

/// Adds half a step of bfloat16, so that dropping the low bits rounds. NaN stays NaN.
SPLITFUSE_INLINE __m512i with_half_step(Floats x) {
  return as<__m512i>(fma(as<Floats>(as<Bits>(x) & 0xFF800000), splat(0x1p-8F), x));
}

/// Needs no AVX-512 BF16, so the tests' emulator runs on more CPUs.
template <int Run>
SPLITFUSE_INLINE Floats round_to_pairs(Floats first, Floats second) {
  static_assert(Run == kLanes);
  const auto high_halves = as<__m512i>(0x0302 + (kIota & 3) * 0x0404);
  return as<Floats>(_mm512_mask_shuffle_epi8(with_half_step(second), 0x3333333333333333,
                                             with_half_step(first), high_halves));
}

SPLITFUSE_INLINE Floats add_pairs(Floats pairs, Floats sum) {
  return sum + (as<Floats>(as<Bits>(pairs) << 16) + as<Floats>(as<Bits>(pairs) & 0xFFFF0000));
}

// The tile registers. GCC 12's intrinsics do not declare all the memory that they read, and it
// then drops the stores that fill their buffers.

SPLITFUSE_INLINE void save_tile_shapes(void* shapes) {
  asm volatile("sttilecfg (%0)" : : "r"(shapes) : "memory");
}

SPLITFUSE_INLINE void load_tile_shapes(const void* shapes) {
  asm volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory");
}

SPLITFUSE_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
SPLITFUSE_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

/// Its 16 lines lie `stride` words apart. With `Once`, they displace little from the L1 cache.
template <int Tile, bool Once>
SPLITFUSE_INLINE void load_tile(const float* source, int64_t stride) {
  if constexpr (Once) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(stride), "i"(Tile)
                 : "memory");
  } else {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(stride), "i"(Tile) : "memory");
  }
}

template <int Tile>
SPLITFUSE_INLINE void store_tile(void* target, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
}

/// Sum[i][j] += the dot products of the words A[i][k] and B[k][j], over all k.
template <Operands Kind, int Sum, int A, int B>
SPLITFUSE_INLINE void multiply_tiles() {
  if constexpr (Kind == Operands::kBFloat16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  } else if constexpr (Kind == Operands::kUnsignedAndSignedBytes) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(A), "i"(B));
  }
}

SPLITFUSE_TARGET_END
