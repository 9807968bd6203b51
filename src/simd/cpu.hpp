#pragma once

namespace splitfuse {

/// What this CPU and its operating system can run, beyond the architecture's baseline.
struct CpuFeatures {
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
  bool is_intel = false;
  unsigned family = 0;
  unsigned model = 0;

  /// From Sapphire Rapids on, Intel's bfloat16 dot product has half the rate of its float32 FMA.
  [[nodiscard]] bool has_slow_bf16_dot() const {
    constexpr unsigned kCooperLake = 0x55;
    return is_intel && !(family == 6 && model == kCooperLake);
  }
};

CpuFeatures detect_cpu();

}  // namespace splitfuse
