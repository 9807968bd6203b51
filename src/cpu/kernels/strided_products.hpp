#pragma once

// The pipelined kernel's stages for keys in the CPU's caches, where each instruction shows. They
// give the bits of `pipelined_products.hpp`, but step through the rows of a slice's streams by
// their stride. So they need no lists.

#include <bit>
#include <span>
#include <type_traits>

#include "cpu/kernels/pipelined_products.hpp"

SPLITFUSE_TARGET_BEGIN

/// The keys, or values, of a whole slice, for a few heads that take turns piece by piece. Each head
/// has its part of the scores, the weights and the waiting sums.
struct StridedRows {
  static constexpr int kStreams = 4;
  static constexpr int kKeys = Slice::kMaxKeys;

  const std::byte* first[kStreams];  ///< Of each stream, for the first head.
  std::span<Block> blocks;
  int64_t piece;
};

/// With few products to a line, the CPU looks far enough ahead by itself. Otherwise each stream
/// prefetches a row or two ahead, even where that is past its page.
template <int Rows, class Decode>
inline constexpr bool kPrefetchesStrided = Rows > (std::is_same_v<Decode, Decoder<float>> ? 4 : 2);

template <class S, int Rows, class Decode>
[[gnu::noinline]] void score_strided(const SliceWork& work, const StridedRows& slice) {
  constexpr int kKeys = S::kKeysPerVector;
  constexpr int kStreams = StridedRows::kStreams;
  const auto decode = Decode::of(work.keys, 0);
  const int64_t dim = work.keys.dim / (kReadsPairs<Decode> ? 2 : 1);
  const int64_t row_step = work.keys.row_stride / kChannelBytes<Decode>;
  const int64_t head_step = work.keys.head_stride / kChannelBytes<Decode>;
  const float factor = work.factor;
  const auto& [rows, blocks, piece] = slice;
  KeyGroup<kStreams, kPrefetchesStrided<Rows, Decode>> keys;
  SPLITFUSE_UNROLL
  for (int stream = 0; stream < kStreams; ++stream) {
    keys.now[stream] = rows[stream];
    keys.later[stream] = rows[stream] + work.keys.row_stride;
  }
  for (int64_t first = 0; first < slice.kKeys; first += piece) {
    for (int64_t head = 0; head < std::ssize(blocks); ++head) {
      const float* queries = blocks[head].queries;
      float* scores = work.scores + (head * slice.kKeys + first) * S::kWidth;
      const float* const end = scores + piece * S::kWidth;
      int64_t start = head * head_step + first / slice.kStreams * row_step;
      do {
        Floats folded[kKeys * Rows / 4];
        SPLITFUSE_UNROLL
        for (int key = 0; key < kKeys; key += kStreams, start += row_step)
          multiply_keys<S, Rows>(decode, queries, keys, as_index(start), dim,
                                 folded + key * Rows / 4);
        write_folded<S, Rows, kKeys>(folded, factor, scores);
        scores += kLanes;
      } while (scores != end);
    }
  }
}

/// For one head, in one piece.
template <class S, class Decode>
[[gnu::noinline]] void score_strided_by_quads(const SliceWork& work, const StridedRows& slice) {
  constexpr int kVectors = S::kWidth / kQuads;
  const int64_t dim = work.keys.dim / (kReadsPairs<Decode> ? 2 : 1);
  const int64_t row_step = work.keys.row_stride / kChannelBytes<Decode>;
  const ScoreWriter writer{work.scores, nullptr, work.factor};
  const QuadRows rows(slice.first);
  for (int64_t first = 0, start = 0; first < slice.kKeys; first += kQuadKeys, start += row_step) {
    QuadSums sums = {};
    const float* queries = slice.blocks[0].queries;
    int64_t channel = start;
    do {
      rows.prefetch(as_index((channel + row_step) * kChannelBytes<Decode>));
      multiply_quads<S, kReadsPairs<Decode>, kVectors>(queries, rows.decoded_at(Decode(), channel),
                                                       sums);
      queries += kLanes * S::kWidth;
    } while ((channel = as_index(channel + kLanes)) != start + dim);
    write_quads<S, kVectors>(sums, first, writer);
  }
}

template <class S, bool Pairs>
[[gnu::noinline]] void weigh_strided(const SliceWork& work, std::span<Block> blocks) {
  for (int64_t head = 0; head < std::ssize(blocks); ++head) {
    const int64_t part = head * StridedRows::kKeys * S::kWidth;
    Softmax<S, Pairs, Slice::kKeyStep> softmax;
    softmax.start_lazily(blocks[head], {0, StridedRows::kKeys}, work.scores + part,
                         work.weights + part);
    softmax.template finish<false>(blocks[head], nullptr);
  }
}

template <bool Pairs, int Rows, class Decode, int Vectors>
[[gnu::noinline]] void add_strided(const SliceWork& work, const StridedRows& slice, int64_t begin) {
  constexpr Passes kPasses = slice_passes_for(Rows, Pairs);
  constexpr int kWidth = std::bit_ceil(unsigned{Rows});
  constexpr int kKeysPerWeight = Pairs ? 2 : 1;
  const auto decode = Decode::of(work.values, 0);
  const int64_t dim = work.values.dim;
  const int64_t row_step = work.values.row_stride / kChannelBytes<Decode>;
  const int64_t head_step = work.values.head_stride / kChannelBytes<Decode>;
  const int64_t end = kPasses.end_of(Vectors, begin, dim);
  const auto [rows, blocks, piece] = slice;
  for (int64_t first = 0; first < slice.kKeys; first += piece) {
    for (int64_t head = 0; head < std::ssize(blocks); ++head) {
      for (int64_t channel = begin; channel < end; channel += Vectors * kLanes) {
        float* const kept = work.piece.sums + (head * dim + channel) * Rows;
        Floats sums[Rows][Vectors] = {};
        if (first != 0) resume_sums(kept, sums);
        const float* weights =
            work.weights + (head * slice.kKeys + first / kKeysPerWeight) * kWidth;
        const float* const last = weights + piece / kKeysPerWeight * kWidth;
        int64_t start = head * head_step + first / slice.kStreams * row_step + channel;
        do {
          start = as_index(start);
          if constexpr (kPrefetchesStrided<Rows, Decode>) {
            const int64_t later = as_index(start + 2 * row_step);
            SPLITFUSE_UNROLL
            for (int vector = 0; vector < Vectors; vector += kVectorsPerLine<Decode>)
              QuadRows(rows).prefetch((later + vector * kLanes) * kChannelBytes<Decode>);
          }
          SPLITFUSE_UNROLL
          for (int key = 0; key < StridedRows::kStreams; key += kKeysPerWeight, weights += kWidth)
            add_products<Pairs>(decode, rows + key, start, weights, sums);
          start += row_step;
        } while (weights != last);
        settle(sums);
        first + piece < slice.kKeys ? keep_sums(sums, kept)
                                    : add_sums(sums, blocks[head], channel, dim);
      }
    }
  }
  if constexpr (Vectors > kVectorsPerRead<Decode>) {
    if (end != dim) add_strided<Pairs, Rows, Decode, kPasses.after(Vectors)>(work, slice, end);
  }
}

SPLITFUSE_TARGET_END
