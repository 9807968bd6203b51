#pragma once

// What the machine can do at best, on the library's threads and with the instruction set in use.
// This serves `splitfuse bench`, and is no part of the public API.

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>

namespace splitfuse::detail {

/// One instruction set's loops for measuring the ceilings.
struct Probes {
  struct Multiply {
    float (*run)(int64_t steps, float factor);
    int64_t operations_per_step;  ///< 0 if there is no such instruction.
  };

  Multiply floats;
  Multiply pairs;
  /// Reads `streams` sequences that lie end to end, each a whole number of cache lines.
  using Read = uint32_t (*)(const std::byte* data, int64_t stream_bytes, int streams,
                            int64_t prefetch_bytes);
  Read read;
  Read read_prefetching_to_l1;
};

/// By the name of their target, which each adds as the program loads.
inline std::map<std::string_view, const Probes*>& probes_by_isa() {
  static std::map<std::string_view, const Probes*> all;
  return all;
}

/// Operations per second of float32 FMA or, with `pairs`, of products of bfloat16 or int16 pairs;
/// 0 if the kernels use neither. Takes a few milliseconds.
double measure_peak(bool pairs);

/// Bytes per second of reading `memory` once. Each thread reads `streams` sequences side by side,
/// and prefetches `prefetch_bytes` ahead in each unless that is 0, to the L2 cache or `to_l1`.
double measure_bandwidth(std::span<const std::byte> memory, int streams, int64_t prefetch_bytes,
                         bool to_l1);

}  // namespace splitfuse::detail
