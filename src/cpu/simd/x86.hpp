#pragma once

// What an x86-64 CPU and its operating system can run. It goes by the feature bits, since
// __builtin_cpu_supports finds none for vendors other than Intel and AMD.

#include <cpuid.h>

namespace splitfuse::detail::x86 {

struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

inline bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

/// Whether the operating system saves these kinds of register.
inline bool saves(unsigned registers) {
  unsigned saved = 0;
  if (has(Leaf(1).ecx, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return has(saved, registers);
}

inline bool has_avx2() {
  return saves(0x06) && has(Leaf(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has(Leaf(7).ebx, bit_AVX2);
}

inline bool has_avx512() {
  return has_avx2() && saves(0xE6) &&
         has(Leaf(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

/// After Cooper Lake, Intel's bfloat16 dot product has half the rate of its float32 FMA.
/// `signature` holds the family and the model.
inline bool has_slow_bf16_dot(unsigned vendor = Leaf(0).ebx, unsigned signature = Leaf(1).eax) {
  constexpr unsigned kCooperLake = 0x5065;
  return vendor == signature_INTEL_ebx && signature >> 4 != kCooperLake;
}

}  // namespace splitfuse::detail::x86
