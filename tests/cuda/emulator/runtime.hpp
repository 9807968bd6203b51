#pragma once

// The emulator's CUDA runtime: src/cuda/runtime.hpp and streams.hpp, and what only it can tell.
//
// Queued work runs as late as it may: only when the host waits for it, or for work that must follow
// it. Device memory starts as NaN, and only work on its own GPU can touch it.

#include <cstdint>

namespace splitfuse::emulator {

/// GPUs 0 and 1 are sound.
inline constexpr int kMisreadGpu = 2;  ///< Its tensor cores lay out their operands differently.
inline constexpr int kOldGpu = 3;      ///< Compute capability 7.5.
inline constexpr int kNumGpus = 4;

struct Counts {
  int64_t allocations = 0;
  int64_t frees = 0;
  int64_t executed = 0;  ///< Kernels, copies and clears.
};
Counts counts();

/// Allocations of more than this fail.
void limit_allocations(int64_t num_bytes);

}  // namespace splitfuse::emulator

/// From now on work runs when it is queued, for a host whose own work knows nothing of streams.
extern "C" void splitfuse_test_run_at_once();
/// That of the last kernel that was launched.
extern "C" void* splitfuse_test_last_stream();
