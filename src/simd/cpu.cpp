#include "simd/cpu.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace splitfuse {

CpuFeatures detect_cpu() {
  CpuFeatures cpu;
#ifdef __x86_64__
  // Clang 14's builtin has no name for F16C.
  unsigned unused = 0;
  unsigned flags = 0;
  const bool f16c =
      __get_cpuid(1, &unused, &unused, &flags, &unused) != 0 && (flags & bit_F16C) != 0;
  __builtin_cpu_init();
  cpu.avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  cpu.avx512 = cpu.avx2 && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  cpu.avx512_bf16 =
      cpu.avx512 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16");
#endif
  return cpu;
}

}  // namespace splitfuse
