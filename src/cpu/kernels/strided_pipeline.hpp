#pragma once

// Takes the streams of keys that seem cached through the strided stages.

#include <span>

#include "cpu/kernels/slice_stages.hpp"

SPLITFUSE_TARGET_BEGIN

class StridedPipeline {
 public:
  StridedPipeline(const Call& call, const Workspace& room, const SliceStages& stages,
                  const Region& streams)
      : stages_(stages), streams_(streams), work_{call.cache.keys,
                                                  call.cache.values,
                                                  call.scale * kLog2E,
                                                  room.scores,
                                                  room.weights,
                                                  nullptr,
                                                  {.sums = room.of_kernel}} {}

  /// No stream may leave its page within a slice, and the CPU's prefetcher needs rows without gaps.
  [[nodiscard]] bool serves(int num_heads) const {
    constexpr int kMostHeads = 4;  // Both keep their turns close together.
    constexpr int64_t kWidestRow = 1024;
    const Segment& segment = *streams_.segment;
    const int64_t slot = segment.offset + streams_.keys.lo;
    const bool stays = (slot | segment.page_size) % kRowsPerSlice == 0 ||
                       slot + streams_.size() <= segment.page_size;
    const auto is_dense = [&](const PagedRows& rows) {
      if (!rows.has_heads_side_by_side())
        return rows.row_stride == rows.row_bytes && rows.head_stride % 4 == 0;
      return rows.row_stride == num_heads * rows.row_bytes && num_heads <= kMostHeads &&
             rows.row_stride <= kWidestRow;
    };
    return stages_.strided.score != nullptr && stages_.strided.add != nullptr && stays &&
           !streams_.keys.empty() && is_dense(work_.keys) && is_dense(work_.values);
  }

  SPLITFUSE_INLINE void run(std::span<Block> blocks) const {
    if (work_.keys.has_heads_side_by_side() && blocks[0].num_rows <= StridedRows::kMostRowsInTurns)
      return run_together(blocks);
    for (Block& block : blocks) run_together({&block, 1});
  }

 private:
  static constexpr int kRowsPerSlice = StridedRows::kKeys / StridedRows::kStreams;

  /// In the order of `SlicePipeline::run_singly`.
  [[gnu::noinline]] void run_together(std::span<Block> blocks) const {
    const auto [score, weigh, add] = stages_.strided;
    const int length = streams_.size() / StridedRows::kStreams;
    const int head = blocks[0].head;
    StridedRows keys{{}, blocks};
    StridedRows values[2] = {keys, keys};
    for (int done = 0, turn = 0; done <= length; done += kRowsPerSlice, turn ^= 1) {
      if (done != 0) weigh(work_, blocks);
      if (done != length) {
        SPLITFUSE_UNROLL
        for (int stream = 0; stream < StridedRows::kStreams; ++stream) {
          const auto [page, row] =
              streams_.segment->place_of(streams_.keys.lo + stream * length + done);
          keys.first[stream] = work_.keys.at(page, head, row);
          values[turn].first[stream] = work_.values.at(page, head, row);
        }
        score(work_, keys);
      }
      if (done != 0) add(work_, values[turn ^ 1], 0);
    }
  }

  const SliceStages& stages_;
  Region streams_;
  SliceWork work_;
};

SPLITFUSE_TARGET_END
