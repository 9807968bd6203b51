#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace splitfuse {

/// What one attention kernel has done in this process.
struct KernelStats {
  /// Runs of a plan that used it. A mixed batch counts for each of its kernels.
  int64_t calls = 0;
  /// Query tokens.
  int64_t tokens = 0;
  /// Of the keys and values that each request could see, with their scales, once per call.
  int64_t bytes_read = 0;
  /// On the caller's clock. The kernels of a mixed batch share its time by their estimated costs.
  double seconds = 0;
  /// How many of the calls took a slow path, by the reason.
  std::map<std::string, int64_t, std::less<>> slow_paths;
};

/// By the kernel's name, since the process started or forked, or since `reset_stats`.
/// With SPLITFUSE_LOG=1 in the environment, the process prints them to stderr when it exits.
std::map<std::string, KernelStats, std::less<>> stats();
void reset_stats();

}  // namespace splitfuse
