#pragma once

// The streaming kernel for a plain decode, which memory bounds. Cached keys whose scores stay as
// they are need no tiles. They go in short slices, with so little between them that memory never
// waits:
//
//     softmax(i) | scores(i + 1), fetching later keys | values(i), fetching later values
//
// Tiles take the sinks and new keys. Slices are 1.2 to 1.3 times as fast as tiles on Ice Lake. On
// Zen 5 they are more than that for keys in the L3 cache, and a twentieth faster from memory.

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "cpu/attention/non_finite_values.hpp"
#include "cpu/attention/score_rules.hpp"
#include "cpu/attention/slices.hpp"
#include "cpu/kernels/pipelined_products.hpp"
#include "cpu/kernels/streaming.hpp"

SPLITFUSE_TARGET_BEGIN

class PipelinedKernel : public StreamingKernel {
 public:
  static constexpr bool kIsAvailable = Target::kPipelines;

  static bool serves(const Call& call, const Span& span) {
    return reads(call, call.rows_of(span)) && ScoreRules::are_plain(call, span);
  }

  PipelinedKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : StreamingKernel(call, work, num_rows) {
    by_channels_ = num_rows <= 4;  // So that a head has one block.
  }

  [[nodiscard]] int query_words() const { return words_.stride * (has_two_forms() ? 2 : 1); }

  void load_queries(const ItemRows& rows, const Block& block) const {
    StreamingKernel::load_queries(rows, block);
    if (!has_two_forms()) return;
    arrange_channels(work_.staging, block.width, words_.stride, unzips_keys_, slice_queries(block));
  }

  [[gnu::noinline, gnu::flatten]] void attend_plain(std::span<Block> blocks, const Region& keys,
                                                    const float* stands_for) const {
    const SliceSizes sizes = SliceSizes::of(keys);
    SliceWork work{call_.cache.keys, call_.cache.values,      0, work_.scores, work_.weights,
                   stands_for,       sizes.fetches_whole_rows};
    const Stages stages = stages_for(blocks[0].num_rows);
    const auto score = [&](const Slice& slice) {
      work.factor = call_.scale * kLog2E * scale_of(call_.cache.key_scale, slice.head);
      stages.score(work, slice_queries(blocks[slice.head - keys.head]),
                   {slice.keys, slice.keys + sizes.keys_ahead, slice.size});
    };
    Slices slices(keys, blocks[0].seen_by_all.hi, static_cast<int>(blocks.size()), sizes);
    const Slice* now = slices.next();
    const Slice* next = slices.next();
    score(*now);
    while (now != nullptr) {
      Block& block = blocks[now->head - keys.head];
      stages.weigh(work, block, *now);
      const Slice* later = next != nullptr ? slices.next() : nullptr;
      if (next != nullptr) score(*next);
      if (hides_non_finite(block, *now)) {
        add_row_by_row(stages, work, block, *now);
      } else {
        stages.add(work, block, {now->values, now->values + sizes.values_ahead, now->size}, 0);
      }
      now = std::exchange(next, later);
    }
    for (const Block& block : blocks) finish_outputs(block);
  }

 private:
  /// With more, arithmetic is the limit, and long tiles store the sums less often.
  static constexpr int kMaxRows = 8;
  static constexpr int kMaxFloat8Rows = 4;  ///< It is decoded four vectors at a time.

  struct Stages {
    void (*score)(const SliceWork& work, const float* queries, const SliceRows& rows);
    void (*weigh)(const SliceWork& work, Block& block, const Slice& slice);
    void (*add)(const SliceWork& work, const Block& block, const SliceRows& rows, int64_t channel);
  };

  static bool reads(const Call& call, int64_t num_rows) {
    const auto reads_part = [&](const PagedRows& rows) {
      if (UnzippingFloat8Table::reads(rows))
        return num_rows <= kMaxFloat8Rows && may_unzip_keys(call);
      return num_rows <= kMaxRows && rows.dim % kLanes == 0 && rows.row_bytes >= kCacheLine &&
             (Decoder<BFloat16>::reads(rows) || Decoder<Float16>::reads(rows) ||
              Decoder<float>::reads(rows));
    };
    // Values that lie in the keys would leave memory idle for half of the time.
    return !call.cache.rope && !call.cache.values_in_keys && reads_part(call.cache.keys) &&
           reads_part(call.cache.values);
  }

  /// Of these formats only fp8 has scales, and then one for a whole head.
  static float scale_of(const PagedRows& scales, int head) {
    return scales ? load<float>(scales.at(0, head, 0)) : 1;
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
  [[nodiscard]] SPLITFUSE_INLINE Stages stages_for(int num_rows) const {
    if constexpr (Rows > 0)
      return num_rows < Rows ? stages_for<Rows - 1>(num_rows) : stages_of<Rows>();
    return {};
  }

  template <int Rows>
  [[nodiscard]] SPLITFUSE_INLINE Stages stages_of() const {
    using S = Shape<std::bit_ceil(unsigned{Rows})>;
    Stages stages{nullptr, weigh_slice<S, false>, nullptr};
    with_slice_decoder<Rows>(call_.cache.keys, unzips_keys_, [&]<class Decode>(Decode /*decode*/) {
      if constexpr (Rows > 4 && kReadsWords<Decode>) {
        stages.score = score_slice_by_quads<S, false>;
      } else {
        stages.score = score_slice<S, Rows, Decode>;
      }
    });
    with_slice_decoder<Rows>(call_.cache.values, may_unzip(call_.cache.values),
                             [&]<class Decode>(Decode /*decode*/) {
                               stages.add = add_slice_for<false, Rows, Decode>(call_.value_dim);
                             });
    if constexpr (Target::kBf16Dot) {
      if (words_.pairs) stages.score = score_slice<S, Rows, StoredPairs>;
      if constexpr (Rows > 4) {
        if (words_.pairs && !has_two_forms()) stages.score = score_slice_by_quads<S, true>;
      }
    }
    if constexpr (kMayPair<S>) {
      if (pairs_values(Rows)) {
        stages.weigh = weigh_slice<S, true>;
        stages.add = add_slice_for<true, Rows, Decoder<BFloat16>>(call_.value_dim);
      }
    }
    return stages;
  }

  /// Over four rows go by quads in tiles. Slices do that only with keys that need no converting.
  [[nodiscard]] bool has_two_forms() const {
    return !by_channels_ && !is_whole_lines(call_.cache, words_);
  }
  [[nodiscard]] bool pairs_values(int num_rows) const {
    return num_rows > 1 && values_in_pairs(call_, call_.cache);
  }
  [[nodiscard]] float* slice_queries(const Block& block) const {
    return block.queries + (has_two_forms() ? block.width * words_.stride : 0);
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
  [[gnu::noinline, gnu::cold]] void add_row_by_row(const Stages& stages, const SliceWork& work,
                                                   const Block& block, const Slice& slice) const {
    const int64_t dim = call_.value_dim;
    Block copy = block;
    copy.outputs = work_.staging;
    for (int row = 0; row < block.num_rows; ++row) {
      Slice::Rows seen;
      for (int key = 0; key < slice.size; ++key)
        seen[key] = slice.in_order.lo + key < block.hi[0][row] ? slice.values[key] : kZeroRow;
      std::copy_n(block.outputs, block.num_rows * dim, copy.outputs);
      stages.add(work, copy, {seen, seen, slice.size}, 0);
      std::copy_n(copy.outputs + row * dim, dim, block.outputs + row * dim);
    }
  }

  /// Puts the channels in order, and applies the head's scale.
  void finish_outputs(const Block& block) const {
    if (may_unzip(call_.cache.values)) zip_outputs<kUnzippedRun<false, UnzippingDecoder>>(block);
    if (pairs_values(block.num_rows)) zip_outputs<kUnzippedRun<true, Decoder<BFloat16>>>(block);
    if (!call_.cache.value_scale) return;
    float* const end = block.outputs + block.num_rows * call_.value_dim;
    const float scale = scale_of(call_.cache.value_scale, block.head);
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
};

SPLITFUSE_TARGET_END
