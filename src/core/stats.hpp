#pragma once

// The writing side of `stats()`. It takes no lock and allocates nothing.

#include <array>
#include <chrono>
#include <cstdint>

namespace splitfuse::detail {

/// How some requests were served. Both texts are string literals.
struct Path {
  const char* kernel = nullptr;
  const char* slow_reason = nullptr;  ///< Null at full speed.
};

/// Collects one call's work by kernel, and adds it to the process's counters.
class CallStats {
 public:
  /// `cost` is an estimate in any unit.
  void add(Path path, int64_t tokens, int64_t bytes_read, double cost);
  void record(std::chrono::nanoseconds time) const;

 private:
  static constexpr int kMaxKernels = 8;

  struct Share {
    Path path;
    int64_t tokens;
    int64_t bytes_read;
    double cost;
  };

  std::array<Share, kMaxKernels> shares_;
  int num_shares_ = 0;
  double cost_ = 0;
};

/// Prints the counters if SPLITFUSE_LOG asks for it, once. The library does so when the process
/// exits, so this is for a process that is about to end without running its exit handlers.
void log_stats();

}  // namespace splitfuse::detail
