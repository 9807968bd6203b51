#pragma once

#include <cstddef>
#include <cstdint>

namespace splitfuse {

/// One instruction set's loops for measuring the ceilings.
struct Probes {
  struct Multiply {
    float (*run)(int64_t steps, float factor);
    int64_t operations_per_step;  ///< 0 if there is no such instruction.
  };

  Multiply floats;
  Multiply pairs;
  /// Reads `streams` sequences that lie end to end, each a whole number of cache lines.
  uint32_t (*read)(const std::byte* data, int64_t stream_bytes, int streams,
                   int64_t prefetch_bytes);
};

}  // namespace splitfuse
