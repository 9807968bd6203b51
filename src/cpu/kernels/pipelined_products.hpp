#pragma once

// The pipelined kernel's two products, for one slice of keys. Each line that they read has its
// like in a later slice prefetched, so memory keeps pace with the arithmetic without any counting.

#include <algorithm>
#include <bit>
#include <type_traits>

#include "cpu/attention/score_rules.hpp"
#include "cpu/attention/slices.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/kernels/streaming_scores.hpp"
#include "cpu/kernels/streaming_values.hpp"

SPLITFUSE_TARGET_BEGIN

/// AVX2 has half the registers, each half as wide. `narrow_products.hpp` has what that changes.
inline constexpr bool kNarrowSlices = kLanes == 8;

/// With heads of this size, counting the channels at run time would cost a few rows 3 to 5% on Ice
/// Lake. So the products take it as `FixedDim`, which is 0 for any other.
inline constexpr int kSmallDim = 64;

/// The rows of a slice's keys, or values, and as many to fetch meanwhile.
struct SliceRows {
  const std::byte* const* now;
  const std::byte* const* later;
  int64_t count;
};

/// The part of a slice whose values are added now.
struct SlicePiece {
  int64_t first_key = 0;
  bool is_last = true;
  float* sums = nullptr;  ///< Where the slice's sums wait for its next piece.
};

/// What the products take besides their rows.
struct SliceWork {
  const PagedRows& keys;
  const PagedRows& values;
  float factor;  ///< Of the scores.
  float* scores;
  float* weights;
  const float* stands_for;  ///< As the item's `KeyList` has it.
  SlicePiece piece{};
};

/// Keys in pairs count a pair as one channel.
using StoredPairs = PairDecoder<Decoder<BFloat16>>;
template <class Decode>
inline constexpr bool kReadsPairs = std::is_same_v<Decode, StoredPairs>;
template <class Decode>
inline constexpr bool kReadsWords = kReadsPairs<Decode> || std::is_same_v<Decode, Decoder<float>>;

template <class Decode>
inline constexpr int kChannelBytes = kReadsWords<Decode>                            ? 4
                                     : std::is_same_v<Decode, UnzippingFloat8Table> ? 1
                                                                                    : 2;
template <class Decode>
inline constexpr int kVectorsPerLine = kCacheLine / (kLanes * kChannelBytes<Decode>);

/// Keeps one index for several rows. GCC would step a pointer through each.
SPLITFUSE_INLINE int64_t as_index(int64_t index) {
  if (!__builtin_constant_p(index)) asm("" : "+r"(index));
  return index;
}

/// A few keys, and as many to fetch meanwhile if it `Prefetches`.
template <int Keys, bool Prefetches>
struct KeyGroup {
  const std::byte* now[Keys];
  const std::byte* later[Keys];
};

/// Adds `Vectors` vectors of channels, at most a line, to sums[key][row]. The first sets them.
/// Pairs may end with half a vector.
template <class S, int Vectors, bool IsFirst, bool IsHalf = false, class Decode, int Keys,
          bool Prefetches, int Rows>
SPLITFUSE_INLINE void multiply_line(Decode decode, const float* queries,
                                    const KeyGroup<Keys, Prefetches>& keys, int64_t channel,
                                    Floats (&sums)[Keys][Rows]) {
  SPLITFUSE_UNROLL
  for (const std::byte* row : keys.later) {
    if (Prefetches) __builtin_prefetch(row + channel * kChannelBytes<Decode>);
  }
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    Floats k[Keys];
    SPLITFUSE_UNROLL
    for (int key = 0; key < Keys; ++key) {
      if constexpr (IsHalf) {
        k[key] = decode.half(keys.now[key], channel);
      } else {
        k[key] = decode_nth(decode, keys.now[key], channel, vector);
      }
    }
    SPLITFUSE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats q = load_once(queries + (vector * S::kWidth + row) * kLanes);
      SPLITFUSE_UNROLL
      for (int key = 0; key < Keys; ++key) {
        Floats& sum = sums[key][row];
        const bool sets = IsFirst && vector == 0;
        sum = sets && !kReadsPairs<Decode>
                  ? q * k[key]
                  : multiply_add<kReadsPairs<Decode>>(q, k[key], sets ? Floats{} : sum);
      }
    }
  }
}

/// Multiplies a few keys, and folds each four of their [key][row] sums within their quads of lanes.
/// Each starts `channel` channels after its address.
template <class S, int Rows, int FixedDim = 0, class Decode, int Keys, bool Prefetches>
SPLITFUSE_INLINE void multiply_keys(Decode decode, const float* queries,
                                    const KeyGroup<Keys, Prefetches>& keys, int64_t channel,
                                    int64_t dim, Floats* folded) {
  constexpr int kPerLine = kVectorsPerLine<Decode>;
  constexpr int kChannels = kPerLine * kLanes;
  Floats sums[Keys][Rows];
  const float* const end = queries + (dim & -kChannels) * S::kWidth;
  multiply_line<S, kPerLine, true>(decode, queries, keys, channel, sums);
  if constexpr (FixedDim != 0) {
    static_assert(FixedDim % kChannels == 0 && !kReadsPairs<Decode>);
    SPLITFUSE_UNROLL
    for (int at = kChannels; at < FixedDim; at += kChannels)
      multiply_line<S, kPerLine, false>(decode, queries + at * S::kWidth, keys, channel + at, sums);
  } else {
    while (channel = as_index(channel + kChannels), (queries += kChannels * S::kWidth) != end)
      multiply_line<S, kPerLine, false>(decode, queries, keys, channel, sums);
  }
  if constexpr (kVectorsPerRead<Decode> < kPerLine || kReadsPairs<Decode>) {
    if (dim % kChannels != 0)
      multiply_line<S, kLine / kLanes, false, kReadsPairs<Decode>>(decode, queries, keys, channel,
                                                                   sums);
  }
  settle(sums);
  SPLITFUSE_UNROLL
  for (int first = 0; first < Keys * Rows; first += 4) {
    Floats four[4];
    SPLITFUSE_UNROLL
    for (int index = first; index < first + 4; ++index)
      four[index - first] = sums[index / Rows % Keys][index % Rows];
    folded[first / 4] = sum_skewed<Rows>(four);
  }
}

/// Finishes the fold of the `kQuads` vectors from `First` on, or as many as there are.
template <int First, int Count>
SPLITFUSE_INLINE Floats fold_quads(const Floats (&folded)[Count]) {
  const auto at = [&](int index) { return folded[std::min(First + index, Count - 1)]; };
  const Floats low = add_neighbours<4, kLanes>(at(0), at(1), LaneIndices{});
  if constexpr (kQuads == 2) return low;
  const Floats high =
      First + 2 < Count ? add_neighbours<4, kLanes>(at(2), at(3), LaneIndices{}) : low;
  return add_neighbours<4, kLanes>(low, high, LaneIndices{});
}

/// From [key][Rows] in two vectors, to one of the vectors of [key][Width].
template <int Width, int Rows, int Vector, int... Lane>
SPLITFUSE_INLINE Floats pad_rows(Floats first, Floats second,
                                 std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(
      first, second,
      ((Vector * kLanes + Lane) / Width * Rows + std::min(Lane % Width, Rows - 1))...);
}

/// Finishes the folds of `Keys` keys, and stores their scores.
template <class S, int Rows, int Keys, int Count>
SPLITFUSE_INLINE void write_folded(const Floats (&folded)[Count], float factor, float* scores) {
  const Floats low = fold_quads<0>(folded) * factor;
  const Floats high = Keys > S::kKeysPerVector ? fold_quads<kQuads>(folded) * factor : low;
  store(scores, pad_rows<S::kWidth, Rows, 0>(low, high, LaneIndices{}));
  if constexpr (Keys > S::kKeysPerVector)
    store(scores + kLanes, pad_rows<S::kWidth, Rows, 1>(low, high, LaneIndices{}));
}

/// As `score_by_channels`, with its layout of the queries.
template <class S, int Rows, class Decode, int FixedDim = 0>
[[gnu::noinline]] void score_slice(const SliceWork& work, const float* queries,
                                   const SliceRows& rows) {
  constexpr int kKeys = Rows <= (kNarrowSlices ? 2 : 6) ? 4 : 2;  // For which there are registers.
  constexpr int kStep = std::max(kKeys, S::kKeysPerVector);
  const auto decode = Decode::of(work.keys, 0);
  const int64_t dim = FixedDim != 0 ? FixedDim : work.keys.dim / (kReadsPairs<Decode> ? 2 : 1);
  const float factor = work.factor;
  float* scores = work.scores;
  const auto [now, later, count] = rows;
  for (int64_t first = 0; first < count; first += kStep, scores += kStep * S::kWidth) {
    Floats folded[(kStep * Rows + 3) / 4];
    SPLITFUSE_UNROLL
    for (int key = 0; key < kStep; key += kKeys) {
      KeyGroup<kKeys, true> keys;
      SPLITFUSE_UNROLL
      for (int index = 0; index < kKeys; ++index) {
        keys.now[index] = now[first + key + index];
        keys.later[index] = later[first + key + index];
      }
      multiply_keys<S, Rows, FixedDim>(decode, queries, keys, 0, dim, folded + key * Rows / 4);
    }
    write_folded<S, Rows, kStep>(folded, factor, scores);
  }
}

/// As `score_by_quads`, which folds less. It reads whole lines, and unless it shuffles, only words.
template <class S, class Decode>
[[gnu::noinline]] void score_slice_by_quads(const SliceWork& work, const float* queries,
                                            const SliceRows& rows) {
  constexpr int kVectors = S::kWidth / kQuads;
  const int64_t dim = work.keys.dim / (kReadsPairs<Decode> ? 2 : 1);
  const ScoreWriter writer{work.scores, nullptr, work.factor};
  const int64_t count = rows.count;
  for (int64_t first = 0; first < count; first += kQuadKeys) {
    const QuadRows now(rows.now + first);
    const QuadRows later(rows.later + first);
    QuadSums sums = {};
    const float* query = queries;
    int64_t channel = 0;
    do {
      later.prefetch(channel * kChannelBytes<Decode>);
      if constexpr (kReadsWords<Decode>) {
        multiply_quads<S, kReadsPairs<Decode>, kVectors>(query, now.words_at(4 * channel), sums);
      } else {
        multiply_quads<S, false, kVectors>(query, now.decoded_at(Decode(), channel), sums);
      }
      query += kLanes * S::kWidth;
    } while ((channel = as_index(channel + kLanes)) != dim);
    write_quads<S, kVectors>(sums, first, writer);
  }
}

template <class S, bool Pairs>
[[gnu::noinline]] void weigh_slice(const SliceWork& work, Block& block, const Slice& slice) {
  if (!slice.in_order.empty()) {
    if (work.stands_for != nullptr)
      add_skipped<S>(block, work.stands_for, {0, slice.size}, work.scores);
    const Ints first = counting<S::kWidth>(LaneIndices{}) + slice.in_order.lo;
    const Ints end = block.hi[0] < slice.in_order.hi ? block.hi[0] : splat(slice.in_order.hi);
    S::transform(work.scores, {0, slice.size}, [&](Floats score, int key, int /*vector*/) {
      return first + key < end ? score : splat(-kInfinity);
    });
  }
  Softmax<S, Pairs, Slice::kKeyStep> softmax;
  softmax.start_lazily(block, {0, slice.size}, work.scores, work.weights);
  softmax.template finish<false>(block, nullptr);
}

/// Five or six rows have no registers to spare. One or two have so many that Zen 5 takes 128
/// channels at once. It also gains by three vectors for more rows, unless they come unzipped.
constexpr Passes slice_passes_for(int rows, bool pairs) {
  if (kNarrowSlices) return {rows <= 2 ? 4 : 2, 0};
  if (Target::kLongSlices && rows <= 2) return {4, 4};
  if (Target::kLongSlices && rows > 6 && !pairs) return {3, 0};
  return rows == 5 || rows == 6 ? Passes{4, 0} : passes_for(rows <= 4 ? 4 : 8);
}

/// Prefetches some channels of rows, a pass's worth of four rows at a time. With `WholeRows`, it
/// finishes those rows before it goes on to the next four, though a pass takes only some channels.
template <class Decode, int Vectors, bool WholeRows>
class ValueFetcher {
 public:
  SPLITFUSE_INLINE ValueFetcher(const std::byte* const* rows, int64_t begin, int64_t end)
      : rows_(rows), begin_(begin), end_(end), channel_(begin) {}

  SPLITFUSE_INLINE void fetch(int64_t row) const {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; vector += kVectorsPerLine<Decode>)
      __builtin_prefetch(rows_[row] + (channel_ + vector * kLanes) * kChannelBytes<Decode>);
  }

  SPLITFUSE_INLINE void advance() {
    channel_ += Vectors * kLanes;
    const bool is_done = !WholeRows || channel_ == end_;
    rows_ += is_done ? 4 : 0;
    channel_ = is_done ? begin_ : channel_;
  }

 private:
  const std::byte* const* rows_;
  int64_t begin_;
  int64_t end_;
  int64_t channel_;
};

/// Between the pieces of a slice, its sums wait in memory.
template <int Rows, int Vectors>
SPLITFUSE_INLINE void keep_sums(const Floats (&sums)[Rows][Vectors], float* kept) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Rows * Vectors; ++index)
    store(kept + index * kLanes, sums[index / Vectors][index % Vectors]);
}
template <int Rows, int Vectors>
SPLITFUSE_INLINE void resume_sums(const float* kept, Floats (&sums)[Rows][Vectors]) {
  SPLITFUSE_UNROLL
  for (int index = 0; index < Rows * Vectors; ++index)
    sums[index / Vectors][index % Vectors] = load(kept + index * kLanes);
}

/// Adds a whole slice's sums to the block's, from `channel` on.
template <int Rows, int Vectors>
SPLITFUSE_INLINE void add_sums(const Floats (&sums)[Rows][Vectors], const Block& block,
                               int64_t channel, int64_t dim, int first_row = 0) {
  float* output = block.outputs + first_row * dim + channel;
  SPLITFUSE_UNROLL
  for (int row = 0; row < Rows; ++row, output += dim) {
    const Floats decay = splat(block.decay[0][first_row + row]);
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      float* sum = output + vector * kLanes;
      store(sum, fma(load(sum), decay, sums[row][vector]));
    }
  }
}

/// Adds weights times values to `Rows` rows of the block's sums, from `channel` on, as `add_passes`
/// does. The channels stay in the decoder's order. Only `FromMemory` does it take a piece of a
/// slice, whose sums go on from those of the piece before and so come to the same bits.
template <bool FromMemory, bool Pairs, int Rows, class Decode, int Vectors, int FixedDim = 0>
[[gnu::noinline]] void add_slice(const SliceWork& work, const Block& block, const SliceRows& rows,
                                 int64_t channel) {
  constexpr Passes kPasses = slice_passes_for(Rows, Pairs);
  constexpr int kWidth = std::bit_ceil(unsigned{Rows});
  const auto decode = Decode::of(work.values, 0);
  const int64_t dim = FixedDim != 0 ? FixedDim : work.values.dim;
  if (FixedDim != 0) channel = 0;
  const auto [now, later, count] = rows;
  int64_t end = channel;
  while (kPasses.take((dim - end) / kLanes) == Vectors) end += Vectors * kLanes;
  ValueFetcher<Decode, Vectors, FromMemory> fetcher(later, channel, end);
  for (; channel < end; channel += Vectors * kLanes) {
    if (!FromMemory) fetcher = {later, channel, end};
    Floats sums[Rows][Vectors] = {};
    const float* weights = work.weights;
    if (FromMemory && work.piece.first_key != 0) {
      weights += work.piece.first_key / (Pairs ? 2 : 1) * kWidth;
      resume_sums(work.piece.sums + channel * Rows, sums);
    }
    int64_t first = 0;
    do {
      SPLITFUSE_UNROLL
      for (int64_t key = 0; key < 4; ++key) {
        fetcher.fetch(key);
        if (Pairs && key % 2 == 1) continue;
        add_products<Pairs>(decode, now + first + key, channel, weights, sums);
        weights += kWidth;
      }
      fetcher.advance();
    } while ((first += 4) != count);
    settle(sums);
    FromMemory && !work.piece.is_last ? keep_sums(sums, work.piece.sums + channel * Rows)
                                      : add_sums(sums, block, channel, dim);
  }
  if constexpr (Vectors > kVectorsPerRead<Decode>) {
    if (channel != dim)
      add_slice<FromMemory, Pairs, Rows, Decode, kPasses.after(Vectors)>(work, block, rows,
                                                                         channel);
  }
}

SPLITFUSE_TARGET_END
