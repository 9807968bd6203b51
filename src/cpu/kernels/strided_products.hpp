#pragma once

// The pipelined kernel's stages for keys in the CPU's caches, where each instruction shows. They
// give the bits of `pipelined_products.hpp`, but step through the rows of a slice's streams by
// their stride. So they need no lists.

#include <bit>
#include <span>
#include <type_traits>

#include "cpu/kernels/pipelined_products.hpp"

SPLITFUSE_TARGET_BEGIN

/// The keys, or values, of a whole slice. Several heads take turns every few keys, so that rows
/// which lie side by side are read in about the order of their addresses. Each head has its part
/// of the scores and the weights.
struct StridedRows {
  static constexpr int kStreams = 4;
  static constexpr int kKeys = Slice::kMaxKeys;
  /// With more rows, their turns would cost too much arithmetic.
  static constexpr int kMostRowsInTurns = 2;

  const std::byte* first[kStreams];  ///< Of each stream, for the first head.
  std::span<Block> blocks;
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
  const std::span blocks =
      slice.blocks.first(Rows <= slice.kMostRowsInTurns ? slice.blocks.size() : 1);
  KeyGroup<kStreams, kPrefetchesStrided<Rows, Decode>> keys;
  SPLITFUSE_UNROLL
  for (int stream = 0; stream < kStreams; ++stream) {
    keys.now[stream] = slice.first[stream];
    keys.later[stream] = slice.first[stream] + work.keys.row_stride;
  }
  for (int64_t step = 0; step < slice.kKeys / kStreams; step += kKeys / kStreams) {
    float* scores = work.scores + step * kStreams * S::kWidth;
    int64_t start = step * row_step;
    for (const Block& block : blocks) {
      Floats folded[kKeys * Rows / 4];
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; key += kStreams) {
        multiply_keys<S, Rows>(decode, block.queries, keys,
                               as_index(start + key / kStreams * row_step), dim,
                               folded + key * Rows / 4);
      }
      write_folded<S, Rows, kKeys>(folded, factor, scores);
      scores += slice.kKeys * S::kWidth;
      start += head_step;
    }
  }
}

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

/// Adds a value of each stream, `start` channels after its first. Returns the next weights.
template <bool Pairs, class Decode, int Rows, int Vectors>
SPLITFUSE_INLINE const float* add_step(const StridedRows& rows, int64_t start, const float* weights,
                                       Floats (&sums)[Rows][Vectors]) {
  start = as_index(start);
  SPLITFUSE_UNROLL
  for (int key = 0; key < StridedRows::kStreams; key += Pairs ? 2 : 1) {
    add_products<Pairs>(Decode(), rows.first + key, start, weights, sums);
    weights += std::bit_ceil(unsigned{Rows});
  }
  return weights;
}

/// One pass, for one head.
template <bool Pairs, int Rows, class Decode, int Vectors>
SPLITFUSE_INLINE void add_alone(const SliceWork& work, const StridedRows& rows, int64_t channel) {
  const int64_t row_step = work.values.row_stride / kChannelBytes<Decode>;
  Floats sums[Rows][Vectors] = {};
  const float* weights = work.weights;
  int64_t start = channel;
  for (int step = 0; step < rows.kKeys / rows.kStreams; ++step, start += row_step) {
    if constexpr (kPrefetchesStrided<Rows, Decode>) {
      const int64_t later = as_index(start + 2 * row_step);
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; vector += kVectorsPerLine<Decode>)
        QuadRows(rows.first).prefetch((later + vector * kLanes) * kChannelBytes<Decode>);
    }
    weights = add_step<Pairs, Decode>(rows, start, weights, sums);
  }
  settle(sums);
  add_sums(sums, rows.blocks[0], channel, work.values.dim);
}

/// One pass, for heads that take turns every two steps. Their sums wait in memory.
template <bool Pairs, int Rows, class Decode, int Vectors>
SPLITFUSE_INLINE void add_in_turns(const SliceWork& work, const StridedRows& rows,
                                   int64_t channel) {
  constexpr int kWords = Rows * Vectors * kLanes;
  const int64_t row_step = work.values.row_stride / kChannelBytes<Decode>;
  const int64_t head_step = work.values.head_stride / kChannelBytes<Decode>;
  float* const waiting = work.piece.sums;
  float* const end = waiting + rows.blocks.size() * kWords;
  Floats sums[Rows][Vectors] = {};
  for (float* kept = waiting; kept != end; kept += kWords) keep_sums(sums, kept);
  for (int64_t step = 0; step < rows.kKeys / rows.kStreams; step += 2) {
    const float* weights = work.weights + step * rows.kStreams / (Pairs ? 2 : 1) * Rows;
    int64_t start = step * row_step + channel;
    for (float* kept = waiting; kept != end; kept += kWords) {
      resume_sums(kept, sums);
      add_step<Pairs, Decode>(rows, start + row_step,
                              add_step<Pairs, Decode>(rows, start, weights, sums), sums);
      keep_sums(sums, kept);
      weights += rows.kKeys * Rows;
      start += head_step;
    }
  }
  for (int64_t head = 0; head < std::ssize(rows.blocks); ++head) {
    resume_sums(waiting + head * kWords, sums);
    add_sums(sums, rows.blocks[head], channel, work.values.dim);
  }
}

/// As `add_slice`.
template <bool Pairs, int Rows, class Decode, int Vectors>
[[gnu::noinline]] void add_strided(const SliceWork& work, const StridedRows& slice,
                                   int64_t channel) {
  constexpr Passes kPasses = slice_passes_for(Rows, Pairs);
  const int64_t dim = work.values.dim;
  const StridedRows rows = slice;  // A copy stays in registers.
  for (; kPasses.take((dim - channel) / kLanes) == Vectors; channel += Vectors * kLanes) {
    Rows <= rows.kMostRowsInTurns&& rows.blocks.size() > 1
        ? add_in_turns<Pairs, Rows, Decode, Vectors>(work, rows, channel)
        : add_alone<Pairs, Rows, Decode, Vectors>(work, rows, channel);
    if (channel + Vectors * kLanes == dim) return;
  }
  if constexpr (Vectors > kVectorsPerRead<Decode>)
    add_strided<Pairs, Rows, Decode, kPasses.after(Vectors)>(work, slice, channel);
}

SPLITFUSE_TARGET_END
