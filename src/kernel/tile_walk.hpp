#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernel/call.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/work.hpp"

SPLITFUSE_TARGET_BEGIN

/// Walks an item's sinks, cached keys and new keys, a tile of one head at a time. All heads take
/// their turn at some keys before the next ones: they share those pages.
class TileWalk {
 public:
  /// Leaves out the tiles that lie outside `needed`.
  TileWalk(const Call& call, const WorkItem& item, KeyRange needed, int tile_keys)
      : item_(item), tile_keys_(tile_keys) {
    static constexpr int32_t kPageZero = 0;
    const Span& span = call.spans[item.span];
    const Request& request = call.batch->requests[span.request];
    const int32_t num_cached = request.keys.num_cached();
    const KeyRange sinks{0, item.piece == 0 && !span.is_shared ? call.num_sinks : 0};
    add({.source = &call.sinks, .pages = &kPageZero, .keys = sinks, .is_sinks = true}, sinks);
    add({.source = &call.cache,
         .pages = call.batch->pages.data(),
         .first_page = request.first_page,
         .page_size = call.page_size,
         .offset = request.offset,
         .keys = item.keys & KeyRange{0, num_cached}},
        needed);
    add({.source = &call.fresh,
         .pages = call.fresh_by_request ? &span.request : &kPageZero,
         .offset = (call.fresh_by_request ? 0 : request.first_row) - num_cached,
         .keys = item.keys & KeyRange{num_cached, INT32_MAX}},
        needed);
    current_ = start_of(segments_.data(), segments_[0].keys.lo);
  }
  TileWalk(const TileWalk&) = delete;
  TileWalk& operator=(const TileWalk&) = delete;

  [[nodiscard]] bool done() const { return current_.keys.empty(); }
  [[nodiscard]] const Region& current() const { return current_; }
  void advance() { current_ = next(); }

  /// The tile after the current one, which is empty at the end.
  [[nodiscard]] Region next() const {
    const Segment* segment = current_.segment;
    if (current_.head + 1 < item_.first_head + item_.num_heads) {
      return {segment, current_.keys, current_.head + 1};
    }
    if (current_.keys.hi < segment->keys.hi) return start_of(segment, current_.keys.hi);
    return start_of(segment + 1, segment[1].keys.lo);
  }

 private:
  void add(Segment segment, KeyRange needed) {
    needed = needed & segment.keys;
    if (needed.empty()) return;
    segment.keys = {needed.lo - (needed.lo - segment.keys.lo) % tile_keys_, needed.hi};
    segments_[num_segments_++] = segment;
  }

  [[nodiscard]] Region start_of(const Segment* segment, int32_t first_key) const {
    return {segment, segment->keys & KeyRange{first_key, first_key + tile_keys_}, item_.first_head};
  }

  const WorkItem& item_;
  int tile_keys_;
  std::array<Segment, 4> segments_;  ///< An empty one ends them.
  int num_segments_ = 0;
  Region current_;
};

SPLITFUSE_TARGET_END
