#include "simd/cpu.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace splitfuse {

#ifdef __x86_64__
namespace {

struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

/// The registers that the operating system saves.
unsigned saved_registers() {
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

}  // namespace

// By the feature bits: __builtin_cpu_supports finds none for vendors other than Intel and AMD.
CpuFeatures detect_cpu() {
  constexpr unsigned kYmm = 0x06;
  constexpr unsigned kZmm = 0xE6;
  const Leaf basic(1);
  const Leaf extended(7);
  const unsigned saved = has(basic.ecx, bit_OSXSAVE) ? saved_registers() : 0;
  CpuFeatures cpu;
  cpu.avx2 = has(saved, kYmm) && has(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
             has(extended.ebx, bit_AVX2);
  cpu.avx512 = cpu.avx2 && has(saved, kZmm) &&
               has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  cpu.avx512_bf16 = cpu.avx512 && has(extended.ecx, bit_AVX512VNNI) && extended.eax >= 1 &&
                    has(Leaf(7, 1).eax, bit_AVX512BF16);
  cpu.is_intel = Leaf(0).ebx == signature_INTEL_ebx;
  cpu.family = (basic.eax >> 8 & 0xF) + (basic.eax >> 20 & 0xFF);
  cpu.model = (basic.eax >> 4 & 0xF) | (basic.eax >> 12 & 0xF0);
  return cpu;
}
#else
CpuFeatures detect_cpu() { return {}; }
#endif

}  // namespace splitfuse
