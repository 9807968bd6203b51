#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/buffer.hpp"
#include "kernel/key_tile.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// Fetches a tile in even portions while the one before it is multiplied.
class Prefetcher {
 public:
  /// `step` will be called about `num_steps` times.
  void start(const KeyTile& tile, int num_steps) {
    const KeySource& source = tile.source();
    tile_ = &tile;
    key_bytes_ = bytes_of(source.keys);
    rope_bytes_ = bytes_of(source.rope);
    value_bytes_ = source.values.data == source.keys.data ? 0 : bytes_of(source.values);
    key_ = 0;
    due_ = 0;
    per_step_ = (tile.size() << kFractionBits) / num_steps + 1;
  }

  SPLITFUSE_INLINE void step() {
    due_ += per_step_;
    for (const int end = std::min(due_ >> kFractionBits, tile_->size()); key_ < end; ++key_) {
      fetch(tile_->key_rows[key_], key_bytes_);
      fetch(tile_->value_rows[key_], value_bytes_);
      if (rope_bytes_ != 0) fetch(tile_->rope_rows[key_], rope_bytes_);
    }
  }

 private:
  static constexpr int kFractionBits = 16;

  static int64_t bytes_of(const Plane& plane) { return plane.dim * size_of(plane.dtype); }

  SPLITFUSE_INLINE static void fetch(const std::byte* row, int64_t num_bytes) {
    for (int64_t offset = 0; offset < num_bytes; offset += kCacheLine) {
      __builtin_prefetch(row + offset, 0, 2);
    }
  }

  const KeyTile* tile_ = nullptr;
  int64_t key_bytes_ = 0;
  int64_t rope_bytes_ = 0;
  int64_t value_bytes_ = 0;
  int key_ = 0;
  int due_ = 0;
  int per_step_ = 0;
};

SPLITFUSE_TARGET_END
