#pragma once

// The orders in which the pipelined kernel takes slices through its stages. All give the same bits.

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/attention/non_finite_values.hpp"
#include "cpu/kernels/slice_stages.hpp"

SPLITFUSE_TARGET_BEGIN

/// Of the formats that slices take, only fp8 has scales, and then one for a whole head.
inline float scale_of_head(const PagedRows& scales, int head) {
  return scales ? load<float>(scales.at(0, head, 0)) : 1;
}

/// For some heads, which have a block each.
class SlicePipeline {
 public:
  SlicePipeline(const Call& call, const Workspace& room, const SliceStages& stages,
                const SliceSizes& sizes, std::span<Block> blocks, const float* stands_for)
      : call_(call),
        room_(room),
        stages_(stages),
        sizes_(sizes),
        blocks_(blocks),
        first_head_(blocks[0].head),
        work_{call.cache.keys, call.cache.values, 0, room.scores, room.weights, stands_for} {}

  SPLITFUSE_INLINE void run(const Region& keys, int num_streamed) {
    Slices slices(keys, num_streamed, static_cast<int>(blocks_.size()), sizes_);
    if (Target::kLongSlices && sizes_.batch > 1) return run_in_batches(slices);
    run_singly(slices);
  }

 private:
  using Batch = std::span<const Slice* const>;

  /// The scores hide the wait for the softmax:  softmax(i) | scores(i + 1) | values(i)
  SPLITFUSE_INLINE void run_singly(Slices& slices) {
    const Slice* now = slices.next();
    const Slice* next = slices.next();
    score(*now, 0, now->size);
    while (now != nullptr) {
      stages_.listed.weigh(work_, block_of(*now), *now);
      const Slice* later = next != nullptr ? slices.next() : nullptr;
      if (next != nullptr) score(*next, 0, next->size);
      add_whole(*now);
      now = std::exchange(next, later);
    }
  }

  /// Memory is slower for a while after each change between keys and values.
  SPLITFUSE_INLINE void run_in_batches(Slices& slices) {
    const Slice* made[2 * SliceSizes::kLongestBatch];
    const int heads = sizes_.heads;
    for (int count = 0;;) {
      while (count < sizes_.batch + heads && (made[count] = slices.next()) != nullptr) ++count;
      const int size = std::min(count, sizes_.batch);
      if (size == 0) return;
      for (int first = 0; first < size; first += heads) score_heads(made, first);
      for (int first = 0; first < size; first += heads) add_heads(made, first);
      count = static_cast<int>(std::copy(made + size, made + count, made) - made);
    }
  }

  /// Both take the slices of `sizes_.heads` heads at the same keys, from batch[first] on.
  SPLITFUSE_INLINE void score_heads(const Slice* const* batch, int first) {
    const int size = batch[first]->size;
    const int piece = sizes_.heads == 1 ? size : sizes_.piece;
    for (int key = 0; key < size; key += piece) {
      for (int index = first; index < first + sizes_.heads; ++index) {
        work_.scores = part_for(index, room_.scores) + key * blocks_[0].width;
        score(*batch[index], key, std::min(piece, size - key));
      }
    }
  }

  SPLITFUSE_INLINE void add_heads(const Slice* const* batch, int first) {
    const Batch slices(batch + first, sizes_.heads);
    const bool in_pieces = slices[0]->in_order.empty();
    work_.piece = {};
    for (int index = 0; index < sizes_.heads; ++index) {
      work_.scores = part_for(first + index, room_.scores);
      work_.weights = part_for(index, room_.weights);
      stages_.listed.weigh(work_, block_of(*slices[index]), *slices[index]);
      if (!in_pieces) add_whole(*slices[index]);
    }
    const int64_t num_sums = blocks_[0].num_rows * call_.value_dim;
    for (int key = 0; in_pieces && key < sizes_.slice; key += sizes_.piece) {
      for (int index = 0; index < sizes_.heads; ++index) {
        work_.weights = part_for(index, room_.weights);
        work_.piece = {key, key + sizes_.piece == sizes_.slice, room_.of_kernel + index * num_sums};
        add(*slices[index], key, sizes_.piece);
      }
    }
  }

  [[nodiscard]] Block& block_of(const Slice& slice) const {
    return blocks_[slice.head - first_head_];
  }

  /// Of the room for scores or weights.
  [[nodiscard]] float* part_for(int index_in_batch, float* room) const {
    static_assert(SliceSizes::kLongestBatch * Slice::kMaxKeys * 8 <= kMaxTileKeys * kRowStep);
    return room + index_in_batch * Slice::kMaxKeys * blocks_[0].width;
  }

  SPLITFUSE_INLINE void score(const Slice& slice, int first, int count) {
    work_.factor = call_.scale * kLog2E * scale_of_head(call_.cache.key_scale, slice.head);
    stages_.listed.score(work_, block_of(slice).queries + stages_.queries_at,
                         {slice.keys + first, slice.keys + first + sizes_.keys_ahead, count});
  }

  SPLITFUSE_INLINE void add(const Slice& slice, int first, int count) const {
    stages_.listed.add(work_, block_of(slice),
                       {slice.values + first, slice.values + first + sizes_.values_ahead, count},
                       0);
  }

  SPLITFUSE_INLINE void add_whole(const Slice& slice) const {
    const Block& block = block_of(slice);
    hides_non_finite(block, slice) ? add_row_by_row(block, slice) : add(slice, 0, slice.size);
  }

  [[nodiscard]] SPLITFUSE_INLINE bool hides_non_finite(const Block& block,
                                                       const Slice& slice) const {
    const KeyRange keys = slice.in_order;
    return keys.hi > block.seen_by_all.hi &&
           !are_finite(call_.cache.values, slice.head, slice.values, nullptr,
                       {std::max(block.seen_by_all.hi - keys.lo, 0), keys.size()});
  }

  /// A hidden key has the weight 0, but 0 x NaN is NaN. So each row in turn gets zeros for the
  /// values that it does not see, and keeps its own part of the very same arithmetic.
  [[gnu::noinline, gnu::cold]] void add_row_by_row(const Block& block, const Slice& slice) const {
    const int64_t dim = call_.value_dim;
    Block copy = block;
    copy.outputs = room_.staging;
    for (int row = 0; row < block.num_rows; ++row) {
      Slice::Rows seen;
      for (int key = 0; key < slice.size; ++key)
        seen[key] = slice.in_order.lo + key < block.hi[0][row] ? slice.values[key] : kZeroRow;
      std::copy_n(block.outputs, block.num_rows * dim, copy.outputs);
      stages_.listed.add(work_, copy, {seen, seen, slice.size}, 0);
      std::copy_n(copy.outputs + row * dim, dim, block.outputs + row * dim);
    }
  }

  const Call& call_;
  const Workspace& room_;
  const SliceStages& stages_;
  SliceSizes sizes_;
  std::span<Block> blocks_;
  int first_head_;
  SliceWork work_;
};

SPLITFUSE_TARGET_END
