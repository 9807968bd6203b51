#pragma once

namespace splitfuse {

/// What this CPU and its operating system can run, beyond the architecture's baseline.
struct CpuFeatures {
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
};

CpuFeatures detect_cpu();

}  // namespace splitfuse
