#pragma once

// Finds the rows of a tile of keys in their pages.

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/work.hpp"
#include "batch/visibility.hpp"
#include "core/buffer.hpp"
#include "cpu/simd/simd.hpp"
#include "format/paged_rows.hpp"
#include "splitfuse/limits.hpp"

SPLITFUSE_TARGET_BEGIN

/// Micro-kernels take up to this many keys at once. A tile's last ones may be rows of zeros.
inline constexpr int kKeyPadding = Target::kAmx ? 32 : 16;
alignas(kCacheLine) inline constexpr std::byte kZeroRow[4 * limits::kMaxHeadDim] = {};

using Addresses = uintptr_t __attribute__((vector_size(sizeof(Floats))));
inline constexpr int kAddresses = sizeof(Addresses) / sizeof(uintptr_t);

/// Lists addresses that lie a fixed number of bytes apart.
class Stride {
 public:
  SPLITFUSE_INLINE explicit Stride(uintptr_t num_bytes)
      : offsets_(load<Addresses>(kSteps) * num_bytes),
        leap_(Addresses{} + kAddresses * num_bytes) {}

  /// Writes `count` of them, at least one, and up to a vector more.
  template <class Address>
  SPLITFUSE_INLINE void list(const std::byte* first, int64_t count, Address* target) const {
    Addresses addresses = reinterpret_cast<uintptr_t>(first) + offsets_;
    const Address* const end = target + count;
    do {
      store(target, addresses);
      addresses += leap_;
    } while ((target += kAddresses) < end);
  }

 private:
  static constexpr uintptr_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7};

  Addresses offsets_;
  Addresses leap_;
};

/// Keys from one source. Key j lies in slot `offset + j` of the pages listed.
struct Segment {
  const KeySource* source = nullptr;
  const int32_t* pages = nullptr;
  int64_t first_page = 0;
  int64_t page_size = INT32_MAX;
  int64_t offset = 0;
  /// Unless this is null, `keys` counts its entries, and those are the keys.
  const int32_t* list = nullptr;
  KeyRange keys{};
  /// Then `keys` counts sinks, which have no position and are never hidden.
  bool is_sinks = false;

  /// A key's page, and its row there.
  [[nodiscard]] SPLITFUSE_INLINE std::pair<int64_t, int64_t> place_of(int64_t key) const {
    const int64_t slot = offset + key;
    const int shift = std::countr_zero(static_cast<uint64_t>(page_size));
    const int64_t column = page_size >> shift == 1 ? slot >> shift : slot / page_size;
    return {pages[first_page + column], slot - column * page_size};
  }
};

/// Some keys of a segment, for one head.
struct Region {
  const Segment* segment = nullptr;
  KeyRange keys{};
  int32_t head = 0;

  [[nodiscard]] const KeySource& source() const { return *segment->source; }
  [[nodiscard]] int size() const { return keys.hi - keys.lo; }

  [[nodiscard]] bool is_listed() const { return segment->list != nullptr; }

  /// Calls visit(its first row, index in the region, count) for each run of keys in a page.
  /// The region must not be listed.
  template <class Visit>
  SPLITFUSE_INLINE void for_each_run(const PagedRows& paged, const Visit& visit) const {
    const int64_t page_size = segment->page_size;
    const int64_t page_stride = paged.page_stride;
    const int64_t slot = segment->offset + keys.lo;
    const int32_t* page = segment->pages + (segment->first_page + slot / page_size);
    const std::byte* const of_head = paged.at(0, head, 0);
    int64_t skipped = slot % page_size * paged.row_stride;
    int64_t room = page_size - slot % page_size;
    for (int64_t index = 0, end = size(); index < end; index += room, room = page_size, skipped = 0)
      visit(of_head + (*page++ * page_stride + skipped), index, std::min(end - index, room));
  }

  /// Writes the addresses of its rows, and up to a vector more. The region must not be listed.
  SPLITFUSE_INLINE void list_rows(const PagedRows& paged, const std::byte** rows) const {
    const Stride stride(paged.row_stride);
    for_each_run(paged, [&](const std::byte* first, int64_t index, int64_t count) {
      stride.list(first, count, rows + index);
    });
  }

  /// Calls visit(page, row, index in the region) for each key of a list. To look for runs in it
  /// would cost more in wrong guesses than it saves.
  template <class Visit>
  SPLITFUSE_INLINE void for_each_listed(const Visit& visit) const {
    const Segment from = *segment;  // A copy stays in registers.
    for (int index = 0, end = size(), first = keys.lo; index < end; ++index) {
      const auto [page, row] = from.place_of(from.list[first + index]);
      visit(page, row, index);
    }
  }
};

/// A region of up to `kMaxTileKeys` keys, located. Every array has a vector to spare.
struct KeyTile : Region {
  using Rows = const std::byte * [kMaxTileKeys + kLanes];

  alignas(kCacheLine) Rows key_rows;
  Rows rope_rows;
  Rows value_rows;
  float key_scales[kMaxTileKeys + kLanes];
  float value_scales[kMaxTileKeys + kLanes];

  [[nodiscard]] int padded_size() const { return (size() + kKeyPadding - 1) & -kKeyPadding; }

  /// Null if the source has none.
  [[nodiscard]] const float* dynamic_key_scales() const {
    return source().key_scale ? key_scales : nullptr;
  }
  [[nodiscard]] const float* dynamic_value_scales() const {
    return source().value_scale ? value_scales : nullptr;
  }

  [[gnu::flatten]] void locate(const Region& region) {
    Region::operator=(region);
    is_listed() ? locate_listed() : locate_runs();
    for (int index = size(); index < padded_size(); ++index) {
      key_rows[index] = rope_rows[index] = value_rows[index] = kZeroRow;
      key_scales[index] = value_scales[index] = 0;
    }
  }

 private:
  SPLITFUSE_INLINE void locate_runs() {
    const KeySource& from = source();
    list_rows(from.keys, key_rows);
    list_rows(from.values, value_rows);
    if (from.rope) list_rows(from.rope, rope_rows);
    if (from.key_scale) copy_scales(from.key_scale, key_scales);
    if (from.value_scale) copy_scales(from.value_scale, value_scales);
  }

  [[gnu::noinline]] void locate_listed() {
    const KeySource& from = source();
    for_each_listed([&](int64_t page, int64_t row, int index) {
      key_rows[index] = from.keys.at(page, head, row);
      value_rows[index] = from.values.at(page, head, row);
      if (from.rope) rope_rows[index] = from.rope.at(page, head, row);
      if (from.key_scale) key_scales[index] = load<float>(from.key_scale.at(page, head, row));
      if (from.value_scale) value_scales[index] = load<float>(from.value_scale.at(page, head, row));
    });
  }

  SPLITFUSE_INLINE void copy_scales(const PagedRows& paged, float* scales) const {
    const int64_t stride = paged.row_stride / int64_t{sizeof(float)};
    for_each_run(paged, [&](const std::byte* row, int64_t index, int64_t count) {
      const auto* first = reinterpret_cast<const float*>(row);
      if (stride == 1) {
        for (int64_t key = 0; key < count; key += kLanes)
          store(scales + index + key, widen(first + key, count - key));
      } else if (stride == 0) {
        for (int64_t key = 0; key < count; key += kLanes)
          store(scales + index + key, splat(*first));
      } else {
        for (int64_t key = 0; key < count; ++key) scales[index + key] = first[key * stride];
      }
    });
  }
};

SPLITFUSE_TARGET_END
