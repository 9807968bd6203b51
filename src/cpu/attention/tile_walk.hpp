#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "backend/call.hpp"
#include "backend/key_list.hpp"
#include "backend/work.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/prefetcher.hpp"

SPLITFUSE_TARGET_BEGIN

/// Walks an item's sinks, cached keys and new keys, a tile of one head at a time. All heads take
/// their turn at some keys before the next ones: they share those pages. A turn lasts as long as a
/// head's keys lie together, since memory delivers long stretches faster.
class TileWalk {
 public:
  TileWalk(const Call& call, const WorkItem& item, const KeyList& list, int tile_keys)
      : TileWalk(call, item, list, call.spans[item.span],
                 call.batch->requests[call.spans[item.span].request], tile_keys) {}
  TileWalk(const TileWalk&) = delete;
  TileWalk& operator=(const TileWalk&) = delete;

  /// Leaves out the tiles of keys that lie outside `needed`.
  void narrow_to(KeyRange needed) {
    for (Segment& segment : std::span(segments_).subspan(1)) {
      const KeyRange kept = needed & segment.keys;
      segment.keys =
          kept.empty()
              ? kept
              : KeyRange{kept.lo - ((kept.lo - segment.keys.lo) & (tile_keys_ - 1)), kept.hi};
    }
  }

  /// Takes the cached keys below `end` out of the walk.
  Region take_cached(int32_t end) {
    KeyRange& keys = segments_[1].keys;
    const int32_t first = keys.lo;
    keys.lo += (keys & KeyRange{first, end}).size();
    return {&segments_[1], {first, keys.lo}, item_.first_head};
  }

  /// Both give an empty region at the end.
  [[nodiscard]] Region first() const { return first_from(segments_.data()); }
  [[nodiscard]] SPLITFUSE_INLINE Region after(const Region& tile) const {
    const Segment* segment = tile.segment;
    const bool has_more = tile.keys.hi < segment->keys.hi;
    const int32_t turn_lo = tile.keys.lo - ((tile.keys.lo - segment->keys.lo) & (turn_keys_ - 1));
    if (has_more && tile.keys.hi < turn_lo + turn_keys_) {
      return tile_at(segment, tile.keys.hi, tile.head);
    }
    if (tile.head + 1 < item_.first_head + item_.num_heads) {
      return tile_at(segment, turn_lo, tile.head + 1);
    }
    if (has_more) return tile_at(segment, tile.keys.hi, item_.first_head);
    return first_from(segment + 1);
  }

  /// What to prefetch before the first tile. A kernel that reads values late fetches a tile's own
  /// while it scores the keys.
  [[nodiscard]] Ahead opening(bool reads_values_late) const {
    const Region tile = first();
    if (is_batched(tile)) return batch_at(tile);
    return {.values = reads_values_late ? Region{} : tile, .keys = tile};
  }

  /// The same during `tile`. After the last keys come those of following(), a walk or null.
  template <class Following>
  [[nodiscard]] SPLITFUSE_INLINE Ahead ahead_of(const Region& tile, Region next,
                                                bool reads_values_late,
                                                const Following& following) const {
    const TileWalk* walk = this;
    const auto go_on = [&] {
      const bool is_brief = reads_values_late && tile.segment->keys.size() <= 2 * tile_keys_;
      if (!next.keys.empty() || is_brief) return;
      if (const TileWalk* other = following()) next = (walk = other)->first();
    };
    if (!is_batched(tile)) {
      go_on();
      return {.values = reads_values_late ? tile : next, .keys = next};
    }
    const int part = (tile.head - item_.first_head) % batch_heads_;
    const int num_parts = heads_in_batch(tile.head - part);
    if (part != 0) return {.part = part, .num_parts = num_parts};
    next = after({tile.segment, tile.keys, tile.head + num_parts - 1});
    go_on();
    Ahead ahead = walk->batch_at(next);
    ahead.num_parts = num_parts;
    return ahead;
  }

 private:
  static constexpr int32_t kPageZero = 0;
  /// Two batches stay in the L2 cache.
  static constexpr int64_t kMaxBatchBytes = 288 << 10;

  TileWalk(const Call& call, const WorkItem& item, const KeyList& list, const Span& span,
           const Request& request, int tile_keys)
      : item_(item),
        tile_keys_(tile_keys),
        turn_keys_(turn_keys_for(call, tile_keys)),
        batch_heads_(list.keys == nullptr ? batch_heads_for(call, item, tile_keys) : 1),
        first_new_(list.count_below(request.keys.num_cached())),
        segments_{{{.source = &call.sinks,
                    .pages = &kPageZero,
                    .keys = {0, item.key_split == 0 && !span.is_shared ? call.num_sinks : 0},
                    .is_sinks = true},
                   {.source = &call.cache,
                    .pages = call.batch->pages.data(),
                    .first_page = request.first_page,
                    .page_size = call.page_size,
                    .offset = request.offset,
                    .list = list.keys,
                    .keys = item.keys & KeyRange{0, first_new_}},
                   {.source = &call.new_kv,
                    .pages = call.new_kv_by_request ? &span.request : &kPageZero,
                    .offset = (call.new_kv_by_request ? 0 : request.first_row) -
                              request.keys.num_cached(),
                    .list = list.keys,
                    .keys = item.keys & KeyRange{first_new_, INT32_MAX}}}} {}

  /// In tokens-first pages, and in pages shorter than a tile, a head's keys lie in small pieces
  /// between those of the others. A batch of heads then fetches the next batch in long stretches.
  static int batch_heads_for(const Call& call, const WorkItem& item, int tile_keys) {
    const PagedRows& keys = call.cache.keys;
    const bool has_small_pages =
        call.page_size < tile_keys && keys.head_stride == call.page_size * keys.row_bytes;
    if (item.num_heads == 1 || item.keys.size() <= 2 * tile_keys ||
        !(keys.has_heads_side_by_side() || has_small_pages))
      return 1;
    const int64_t most =
        std::max<int64_t>(kMaxBatchBytes / (tile_keys * call.cache.bytes_per_key()), 1);
    return static_cast<int>(ceil_div(item.num_heads, ceil_div(item.num_heads, most)));
  }

  [[nodiscard]] bool is_batched(const Region& tile) const {
    return batch_heads_ > 1 && !tile.keys.empty() && !tile.segment->is_sinks;
  }
  [[nodiscard]] int heads_in_batch(int first_head) const {
    return std::min(batch_heads_, item_.first_head + item_.num_heads - first_head);
  }
  [[nodiscard]] Ahead batch_at(const Region& tile) const {
    return {.values = tile,
            .keys = tile,
            .num_heads = is_batched(tile) ? heads_in_batch(tile.head) : 1};
  }

  [[nodiscard]] SPLITFUSE_INLINE Region first_from(const Segment* segment) const {
    for (; segment != segments_.data() + segments_.size(); ++segment) {
      if (!segment->keys.empty()) return tile_at(segment, segment->keys.lo, item_.first_head);
    }
    return {};
  }

  /// A power of two, as `tile_keys` is.
  static int turn_keys_for(const Call& call, int tile_keys) {
    const PagedRows& keys = call.cache.keys;
    if (keys.row_stride != keys.row_bytes) return tile_keys;
    const auto page_keys = static_cast<uint32_t>(std::min<int64_t>(call.page_size, 1 << 20));
    return std::max(static_cast<int>(std::bit_floor(page_keys)), tile_keys);
  }

  [[nodiscard]] Region tile_at(const Segment* segment, int32_t first_key, int32_t head) const {
    return {segment, segment->keys & KeyRange{first_key, first_key + tile_keys_}, head};
  }

  const WorkItem& item_;
  int tile_keys_;
  int turn_keys_;
  int batch_heads_;
  int32_t first_new_;
  std::array<Segment, 3> segments_;
};

SPLITFUSE_TARGET_END
