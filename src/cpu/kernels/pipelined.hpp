#pragma once

// The streaming kernel for a plain decode, which memory bounds. The keys that every row sees, with
// their scores as they are, need no tiles. They go in slices so short that the next one fits the L1
// cache too, and with so little between them that memory never waits:
//
//     softmax of slice i | scores of i + 1, fetching the keys of i + 2 | values of i, fetching i +
//     1
//
// On Ice Lake that is 1.2 to 1.3 times as fast. The few keys that are left go in tiles.

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "cpu/attention/slices.hpp"
#include "cpu/kernels/pipelined_products.hpp"
#include "cpu/kernels/streaming.hpp"

SPLITFUSE_TARGET_BEGIN

class PipelinedKernel : public StreamingKernel {
 public:
  static constexpr bool kIsAvailable = Target::kPipelines;

  static bool serves(const Call& call, const Span& span) {
    const bool has_plain_scores = call.softcap == 0 && !call.alibi_slopes && !call.selected &&
                                  !span.may_skip && !call.batch->requests[span.request].branches();
    const auto sees_first_key = [&](const Token& token) {
      return !token.needs_masks && token.visible.lo == span.keys.lo;
    };
    return call.rows_of(span) <= kMaxRows && has_plain_scores && reads(call.cache.keys) &&
           reads(call.cache.values) && !call.cache.rope &&
           std::all_of(call.tokens + span.first_token,
                       call.tokens + span.first_token + span.num_tokens, sees_first_key);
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

  [[gnu::noinline, gnu::flatten]] void attend_plain(std::span<Block> blocks,
                                                    const Region& keys) const {
    const SliceWork work{call_.head_dim, call_.value_dim, call_.scale * kLog2E, work_.scores,
                         work_.weights};
    const Stages stages = stages_for(blocks[0].num_rows);
    const auto score = [&](const Slice* slice, const Slice* later) {
      stages.score(work, slice_queries(blocks[slice->head - keys.head]),
                   {slice->keys, later->keys, slice->size});
    };
    Slices slices(keys, static_cast<int>(blocks.size()), slice_keys());
    const Slice* now = slices.next();
    const Slice* next = slices.next();
    score(now, next);
    for (bool is_last = false; !is_last;) {
      is_last = next == now;
      Block& block = blocks[now->head - keys.head];
      stages.weigh(work, block, now->size);
      const Slice* later = slices.next();
      if (!is_last) score(next, later);
      stages.add(work, block, {now->values, next->values, now->size}, 0);
      now = std::exchange(next, later);
    }
    if (!may_unzip(call_.cache.values)) return;
    for (const Block& block : blocks) zip_outputs(block);
  }

 private:
  /// With more, arithmetic is the limit, and long tiles store the sums less often.
  static constexpr int kMaxRows = 8;

  struct Stages {
    void (*score)(const SliceWork& work, const float* queries, const SliceRows& rows);
    void (*weigh)(const SliceWork& work, Block& block, int count);
    void (*add)(const SliceWork& work, const Block& block, const SliceRows& rows, int64_t channel);
  };

  static bool reads(const PagedRows& rows) {
    return rows.dim % kLanes == 0 && rows.row_bytes >= kCacheLine &&
           (Decoder<BFloat16>::reads(rows) || Decoder<Float16>::reads(rows) ||
            Decoder<float>::reads(rows));
  }

  template <class Use>
  SPLITFUSE_INLINE static void with_slice_decoder(const PagedRows& rows, bool unzips,
                                                  const Use& use) {
    unzips ? use(UnzippingDecoder()) : with_float_decoder(rows.format->element, use);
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
    Stages stages{nullptr, weigh_slice<S>, nullptr};
    with_slice_decoder(call_.cache.keys, unzips_keys_, [&]<class Decode>(Decode /*decode*/) {
      if constexpr (Rows > 4 && std::is_same_v<Decode, Decoder<float>>) {
        stages.score = score_slice_by_quads<S>;
      } else {
        stages.score = score_slice<S, Rows, Decode>;
      }
    });
    with_slice_decoder(
        call_.cache.values, may_unzip(call_.cache.values),
        [&]<class Decode>(Decode /*decode*/) { stages.add = add_slice<Rows, Decode>; });
    return stages;
  }

  /// Over four rows go by quads in tiles. Slices do that only with keys that need no converting.
  [[nodiscard]] bool has_two_forms() const {
    return !by_channels_ && !Decoder<float>::reads(call_.cache.keys);
  }
  [[nodiscard]] float* slice_queries(const Block& block) const {
    return block.queries + (has_two_forms() ? block.width * words_.stride : 0);
  }

  [[nodiscard]] int slice_keys() const {
    constexpr int64_t kMostBytes = 12 << 10;
    int keys = Slice::kMaxKeys;
    while (keys > Slice::kKeyStep && keys * call_.cache.bytes_per_key() > kMostBytes) keys /= 2;
    return keys;
  }

  void zip_outputs(const Block& block) const {
    for (int at = 0; at < block.num_rows * call_.value_dim; at += 2 * kLanes) {
      Floats even = load(block.outputs + at);
      Floats odd = load(block.outputs + at + kLanes);
      zip(even, odd, LaneIndices{});
      store(block.outputs + at, even);
      store(block.outputs + at + kLanes, odd);
    }
  }
};

SPLITFUSE_TARGET_END
