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
  static constexpr int kMaxBursts = 2048;  // More than a tile of common sizes has.

  /// Mostly only as far as the L2 cache, which can wait for more lines at once than the L1 cache.
  /// That makes a decode 1.4 times as fast on Zen 4, but a twentieth slower on Zen 5.
  SPLITFUSE_INLINE static void fetch(const std::byte* line) {
    __builtin_prefetch(line, 0, Target::kPrefetchesToL1 ? 3 : 2);
  }

 public:
  /// Narrow vectors take about eight rounds to use up a burst, and repeating it in each would crowd
  /// out their loads.
  static constexpr bool kStepsInLoops = Target::kPrefetchesInLoops;
  /// Some cores read at full speed only while their own prefetcher follows a few plain streams.
  /// Feeding it is worth 7% of a decode on Zen 3, a fifth on Ice Lake, and nothing on Zen 4 or 5.
  static constexpr uint32_t kStreams = Target::kPrefetchStreams;

  /// Moves through some bursts by a fraction of one per round of the accumulators. Repeating a
  /// burst is cheaper than a branch. The bursts are cut into `kStreams` parts, which take turns.
  class Cursor {
   public:
    Cursor() = default;
    /// It will have fetched them after `num_rounds` rounds, and should not go further.
    Cursor(const uintptr_t* bursts, uint32_t count, uint32_t num_rounds)
        : bursts_(bursts),
          count_((count + kStreams - 1) / kStreams * kStreams),
          rate_(kLastOffset / num_rounds) {}

    SPLITFUSE_INLINE void step(uint32_t rounds = 1) {
      fetch_burst(position_ * count_ >> 32U);
      position_ += rounds * rate_ + (kLastOffset + 1);
    }

    /// For more rounds than one burst may cover.
    SPLITFUSE_INLINE void advance(uint32_t rounds) {
      uint64_t done = num_done();
      position_ += rounds * rate_;
      for (const uint64_t end = num_done(); done < end; ++done)
        fetch_burst(done % kStreams * (count_ / kStreams) + done / kStreams);
    }

    /// A micro-kernel calls this in each round of a short loop, and `before_loop` with their
    /// number. Only one of the two moves.
    SPLITFUSE_INLINE void in_loop(uint32_t rounds = 1) {
      if constexpr (kStepsInLoops) step(rounds);
    }
    /// In a loop with so few products that an empty cursor's bursts would show.
    SPLITFUSE_INLINE void in_light_loop(uint32_t rounds) {
      if (count_ != 0) in_loop(rounds);
    }
    SPLITFUSE_INLINE void before_loop(uint32_t rounds) {
      if constexpr (!kStepsInLoops) advance(rounds);
    }
    /// For a few rounds between such loops.
    SPLITFUSE_INLINE void between_loops(uint32_t rounds) {
      before_loop(rounds);
      for (uint32_t round = 0; round < rounds; ++round) in_loop();
    }

   private:
    /// The position is a fraction of the bursts, so its first bits name the stream.
    static constexpr uint32_t kLastOffset = UINT32_MAX / kStreams;
    static constexpr uintptr_t kNoBurst = 0;

    SPLITFUSE_INLINE void fetch_burst(uint64_t index) const {
      const uintptr_t burst = bursts_[index];
      SPLITFUSE_UNROLL
      for (int64_t offset = 0; offset < kBurst; offset += kCacheLine)
        fetch(reinterpret_cast<const std::byte*>(burst + offset));
    }

    [[nodiscard]] uint64_t num_done() const {
      return (position_ * kStreams * count_ + UINT32_MAX) >> 32U;
    }

    const uintptr_t* bursts_ = &kNoBurst;
    uint64_t count_ = 0;
    uint32_t position_ = 0;
    uint32_t rate_ = 0;
  };

  Cursor start(const Ahead& ahead, int64_t num_rounds) {
    const Part part = part_for(ahead);
    return {part.bursts, part.count, static_cast<uint32_t>(num_rounds)};
  }

  /// The same for two spells of rounds. The first fetches the bursts that are listed first.
  std::pair<Cursor, Cursor> start(const Ahead& ahead, uint32_t first_rounds,
                                  uint32_t second_rounds) {
    const auto [bursts, count] = part_for(ahead);
    const uint32_t early =
        count * first_rounds / (first_rounds + second_rounds) / kStreams * kStreams;
    return {{bursts, early, first_rounds}, {bursts + early, count - early, second_rounds}};
  }

 private:
  struct Part {
    const uintptr_t* bursts;
    uint32_t count;
  };

  [[gnu::noinline, gnu::flatten]] Part part_for(const Ahead& ahead) {
    if (ahead.part == 0) list(ahead);
    if (ahead.num_parts == 1) return {bursts_, static_cast<uint32_t>(count_)};
    const int begin = count_ * ahead.part / ahead.num_parts;
    return {bursts_ + begin,
            static_cast<uint32_t>(count_ * (ahead.part + 1) / ahead.num_parts - begin)};
  }

  /// Appends to the list, and drops what has no room.
  class Writer {
   public:
    Writer(uintptr_t* next, uintptr_t* end) : next_(next), end_(end) {}

    [[nodiscard]] uintptr_t* next() const { return next_; }

    SPLITFUSE_INLINE void add(const std::byte* first, const Stride& stride, int64_t count) {
      stride.list(first, std::min<int64_t>(count, end_ - next_), next_);
      next_ += std::min<int64_t>(count, end_ - next_);
    }

    /// A burst would fetch twice the bytes of a short stretch, so that is fetched at once.
    SPLITFUSE_INLINE void add_stretch(const std::byte* first, int64_t num_bytes) {
      if (num_bytes > kBurst / 2)
        return add(first, Stride(kBurst), (num_bytes + kBurst - 1) / kBurst);
      fetch(first);
      if (num_bytes > 0) fetch(first + num_bytes - 1);
    }

   private:
    uintptr_t* next_;
    uintptr_t* end_;
  };

  SPLITFUSE_INLINE void list(const Ahead& ahead) {
    uintptr_t* end = bursts_;
    const auto add = [&](const Region& region, const PagedRows& paged) {
      end = list(region, ahead.num_heads, paged, Writer(end, bursts_ + kMaxBursts));
    };
    if (!ahead.values.keys.empty()) {
      const KeySource& source = ahead.values.source();
      if (source.values.data != source.keys.data) add(ahead.values, source.values);
    }
    if (!ahead.keys.keys.empty()) {
      const KeySource& source = ahead.keys.source();
      if (source.key_scale.row_bytes != 0) add(ahead.keys, source.key_scale);
      if (source.value_scale.row_bytes != 0) add(ahead.keys, source.value_scale);
      add(ahead.keys, source.keys);
      if (source.rope) add(ahead.keys, source.rope);
    }
    count_ = static_cast<int>(end - bursts_);
    std::fill_n(end, kStreams, reinterpret_cast<uintptr_t>(bursts_));  // A cursor may read these.
  }

  /// Returns the new end of the list.
  [[gnu::noinline, gnu::flatten]] static uintptr_t* list(const Region& region, int num_heads,
                                                         const PagedRows& paged, Writer writer) {
    const int64_t stride = paged.row_stride;
    const int64_t head_stride = paged.head_stride;
    const int together = paged.has_heads_side_by_side() ? num_heads : 1;
    const int64_t row_bytes = together * paged.row_bytes;
    // Calls add(first row, count) for each run of each head, or of all heads together.
    const auto for_each_run = [&](const auto& add) {
      region.for_each_run(paged, [&](const std::byte* first, int64_t /*index*/, int64_t count) {
        for (int head = 0; head < num_heads; head += together)
          add(first + head * head_stride, count);
      });
    };
    if (region.is_listed()) {
      region.for_each_listed([&](int64_t page, int64_t row, int /*index*/) {
        writer.add_stretch(paged.at(page, region.head, row), paged.row_bytes);
      });
    } else if (stride >= 0 && stride < row_bytes + kCacheLine) {
      region.for_each_run(paged, [&](const std::byte* first, int64_t /*index*/, int64_t count) {
        if (count * stride == head_stride)
          return writer.add_stretch(first, num_heads * head_stride);
        for (int head = 0; head < num_heads; head += together)
          writer.add_stretch(first + head * head_stride, row_bytes + (count - 1) * stride);
      });
    } else if (row_bytes > kCacheLine / 2 && row_bytes <= kBurst) {
      const Stride rows(stride);
      for_each_run([&](const std::byte* first, int64_t count) { writer.add(first, rows, count); });
    } else {
      for_each_run([&](const std::byte* first, int64_t count) {
        for (int64_t key = 0; key < count; ++key)
          writer.add_stretch(first + key * stride, row_bytes);
      });
    }
    return writer.next();
  }

  alignas(kCacheLine) uintptr_t bursts_[kMaxBursts + kLanes];
  int count_ = 0;
};

SPLITFUSE_TARGET_END
