#pragma once

// The streaming kernel for a plain decode, which memory bounds. Cached keys whose scores stay as
// they are need no tiles. They go in short slices, with so little between them that memory never
// waits. Tiles take the sinks and new keys.
//
// Slices are 1.1 to 1.3 times as fast as tiles on Ice Lake and Zen 3. On Zen 5 they are more than
// that for keys in the L3 cache, and an eighth faster from memory.

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "cpu/attention/score_rules.hpp"
#include "cpu/kernels/slice_pipeline.hpp"
#include "cpu/kernels/streaming.hpp"
#include "cpu/kernels/strided_pipeline.hpp"

SPLITFUSE_TARGET_BEGIN

class PipelinedKernel : public StreamingKernel {
 public:
  static constexpr bool kIsAvailable = Target::kPipelines;

  static bool serves(const Call& call, const Span& span) {
    return reads(call, call.rows_of(span)) && ScoreRules::are_plain(call, span);
  }
  static int64_t scratch_words(const Workspace& work) {
    return std::max<int64_t>(StreamingKernel::scratch_words(work),
                             SliceSizes::kLongestBatch * kMaxRows * work.value_words);
  }

  PipelinedKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : StreamingKernel(call, work, num_rows) {
    by_channels_ = num_rows <= 4;  // So that a head has one block.
    has_two_forms_ = !by_channels_ && (kNarrowSlices || !is_whole_lines(call.cache, words_)) &&
                     (words_.pairs || num_rows <= kMostConvertedByChannels);
  }

  [[nodiscard]] int query_words() const { return words_.stride * (has_two_forms_ ? 2 : 1); }

  void load_queries(const ItemRows& rows, const Block& block) const {
    StreamingKernel::load_queries(rows, block);
    if (!has_two_forms_) return;
    const int num_rows = goes_in_halves(block.num_rows) ? block.width : block.num_rows;
    arrange_channels(work_.staging, block.width, num_rows, words_.stride, unzips_keys_,
                     block.queries + slice_queries_at(block));
  }

  [[gnu::noinline, gnu::flatten]] void attend_plain(std::span<Block> blocks, const Region& keys,
                                                    const float* stands_for) const {
    // Heads that lie side by side are read together, up to a batch of them.
    const bool in_groups = Target::kLongSlices && call_.cache.keys.has_heads_side_by_side();
    const size_t most = in_groups ? SliceSizes::kLongestBatch : blocks.size();
    for (size_t first = 0; first < blocks.size(); first += most) {
      const std::span group = blocks.subspan(first, std::min(most, blocks.size() - first));
      attend_heads(group, {keys.segment, keys.keys, group[0].head}, stands_for);
    }
    for (const Block& block : blocks) finish_outputs(block);
  }

 private:
  /// With more, arithmetic is the limit, and long tiles store the sums less often.
  static constexpr int kMaxRows = 8;
  static constexpr int kMaxFloat8Rows = 4;  ///< It is decoded four vectors at a time.
  /// Over four rows go by quads in tiles. For keys that need converting, slices start that later.
  /// Narrow slices never do.
  static constexpr int kMostConvertedByChannels = Target::kShufflesKeys ? 6 : kMaxRows;

  SPLITFUSE_INLINE void attend_heads(std::span<Block> blocks, Region region,
                                     const float* stands_for) const {
    const auto num_heads = static_cast<int>(blocks.size());
    const auto sizes = SliceSizes::of(region, num_heads, blocks[0].width);
    const SliceStages stages = stages_for(blocks[0], sizes.is_cached);
    int num_streamed = Slices::count_streamed(region, blocks[0].seen_by_all.hi);
    if (Target::kLongSlices && sizes.is_cached) {
      const KeyRange streams{region.keys.lo, region.keys.lo + num_streamed};
      const StridedPipeline strided(call_, work_, stages, {region.segment, streams});
      if (strided.serves(num_heads)) {
        strided.run(blocks);
        region.keys.lo += std::exchange(num_streamed, 0);
      }
    }
    if (region.keys.empty()) return;
    SlicePipeline(call_, work_, stages, sizes, blocks, stands_for).run(region, num_streamed);
  }

  static bool reads(const Call& call, int64_t num_rows) {
    const auto reads_part = [&](const PagedRows& rows) {
      if (UnzippingFloat8Table::reads(rows))
        return num_rows <= kMaxFloat8Rows && may_unzip_keys(call);
      return num_rows <= kMaxRows && rows.dim % kLine == 0 && rows.row_bytes >= kCacheLine &&
             (Decoder<BFloat16>::reads(rows) || Decoder<Float16>::reads(rows) ||
              Decoder<float>::reads(rows));
    };
    // Values that lie in the keys would leave memory idle for half of the time.
    return !call.cache.rope && !call.cache.values_in_keys && reads_part(call.cache.keys) &&
           reads_part(call.cache.values);
  }

  template <int Rows, class Use>
  SPLITFUSE_INLINE static void with_slice_decoder(const PagedRows& rows, bool unzips,
                                                  const Use& use) {
    if constexpr (kUnzips && Target::kByteTables && Rows <= kMaxFloat8Rows) {
      if (is_float8(rows)) return use(UnzippingFloat8Table());
    }
    if constexpr (kUnzips) {
      if (unzips) return use(UnzippingDecoder());
    }
    with_float_decoder(rows.format->element, use);
  }

  template <int Rows = kIsAvailable ? kMaxRows : 0>
  [[nodiscard]] SPLITFUSE_INLINE SliceStages stages_for(const Block& block, bool is_cached) const {
    if constexpr (Rows > 0) {
      constexpr int kPadded = goes_in_halves(Rows) ? 8 : Rows;
      return block.num_rows < Rows ? stages_for<Rows - 1>(block, is_cached)
                                   : stages_of<kPadded>(block, is_cached);
    }
    return {};
  }

  template <int Rows>
  [[nodiscard]] SPLITFUSE_INLINE SliceStages stages_of(const Block& block, bool is_cached) const {
    using S = Shape<std::bit_ceil(unsigned{Rows})>;
    SliceStages stages{.queries_at = slice_queries_at(block)};
    with_slice_decoder<Rows>(call_.cache.keys, unzips_keys_, [&]<class Decode>(Decode /*decode*/) {
      if constexpr (Rows > (kReadsWords<Decode> && !kNarrowSlices ? 4 : kMostConvertedByChannels)) {
        stages.score_by_quads<S, Decode>();
      } else {
        stages.score_by_channels<S, Rows, Decode>(call_.head_dim);
      }
    });
    with_slice_decoder<Rows>(
        call_.cache.values, may_unzip(call_.cache.values), [&]<class Decode>(Decode /*decode*/) {
          stages.weigh_and_add<S, false, Rows, Decode>(call_.value_dim, is_cached);
        });
    if constexpr (Target::kBf16Dot) {
      if (words_.pairs) stages.score_by_channels<S, Rows, StoredPairs>(call_.head_dim);
      if constexpr (Rows > 4) {
        if (words_.pairs && !has_two_forms_) stages.score_by_quads<S, StoredPairs>();
      }
    }
    if constexpr (kMayPair<S>) {
      if (pairs_values(Rows))
        stages.weigh_and_add<S, true, Rows, Decoder<BFloat16>>(call_.value_dim, is_cached);
    }
    return stages;
  }

  [[nodiscard]] bool pairs_values(int num_rows) const {
    return num_rows > 1 && values_in_pairs(call_, call_.cache);
  }
  [[nodiscard]] int slice_queries_at(const Block& block) const {
    return has_two_forms_ ? block.width * words_.stride : 0;
  }

  /// Puts the channels in order, and applies the head's scale.
  void finish_outputs(const Block& block) const {
    if (may_unzip(call_.cache.values)) zip_outputs<kUnzippedRun<false, UnzippingDecoder>>(block);
    if (pairs_values(block.num_rows)) zip_outputs<kUnzippedRun<true, Decoder<BFloat16>>>(block);
    if (!call_.cache.value_scale) return;
    float* const end = block.outputs + block.num_rows * call_.value_dim;
    const float scale = scale_of_head(call_.cache.value_scale, block.head);
    for (float* at = block.outputs; at < end; at += kLanes) store(at, load(at) * scale);
  }

  template <int Run>
  void zip_outputs(const Block& block) const {
    const int64_t dim = call_.value_dim;
    for (float* row = block.outputs; row < block.outputs + block.num_rows * dim; row += dim) {
      for (float* at = row; at + kLanes < row + dim; at += 2 * kLanes) {
        Floats even = load(at);
        Floats odd = load(at + kLanes);
        zip<Run>(even, odd, LaneIndices{});
        store(at, even);
        store(at + kLanes, odd);
      }
    }
  }

  bool has_two_forms_;  ///< Of the queries: by quads for tiles, and by channels for slices.
};

SPLITFUSE_TARGET_END
