#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include "cpu/attention/key_tile.hpp"

SPLITFUSE_TARGET_BEGIN

/// Times a few reads at once, to tell the CPU's caches from memory. One would not do, as the L3
/// cache keeps some lines of anything. No result may depend on the answer.
inline bool seems_cached(const Region& region) {
  using Clock = std::chrono::steady_clock;
  // On Zen 5, hits take 35 to 60 ns and misses over 120. On Ice Lake, hits take up to 130 in 4 KB
  // pages, and most misses over 150.
  constexpr std::chrono::nanoseconds kLongestHit{Target::kLongestHitNanoseconds};
  const auto value_at = [&](int quarter) -> const volatile std::byte* {
    // The CPU may have fetched the start of a page when it read the page before.
    const auto [page, row] =
        region.segment->place_of(region.keys.lo + region.size() / 4 * quarter + 11);
    return region.source().values.at(page, region.head, row);
  };
  const std::array values{value_at(1), value_at(2), value_at(3)};
  const Clock::time_point start = Clock::now();
  for (const volatile std::byte* value : values) [[maybe_unused]] const std::byte first = *value;
  return Clock::now() - start < kLongestHit;
}

/// How a region is cut into slices, and in what order those are read. Only the size of a slice
/// changes the rounding, so it follows from the size of a key alone.
struct SliceSizes {
  static constexpr int kLeastKeys = 16;
  static constexpr int kMostKeys = 64;
  static constexpr int kLongestBatch = Target::kLongSlices ? 8 : 1;

  // These count keys.
  int slice = kMostKeys;
  int keys_ahead;         ///< The lead of the prefetches.
  int values_ahead;       ///< From `keys_ahead` to `slice`.
  int piece = kMostKeys;  ///< The passes over the values end so many before they go on.
  // And these slices.
  int batch = 1;  ///< All their keys are read, and then all their values.
  int heads = 1;  ///< Those of so many heads take turns piece by piece.
  bool is_cached = false;
  bool across_heads = false;  ///< Whether the prefetches take whole tokens.

  static SliceSizes of(const Region& region, int num_heads, int block_width) {
    const auto keys_in = [&](uint64_t num_bytes) {
      const auto keys = std::bit_floor(num_bytes / region.source().bytes_per_key());
      return std::clamp(static_cast<int>(keys), Target::kSliceStreams, kMostKeys);
    };
    const int far = keys_in(Target::kBytesAhead);
    // Beside few keys, the clock would show.
    const bool may_probe = !region.is_listed() && region.size() >= 4 * kMostKeys;
    if (!Target::kLongSlices) {
      // A slice is as long as the prefetches' lead, so that two fit the L1 cache.
      const int size = std::max(far, kLeastKeys);
      // In tokens-first pages, a head's own rows are short pieces of memory. On Zen 3, fetching
      // whole tokens gains a fifth with eight heads, and pays from three on.
      const bool across = Target::kFetchesAcrossHeads && num_heads > 2 &&
                          region.source().keys.has_heads_side_by_side();
      int lead = across ? size : far;
      // On Ice Lake, a row of each stream is up to 8% faster for cached keys, and a tenth slower
      // from memory.
      if (Target::kProbesForLead && may_probe)
        lead = seems_cached(region) ? Target::kSliceStreams : size;
      return {.slice = size, .keys_ahead = lead, .values_ahead = lead, .across_heads = across};
    }

    // The rest is for Zen 5.
    const SliceSizes scattered{.keys_ahead = far, .values_ahead = kMostKeys};
    if (!may_probe) return scattered;
    if (seems_cached(region)) {
      const int near = keys_in(Target::kBytesAhead / 8);  // The far lead would cost up to a fifth.
      return {.keys_ahead = near, .values_ahead = near, .is_cached = true};
    }

    // Memory delivers fastest to streams that go on in address order, with a short lead.
    const PagedRows& keys = region.source().keys;
    if (keys.row_stride == keys.row_bytes) {
      const int piece = keys_in(Target::kBytesAhead / 2);
      const int lead = std::min(piece * 3 / 2, kMostKeys);
      return {.keys_ahead = lead, .values_ahead = lead, .piece = piece, .batch = kLongestBatch};
    }
    // In tokens-first pages that order goes across the heads, in pieces that cost arithmetic. They
    // pay for few rows, where the item's heads lie in long stretches.
    constexpr int64_t kLeastStretch = 2048;
    if (!keys.has_heads_side_by_side() || block_width > 4 ||
        num_heads * keys.row_bytes < std::min(keys.row_stride, kLeastStretch))
      return scattered;
    const int piece = std::max(keys_in(Target::kBytesAhead / 8), kLanes / block_width);
    const int lead = std::max(keys_in(Target::kBytesAhead / num_heads), piece);
    return {.keys_ahead = lead,
            .values_ahead = lead,
            .piece = piece,
            .batch = kLongestBatch / num_heads * num_heads,
            .heads = num_heads};
  }
};

SPLITFUSE_TARGET_END
