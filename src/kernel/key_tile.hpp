#pragma once

// Finds the rows of a work item's keys, a tile at a time.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/buffer.hpp"
#include "kernel/call.hpp"
#include "kernel/work.hpp"
#include "simd/simd.hpp"
#include "splitfuse/limits.hpp"

SPLITFUSE_TARGET_BEGIN

/// Micro-kernels take up to this many keys at once. A tile's last ones may be rows of zeros.
inline constexpr int kKeyPadding = 16;
alignas(kCacheLine) inline constexpr std::byte kZeroRow[4 * limits::kMaxHeadDim] = {};

/// Consecutive keys from one source. Key j lies in slot `offset + j` of the pages listed.
struct Segment {
  const KeySource* source = nullptr;
  const int32_t* pages = nullptr;
  int64_t first_page = 0;
  int64_t page_size = INT64_MAX;
  int64_t offset = 0;
  KeyRange keys;
  bool is_sinks =
      false;  ///< Then `keys` counts sinks, which have no position and are never hidden.
};

/// Up to `kMaxTileKeys` keys of one head.
struct KeyTile {
  using Rows = const std::byte* [kMaxTileKeys];

  const Segment* segment = nullptr;  ///< Null after the item's last tile.
  KeyRange keys;
  int32_t head = 0;
  Rows key_rows;
  Rows rope_rows;
  Rows value_rows;
  /// Dynamic int8 scales, after `load_scales`, with a vector to spare.
  float key_scales[kMaxTileKeys + kLanes];
  float value_scales[kMaxTileKeys + kLanes];

  [[nodiscard]] const KeySource& source() const { return *segment->source; }
  [[nodiscard]] int size() const { return keys.hi - keys.lo; }
  [[nodiscard]] int padded_size() const { return static_cast<int>(round_up(size(), kKeyPadding)); }

  /// Calls visit(page, first row, index in the tile, count) for the keys in each page.
  template <class Visit>
  SPLITFUSE_INLINE void for_each_run(const Visit& visit) const {
    const int64_t slot = segment->offset + keys.lo;
    int64_t column = segment->first_page + slot / segment->page_size;
    int64_t row = slot % segment->page_size;
    for (int index = 0, end = size(); index < end; row = 0) {
      const auto count = static_cast<int>(std::min<int64_t>(end - index, segment->page_size - row));
      visit(segment->pages[column++], row, index, count);
      index += count;
    }
  }

  void locate() {
    const KeySource& from = source();
    for_each_run([&](int64_t page, int64_t row, int index, int count) {
      list_rows(from.keys, page, row, count, key_rows + index);
      list_rows(from.values, page, row, count, value_rows + index);
      if (from.rope) list_rows(from.rope, page, row, count, rope_rows + index);
      if (from.key_scale) prefetch_scales(from.key_scale, page, row, count);
      if (from.value_scale) prefetch_scales(from.value_scale, page, row, count);
    });
    for (int index = size(); index < padded_size(); ++index) {
      key_rows[index] = rope_rows[index] = value_rows[index] = kZeroRow;
    }
  }

  void load_scales() {
    if (source().key_scale) copy_scales(source().key_scale, key_scales);
    if (source().value_scale) copy_scales(source().value_scale, value_scales);
  }

 private:
  SPLITFUSE_INLINE void list_rows(const Plane& plane, int64_t page, int64_t row, int count,
                                  const std::byte** rows) const {
    const std::byte* first = plane.at(page, head, row);
    const int64_t stride = plane.row_stride;
    for (int index = 0; index < count; ++index) rows[index] = first + index * stride;
  }

  SPLITFUSE_INLINE void prefetch_scales(const Plane& plane, int64_t page, int64_t row,
                                        int count) const {
    const int step = plane.row_stride == sizeof(float) ? kCacheLine / sizeof(float) : 1;
    for (int index = 0; index < count; index += step) {
      __builtin_prefetch(plane.at(page, head, row + index));
    }
  }

  void copy_scales(const Plane& plane, float* scales) const {
    for_each_run([&](int64_t page, int64_t row, int index, int count) {
      const auto* first = reinterpret_cast<const float*>(plane.at(page, head, row));
      const int64_t stride = plane.row_stride / int64_t{sizeof(float)};
      if (stride == 1) {
        for (int key = 0; key < count; key += kLanes) {
          store(scales + index + key, widen(first + key, count - key));
        }
      } else {
        for (int key = 0; key < count; ++key) scales[index + key] = first[key * stride];
      }
    });
    std::fill(scales + size(), scales + padded_size(), 0.0F);
  }
};

/// Walks an item's sinks, cached keys and new keys. It is always a tile ahead, for prefetching.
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
    if (num_segments_ > 0) place(*next_, segments_.data(), segments_[0].keys.lo, item.first_head);
  }
  TileWalk(const TileWalk&) = delete;
  TileWalk& operator=(const TileWalk&) = delete;

  /// Moves on, and returns false at the end. All heads take a tile in turn: they share its pages.
  bool advance() {
    std::swap(current_, next_);
    const KeyTile& tile = *current_;
    if (tile.segment == nullptr) return false;
    if (tile.head + 1 < item_.first_head + item_.num_heads) {
      place(*next_, tile.segment, tile.keys.lo, tile.head + 1);
    } else if (tile.keys.hi < tile.segment->keys.hi) {
      place(*next_, tile.segment, tile.keys.hi, item_.first_head);
    } else if (const Segment* after = tile.segment + 1; after != segments_.data() + num_segments_) {
      place(*next_, after, after->keys.lo, item_.first_head);
    } else {
      next_->segment = nullptr;
    }
    current_->load_scales();
    return true;
  }

  [[nodiscard]] KeyTile& current() const { return *current_; }
  /// The tile to prefetch. At the end that is the current one, which does no harm.
  [[nodiscard]] const KeyTile& next() const {
    return next_->segment != nullptr ? *next_ : *current_;
  }

 private:
  void add(Segment segment, KeyRange needed) {
    needed = needed & segment.keys;
    if (needed.empty()) return;
    segment.keys = {needed.lo - (needed.lo - segment.keys.lo) % tile_keys_, needed.hi};
    segments_[num_segments_++] = segment;
  }

  void place(KeyTile& tile, const Segment* segment, int32_t first_key, int32_t head) const {
    tile.segment = segment;
    tile.keys = {first_key, std::min(first_key + tile_keys_, segment->keys.hi)};
    tile.head = head;
    tile.locate();
  }

  const WorkItem& item_;
  int tile_keys_;
  std::array<Segment, 3> segments_;
  int num_segments_ = 0;
  KeyTile tiles_[2];
  KeyTile* current_ = &tiles_[0];
  KeyTile* next_ = &tiles_[1];
};

SPLITFUSE_TARGET_END
