#pragma once

// What the machine can do at best, on the library's threads and with the instruction set in use.
// This serves `splitfuse bench`, and is no part of the public API.

#include <cstddef>
#include <cstdint>
#include <span>

namespace splitfuse {

/// Operations per second of float32 FMA or, with `pairs`, of products of bfloat16 or int16 pairs;
/// 0 if the kernels use neither. Takes a few milliseconds.
double measure_peak(bool pairs);

/// Bytes per second of reading `memory` once. Each thread reads `streams` sequences side by side,
/// and prefetches `prefetch_bytes` ahead in each unless that is 0.
double measure_bandwidth(std::span<const std::byte> memory, int streams, int64_t prefetch_bytes);

}  // namespace splitfuse
