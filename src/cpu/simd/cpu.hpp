#pragma once

// What a CPU and its operating system can run. The choice of a target follows from this alone.

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace splitfuse::detail {

struct Cpu {
  enum class Vendor : uint8_t { kOther, kIntel, kAmd, kApple };

  Vendor vendor = Vendor::kOther;
  uint32_t model = 0;   ///< On x86-64: the family and the model, as CPUID packs them.
  bool avx2 = false;    ///< With FMA and F16C.
  bool avx512 = false;  ///< F, BW, DQ and VL.
  bool vbmi = false;
  bool int8_dot = false;  ///< AVX-512 VNNI, or Arm's SDOT.
  bool bf16_dot = false;  ///< AVX-512 BF16, or Arm's BFDOT and BFMMLA.
  bool amx = false;       ///< For bfloat16 and int8.
  bool amx_is_granted = false;

  /// After Cooper Lake, Intel's bfloat16 dot product has half the rate of its float32 FMA. Apple's
  /// has 0.6 times that rate.
  [[nodiscard]] constexpr bool has_slow_bf16_dot() const {
    constexpr uint32_t kCooperLake = 0x5065;
    return vendor == Vendor::kApple || (vendor == Vendor::kIntel && model != kCooperLake);
  }

  [[nodiscard]] constexpr bool is_zen5_or_later() const {
    const uint32_t family = (model >> 4 & 0xF) + (model >> 16 & 0xFF);
    return vendor == Vendor::kAmd && family >= 0x1A;
  }
};

#if defined(__x86_64__)

/// By the feature bits, since __builtin_cpu_supports finds none for vendors but Intel and AMD.
inline Cpu detect_cpu() {
  struct Leaf {
    explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
      __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
    }
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  };
  const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  const Leaf basic(1);
  const Leaf extended(7);
  unsigned saved = 0;  // The kinds of register that the operating system saves.
  if (has(basic.ecx, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  Cpu cpu;
  if (Leaf(0).ebx == signature_INTEL_ebx) cpu.vendor = Cpu::Vendor::kIntel;
  if (Leaf(0).ebx == signature_AMD_ebx) cpu.vendor = Cpu::Vendor::kAmd;
  cpu.model = basic.eax >> 4;
  cpu.avx2 = has(saved, 0x06) && has(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
             has(extended.ebx, bit_AVX2);
  cpu.avx512 = cpu.avx2 && has(saved, 0xE0) &&
               has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  cpu.vbmi = cpu.avx512 && has(extended.ecx, bit_AVX512VBMI);
  cpu.int8_dot = cpu.avx512 && has(extended.ecx, bit_AVX512VNNI);
  cpu.bf16_dot = cpu.avx512 && extended.eax >= 1 && has(Leaf(7, 1).eax, bit_AVX512BF16);
  cpu.amx = has(saved, 3U << 17) && has(extended.edx, 1U << 22 | 1U << 24 | 1U << 25);
  return cpu;
}

#elif defined(__aarch64__)

inline Cpu detect_cpu() {
  constexpr uint64_t kApple = 0x61;
  uint64_t identity = 0;
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return {.vendor = (identity >> 24 & 0xFF) == kApple ? Cpu::Vendor::kApple : Cpu::Vendor::kOther,
          .int8_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .bf16_dot = (getauxval(AT_HWCAP2) >> 14 & 1) != 0};  // Older headers lack HWCAP2_BF16.
}

#else

inline Cpu detect_cpu() { return {}; }

#endif

/// A test that emulates instructions adds them here, before its first call into the library.
inline Cpu& this_cpu() {
  static Cpu cpu = detect_cpu();
  return cpu;
}

}  // namespace splitfuse::detail
