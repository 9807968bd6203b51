#pragma once

#include <cstdint>

/// The largest sizes that the library accepts. Anything beyond them is refused with an `Error`.
namespace splitfuse::limits {

inline constexpr int64_t kMaxHeadDim = 1024;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxRequests = int64_t{1} << 24;
/// Query tokens in one step.
inline constexpr int64_t kMaxTokens = int64_t{1} << 28;
/// Keys of one request, and the magnitude of a position. Differences of positions fit 32 bits.
inline constexpr int64_t kMaxLength = int64_t{1} << 29;
inline constexpr int64_t kMaxPages = (int64_t{1} << 31) - 1;
/// Taps of the convolution over tokens.
inline constexpr int64_t kMaxConvWidth = 64;
inline constexpr int kMaxThreads = 4096;

}  // namespace splitfuse::limits
