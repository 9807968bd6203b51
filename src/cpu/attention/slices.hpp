#pragma once

#include <algorithm>

#include "cpu/attention/key_tile.hpp"

SPLITFUSE_TARGET_BEGIN

/// A few keys of one head, in any order.
struct Slice {
  static constexpr int kKeyStep = 16;
  static constexpr int kMaxKeys = 64;

  using Rows = const std::byte* [kMaxKeys];

  alignas(kCacheLine) Rows keys;
  Rows values;
  int32_t size;
  int32_t head;
};

/// Cuts a region into slices, for several heads. A core reads memory fastest from several places at
/// once, so the region is read as equal streams, which take turns key by key.
class Slices {
  /// Eight suit Ice Lake. Zen 5 reads its L3 cache a sixth faster with four.
  static constexpr int kStreams = Target::kSliceStreams;
  using ByStream = uintptr_t __attribute__((vector_size(kStreams * sizeof(uintptr_t))));

 public:
  /// Float32 sums of so many keys, added slice by slice, lose at most 8e-6.
  static constexpr int kMaxKeys = 128 * Slice::kKeyStep;

  /// Both sizes are positive multiples of `Slice::kKeyStep`. The region must not be listed.
  Slices(const Region& region, int num_heads, int slice_keys)
      : region_(region),
        keys_(region.source().keys),
        values_(region.source().values),
        slice_keys_(slice_keys),
        end_head_(region.head + num_heads),
        heads_take_turns_(keys_.has_heads_side_by_side()),
        head_(region.head) {}

  /// Gives the last one again at the end. The two before it stay as they are.
  SPLITFUSE_INLINE const Slice* next() {
    Slice* const slice = last_ == nullptr || last_ == &ring_[2] ? ring_ : last_ + 1;
    const bool has_head = last_ != nullptr && last_->head + 1 < end_head_;
    if (has_head && heads_take_turns_) {
      move_to_next_head(*last_, *slice);
    } else {
      if (done_ == region_.size()) {
        if (!has_head) return last_;
        ++head_;
        done_ = turn_at_ = 0;
      }
      take_keys(*slice);
    }
    return last_ = slice;
  }

 private:
  SPLITFUSE_INLINE void move_to_next_head(const Slice& from, Slice& to) const {
    const uintptr_t key_step = keys_.head_stride;
    const uintptr_t value_step = values_.head_stride;
    to.head = from.head + 1;
    to.size = from.size;
    for (int64_t key = 0, size = from.size; key < size; key += kStreams) {
      store(to.keys + key, load<ByStream>(from.keys + key) + key_step);
      store(to.values + key, load<ByStream>(from.values + key) + value_step);
    }
  }

  SPLITFUSE_INLINE void take_keys(Slice& slice) {
    const int size = std::min(slice_keys_, region_.size() - done_);
    const uintptr_t key_step = keys_.row_stride;
    const uintptr_t value_step = values_.row_stride;
    for (int key = 0; key < size;) {
      if (done_ == turn_at_) turn_pages();
      const int count = std::min(size - key, turn_at_ - done_);
      ByStream keys = next_keys_;
      ByStream values = next_values_;
      for (const int end = key + count; key < end; key += kStreams) {
        store(slice.keys + key, keys);
        store(slice.values + key, values);
        keys += key_step;
        values += value_step;
      }
      next_keys_ = keys;
      next_values_ = values;
      done_ += count;
    }
    slice.head = head_;
    slice.size = size;
  }

  /// Finds the streams' next rows, and when the first of them will leave its page.
  [[gnu::noinline]] void turn_pages() {
    const Segment& segment = *region_.segment;
    const int64_t length = region_.size() / kStreams;
    int64_t room = length - done_ / kStreams;
    ByStream keys{};
    ByStream values{};
    SPLITFUSE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      const auto [page, row] =
          segment.place_of(region_.keys.lo + stream * length + done_ / kStreams);
      keys[stream] = reinterpret_cast<uintptr_t>(keys_.at(page, head_, row));
      values[stream] = reinterpret_cast<uintptr_t>(values_.at(page, head_, row));
      room = std::min(room, segment.page_size - row);
    }
    next_keys_ = keys;
    next_values_ = values;
    turn_at_ = done_ + static_cast<int>(room) * kStreams;
  }

  Slice ring_[3];
  ByStream next_keys_{};
  ByStream next_values_{};
  Slice* last_ = nullptr;
  Region region_;
  const PagedRows& keys_;
  const PagedRows& values_;
  int slice_keys_;
  int end_head_;
  bool heads_take_turns_;  ///< At the same keys, where their rows lie side by side.
  int head_;
  int done_ = 0;  ///< Both count the keys of all streams.
  int turn_at_ = 0;
};

SPLITFUSE_TARGET_END
