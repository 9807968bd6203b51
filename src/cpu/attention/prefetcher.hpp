#pragma once

// Fetches the next keys and values while the current ones are multiplied.
//
// A core can have only a few dozen lines on their way, so they must be asked for evenly, between
// the products, or memory and arithmetic take turns. Asking in address order gains another tenth.

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "cpu/attention/key_tile.hpp"

SPLITFUSE_TARGET_BEGIN

/// What to prefetch, in this order. Either may be empty.
struct Ahead {
  Region values{};
  Region keys{};
  int32_t num_heads = 1;  ///< Of both, from their `head` on.
  /// Several tiles may share the job. Only the first names the regions.
  int32_t part = 0;
  int32_t num_parts = 1;
};

/// Lists a region as bursts of four cache lines.
class Prefetcher {
  static constexpr int64_t kBurst = 4 * kCacheLine;
  static constexpr int kMaxBursts = 2048;   // More than a tile of common sizes has.
  static constexpr int kFractionBits = 21;  // A position of 32 bits can never leave the list.

  /// Only as far as the L2 cache, which can wait for more lines at once than the L1 cache. That
  /// makes a decode 1.4 times as fast on Zen 4.
  SPLITFUSE_INLINE static void fetch(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

 public:
  /// Narrow vectors take about eight rounds to use up a burst, and repeating it in each would crowd
  /// out their loads.
  static constexpr bool kStepsInLoops = Target::kPrefetchesInLoops;
  /// Some cores read at full speed only while their own prefetcher follows a few plain streams.
  /// Feeding it is worth 7% of a decode on Zen 3, a fifth on Ice Lake, and nothing on Zen 4 or 5.
  static constexpr int kStreams = Target::kPrefetchStreams;

  /// Moves through the list by a fraction of a burst per round of the accumulators. Repeating a
  /// burst is cheaper than a branch.
  class Cursor {
   public:
    SPLITFUSE_INLINE void step(uint32_t rounds = 1) {
      const uintptr_t burst = bursts_[position_ >> kFractionBits];
      SPLITFUSE_UNROLL
      for (int64_t offset = 0; offset < kBurst; offset += kCacheLine) {
        fetch(reinterpret_cast<const std::byte*>(burst + offset));
      }
      position_ += rounds * rate_;
    }

    /// For more rounds than one burst may cover.
    SPLITFUSE_INLINE void advance(uint32_t rounds) {
      const uint32_t end = position_ + rounds * rate_;
      for (uint32_t index = position_ >> kFractionBits; index < end >> kFractionBits; ++index) {
        position_ = index << kFractionBits;
        step();
      }
      position_ = end;
    }

    /// A micro-kernel calls this in each round of a short loop, and `before_loop` with their
    /// number. Only one of the two moves.
    SPLITFUSE_INLINE void in_loop(uint32_t rounds = 1) {
      if constexpr (kStepsInLoops) step(rounds);
    }
    SPLITFUSE_INLINE void before_loop(uint32_t rounds) {
      if constexpr (!kStepsInLoops) advance(rounds);
    }

   private:
    friend Prefetcher;
    const uintptr_t* bursts_ = nullptr;
    uint32_t position_ = 0;
    uint32_t rate_ = 0;
  };

  /// The cursor will have fetched them after `num_rounds` rounds, and must not go further.
  [[gnu::flatten]] Cursor start(const Ahead& ahead, int64_t num_rounds) {
    if (ahead.part == 0) list(ahead);
    const int64_t share = (int64_t{count_} << kFractionBits) / ahead.num_parts;
    Cursor cursor;
    cursor.bursts_ = bursts_;
    cursor.position_ = static_cast<uint32_t>(share * ahead.part);
    cursor.rate_ = static_cast<uint32_t>(share / num_rounds);
    return cursor;
  }

 private:
  SPLITFUSE_INLINE void list(const Ahead& ahead) {
    count_ = 0;
    bursts_[0] = reinterpret_cast<uintptr_t>(bursts_);
    if (!ahead.values.keys.empty()) {
      const KeySource& source = ahead.values.source();
      if (source.values.data != source.keys.data)
        add_in_streams(ahead.values, ahead.num_heads, source.values);
    }
    if (!ahead.keys.keys.empty()) {
      const KeySource& source = ahead.keys.source();
      if (source.key_scale.row_bytes != 0) add(ahead.keys, ahead.num_heads, source.key_scale);
      if (source.value_scale.row_bytes != 0) add(ahead.keys, ahead.num_heads, source.value_scale);
      add_in_streams(ahead.keys, ahead.num_heads, source.keys);
      if (source.rope) add(ahead.keys, ahead.num_heads, source.rope);
    }
  }

  /// Its `kStreams` parts take turns. Each shuffle of its two halves doubles their number.
  SPLITFUSE_INLINE void add_in_streams(const Region& region, int num_heads,
                                       const PagedRows& paged) {
    uintptr_t* const listed = bursts_ + count_;
    add(region, num_heads, paged);
    for (int streams = 1; streams < kStreams; streams *= 2) {
      const int64_t half = round_down((bursts_ + count_ - listed) / 2, kAddresses);
      Addresses first_half[kMaxBursts / 2 / kAddresses];
      for (int64_t index = 0; index < half; index += kAddresses) {
        first_half[index / kAddresses] = load<Addresses>(listed + index);
      }
      for (int64_t index = 0; index < half; index += kAddresses) {
        Addresses first = first_half[index / kAddresses];
        auto second = load<Addresses>(listed + half + index);
        zip(first, second, std::make_integer_sequence<int, kAddresses>());
        store(listed + 2 * index, first);
        store(listed + 2 * index + kAddresses, second);
      }
    }
  }

  SPLITFUSE_INLINE void add(const Region& region, int num_heads, const PagedRows& paged) {
    if (region.is_listed()) return add_listed(region, paged);
    region.for_each_run([&](int64_t page, int64_t row, int /*index*/, int count) __attribute__((
        always_inline)) { add_run(paged, paged.at(page, region.head, row), count, num_heads); });
  }

  [[gnu::noinline, gnu::flatten]] void add_listed(const Region& region, const PagedRows& paged) {
    region.for_each_listed([&](int64_t page, int64_t row, int /*index*/) {
      add_stretch(paged.at(page, region.head, row), paged.row_bytes);
    });
  }

  SPLITFUSE_INLINE void add_run(const PagedRows& paged, const std::byte* first, int count,
                                int num_heads) {
    const int together = paged.has_heads_side_by_side() ? num_heads : 1;
    const int64_t row_bytes = together * paged.row_bytes;
    const int64_t stride = paged.row_stride;
    const bool is_dense = stride >= 0 && stride < row_bytes + kCacheLine;
    if (is_dense && count * stride == paged.head_stride)
      return add_stretch(first, num_heads * paged.head_stride);
    for (int done = 0; done < num_heads; done += together, first += together * paged.head_stride) {
      if (is_dense || count == 1) {
        add_stretch(first, row_bytes + (count - 1) * stride);
      } else if (row_bytes > kBurst) {
        add_long_rows(first, stride, count, row_bytes);
      } else if (row_bytes > kCacheLine / 2) {
        add_bursts(first, stride, count);
      } else {
        for (int key = 0; key < count; ++key) fetch(first + key * stride);
      }
    }
  }

  /// A burst would fetch twice the bytes of a short stretch, so that is fetched at once.
  SPLITFUSE_INLINE void add_stretch(const std::byte* first, int64_t num_bytes) {
    if (num_bytes > kBurst / 2) return add_bursts(first, kBurst, (num_bytes + kBurst - 1) / kBurst);
    fetch(first);
    if (num_bytes > 0) fetch(first + num_bytes - 1);
  }

  SPLITFUSE_INLINE void add_long_rows(const std::byte* first, int64_t stride, int count,
                                      int64_t row_bytes) {
    const auto per_row = static_cast<int>(ceil_div(row_bytes, kBurst));
    int listed = count_;
    for (int key = 0; key < count && listed + per_row < kMaxBursts; ++key, listed += per_row) {
      list_addresses(first + key * stride, kBurst, per_row, bursts_ + listed);
    }
    count_ = listed;
  }

  SPLITFUSE_INLINE void add_bursts(const std::byte* first, int64_t stride, int64_t wanted) {
    const auto count = static_cast<int>(std::min<int64_t>(wanted, kMaxBursts - 1 - count_));
    list_addresses(first, stride, count, bursts_ + count_);
    count_ += count;
  }

  uintptr_t bursts_[kMaxBursts + kLanes];
  int count_ = 0;
};

SPLITFUSE_TARGET_END
