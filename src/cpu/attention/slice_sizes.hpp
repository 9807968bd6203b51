#pragma once

#include <algorithm>
#include <bit>
#include <chrono>

#include "cpu/attention/key_tile.hpp"

SPLITFUSE_TARGET_BEGIN

/// Times one read, to tell the CPU's caches from memory. No result may depend on the answer.
inline bool seems_cached(const Region& region) {
  using Clock = std::chrono::steady_clock;
  constexpr int kLeastKeys = 256;                      // Beside fewer, the clock would show.
  constexpr std::chrono::nanoseconds kLongestHit{90};  // Hits take about 35, and misses over 130.
  if (region.size() < kLeastKeys || region.is_listed()) return false;
  // The CPU may have fetched the start of a page when it read the page before.
  const int32_t key = region.keys.lo + region.size() / 2 + 11;
  const auto [page, row] = region.segment->place_of(key);
  const volatile std::byte* const value = region.source().values.at(page, region.head, row);
  const Clock::time_point start = Clock::now();
  [[maybe_unused]] const std::byte first = *value;
  return Clock::now() - start < kLongestHit;
}

/// How a region is cut into slices, and how far ahead they are prefetched. All count keys.
struct SliceSizes {
  static constexpr int kLeastKeys = 16;
  static constexpr int kMostKeys = 64;

  int slice;  ///< Only this changes the rounding, so it follows from the size of a key alone.
  int keys_ahead;
  int values_ahead;  ///< From `keys_ahead` to `slice`.
  /// Whether values are fetched row by row, though their passes each take only some channels.
  bool fetches_whole_rows;

  static SliceSizes of(const Region& region) {
    const auto keys_in = [&](uint64_t num_bytes) {
      const auto keys = std::bit_floor(num_bytes / region.source().bytes_per_key());
      return std::clamp(static_cast<int>(keys), Target::kSliceStreams, kMostKeys);
    };
    const int far = keys_in(Target::kBytesAhead);
    // On a Xeon a slice is as long as the prefetches' lead, so that two fit the L1 cache.
    if (!Target::kLongSlices) return {std::max(far, kLeastKeys), far, far, false};
    if (!seems_cached(region)) return {kMostKeys, far, kMostKeys, true};
    // For keys in the L3 cache, that lead would cost Zen 5 up to a fifth.
    const int near = keys_in(Target::kBytesAhead / 8);
    return {kMostKeys, near, near, false};
  }
};

SPLITFUSE_TARGET_END
