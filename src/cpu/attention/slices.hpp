#pragma once

#include <algorithm>
#include <utility>

#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/slice_sizes.hpp"

SPLITFUSE_TARGET_BEGIN

/// A few keys of one head.
struct Slice {
  static constexpr int kKeyStep = SliceSizes::kLeastKeys;
  static constexpr int kMaxKeys = SliceSizes::kMostKeys;

  /// Its own rows, and then the first of a later slice, to prefetch.
  using Rows = const std::byte * [2 * kMaxKeys];

  alignas(kCacheLine) Rows keys;
  Rows values;
  int32_t size;  ///< A multiple of `kKeyStep`, with rows of zeros if need be.
  int32_t head;
  KeyRange in_order;  ///< Its keys, or empty if they come from several streams.
};

/// Cuts a region into slices, for several heads. A core reads memory fastest from several places at
/// once, so most of the region is read as equal streams, which take turns key by key. The rest
/// follows in order, as do the keys of a list.
class Slices {
 public:
  /// Eight suit Ice Lake, and four Zen 3. Zen 5 reads its L3 cache a sixth faster with four.
  static constexpr int kStreams = Target::kSliceStreams;
  /// Float32 sums of so many keys, added slice by slice, lose at most 8e-6.
  static constexpr int kMaxKeys = 128 * Slice::kKeyStep;

  /// How many of a region's first keys go in streams. Only those below `end` may go out of order.
  static int count_streamed(const Region& region, int32_t end) {
    return region.is_listed() ? 0 : (region.keys & KeyRange{0, end}).size() & -kStreamedStep;
  }

  /// The region must not be empty.
  Slices(const Region& region, int num_streamed, int num_heads, SliceSizes sizes)
      : ring_end_(ring_ + std::max(sizes.batch + sizes.heads, 3)),
        region_(region),
        keys_(region.source().keys),
        values_(region.source().values),
        sizes_(sizes),
        streamed_(num_streamed),
        end_head_(region.head + num_heads),
        heads_take_turns_(sizes.heads > 1 ||
                          keys_.head_stride <= sizes.slice / kStreams * keys_.row_stride),
        head_(region.head) {}

  /// Null at the end. A slice knows what to prefetch once `sizes.heads` more have been asked for.
  /// Those and a batch before them stay as they are, and never fewer than three slices.
  SPLITFUSE_INLINE const Slice* next() {
    Slice* const slice = last_ == nullptr ? ring_ : after(last_);
    const bool has_head = last_ != nullptr && last_->head + 1 < end_head_;
    if (has_head && heads_take_turns_) {
      move_to_next_head(*last_, *slice);
    } else {
      if (done_ == region_.size()) {
        if (!has_head) {
          while (num_open_ != 0) complete_with(*open_);
          return nullptr;
        }
        ++head_;
        done_ = turn_at_ = 0;
      }
      done_ < streamed_ ? take_from_streams(*slice) : take_in_order(*slice);
    }
    if (Target::kFetchesAcrossHeads && sizes_.across_heads && done_ < streamed_) {
      complete_across_heads(*slice);
    } else if (num_open_++ == sizes_.heads) {
      complete_with(*slice);
    }
    return last_ = slice;
  }

 private:
  /// Whole slices, in streams that reach the ends of small pages together.
  static constexpr int kStreamedStep = std::max(kStreams * Slice::kKeyStep, Slice::kMaxKeys);
  using ByStream = uintptr_t __attribute__((vector_size(kStreams * sizeof(uintptr_t))));

  SPLITFUSE_INLINE Slice* after(Slice* slice) { return slice + 1 == ring_end_ ? ring_ : slice + 1; }

  /// Gives the oldest open slice its rows to prefetch.
  SPLITFUSE_INLINE void complete_with(const Slice& from) {
    Slice& to = *std::exchange(open_, after(open_));
    --num_open_;
    const int64_t last = from.size - kStreams;
    for (int64_t key = 0, size = to.size, end = sizes_.values_ahead; key < end; key += kStreams) {
      store(to.keys + size + key, load<ByStream>(from.keys + std::min(key, last)));
      store(to.values + size + key, load<ByStream>(from.values + std::min(key, last)));
    }
  }

  /// Gives a slice its share of all heads' next rows, which are fetched in address order.
  SPLITFUSE_INLINE void complete_across_heads(Slice& slice) {
    open_ = after(open_);
    if (done_ == turn_at_) turn_pages();
    const int size = slice.size;
    const int num_heads = end_head_ - region_.head;
    const int first = (slice.head - region_.head) * (size / kStreams);
    int row = first / num_heads;
    int head = first % num_heads;
    const auto offset_in = [&](const PagedRows& rows) -> uintptr_t {
      return row * rows.row_stride + head * rows.head_stride;
    };
    for (int key = size; key < 2 * size; key += kStreams) {
      store(slice.keys + key, next_keys_ + offset_in(keys_));
      store(slice.values + key, next_values_ + offset_in(values_));
      if (++head == num_heads) {
        head = 0;
        ++row;
      }
    }
  }

  SPLITFUSE_INLINE void move_to_next_head(const Slice& from, Slice& to) const {
    if (!from.in_order.empty()) return list({region_.segment, from.in_order, from.head + 1}, to);
    const uintptr_t key_step = keys_.head_stride;
    const uintptr_t value_step = values_.head_stride;
    to.head = from.head + 1;
    to.size = from.size;
    to.in_order = {};
    for (int64_t key = 0, size = from.size; key < size; key += kAddresses) {
      store(to.keys + key, load<Addresses>(from.keys + key) + key_step);
      store(to.values + key, load<Addresses>(from.values + key) + value_step);
    }
  }

  SPLITFUSE_INLINE void take_in_order(Slice& slice) {
    const int32_t first = region_.keys.lo + done_;
    list({region_.segment, region_.keys & KeyRange{first, first + sizes_.slice}, head_}, slice);
    done_ += slice.in_order.size();
  }

  [[gnu::noinline, gnu::flatten]] void list(const Region& part, Slice& slice) const {
    if (part.is_listed()) {
      // Copies stay in registers.
      part.for_each_listed([&slice, keys = keys_, values = values_, head = part.head](
                               int64_t page, int64_t row, int index) {
        slice.keys[index] = keys.at(page, head, row);
        slice.values[index] = values.at(page, head, row);
      });
    } else {
      part.list_rows(keys_, slice.keys);
      part.list_rows(values_, slice.values);
    }
    slice.head = part.head;
    slice.size = (part.size() + Slice::kKeyStep - 1) & -Slice::kKeyStep;
    slice.in_order = part.keys;
    const Addresses zeros = Addresses{} + reinterpret_cast<uintptr_t>(kZeroRow);
    for (int key = part.size(); key < slice.size; key += kAddresses) {
      store(slice.keys + key, zeros);
      store(slice.values + key, zeros);
    }
  }

  SPLITFUSE_INLINE void take_from_streams(Slice& slice) {
    const int size = sizes_.slice;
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
    slice.in_order = {};
  }

  /// Finds the streams' next rows, and when the first of them will leave its page.
  [[gnu::noinline]] void turn_pages() {
    const Segment& segment = *region_.segment;
    const int64_t length = streamed_ / kStreams;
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

  Slice ring_[std::max(2 * SliceSizes::kLongestBatch, 3)];
  ByStream next_keys_{};
  ByStream next_values_{};
  const Slice* ring_end_;
  Slice* last_ = nullptr;
  Slice* open_ = ring_;  ///< The first of those that have nothing to prefetch yet.
  int num_open_ = 0;
  Region region_;
  const PagedRows& keys_;
  const PagedRows& values_;
  SliceSizes sizes_;
  int streamed_;
  int end_head_;
  /// At the same keys, where the next head's rows follow in memory on those of a slice.
  bool heads_take_turns_;
  int head_;
  int done_ = 0;  ///< Both count the keys of all streams.
  int turn_at_ = 0;
};

SPLITFUSE_TARGET_END
