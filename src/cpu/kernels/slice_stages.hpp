#pragma once

// A slice's three stages, chosen once for a run of keys.

#include <span>

#include "cpu/kernels/narrow_products.hpp"
#include "cpu/kernels/pipelined_products.hpp"
#include "cpu/kernels/strided_products.hpp"

SPLITFUSE_TARGET_BEGIN

struct SliceStages {
  struct {
    void (*score)(const SliceWork& work, const float* queries, const SliceRows& rows);
    void (*weigh)(const SliceWork& work, Block& block, const Slice& slice);
    void (*add)(const SliceWork& work, const Block& block, const SliceRows& rows, int64_t channel);
  } listed{};
  /// Some formats and targets lack these.
  struct {
    void (*score)(const SliceWork& work, const StridedRows& slice);
    void (*weigh)(const SliceWork& work, std::span<Block> blocks);
    void (*add)(const SliceWork& work, const StridedRows& slice, int64_t channel);
  } strided{};
  int queries_at = 0;  ///< Of those that `score` takes, among a block's.

  template <class Decode>
  static constexpr bool kStrides = Target::kLongSlices&& kChannelBytes<Decode> > 1;

  template <int Rows, bool Pairs>
  static constexpr bool kFixesDim = Rows <= 4 && !Pairs && Target::kFixesSmallDim;

  template <class S, int Rows, class Decode>
  void score_by_channels(int64_t dim) {
    if constexpr (goes_in_halves(Rows)) {
      listed.score = score_in_halves<S, Decode>;
    } else {
      listed.score = score_slice<S, Rows, Decode>;
    }
    if constexpr (kFixesDim<Rows, kReadsPairs<Decode>>) {
      if (dim == kSmallDim) listed.score = score_slice<S, Rows, Decode, kSmallDim>;
    }
    strided.score = nullptr;
    if constexpr (kStrides<Decode> && Rows <= 4) strided.score = score_strided<S, Rows, Decode>;
  }

  template <class S, class Decode>
  void score_by_quads() {
    listed.score = score_slice_by_quads<S, Decode>;
    if constexpr (kStrides<Decode>) strided.score = score_strided_by_quads<S, Decode>;
  }

  /// Chooses the products that take a row's first pass. Reaching them through the others would
  /// show.
  template <class S, bool Pairs, int Rows, class Decode,
            int Vectors = slice_passes_for(Rows, Pairs).usual>
  void weigh_and_add(int64_t dim, bool is_cached) {
    constexpr Passes kPasses = slice_passes_for(Rows, Pairs);
    if constexpr (Vectors > kVectorsPerRead<Decode>) {
      if (kPasses.take(dim / kLanes) != Vectors)
        return weigh_and_add<S, Pairs, Rows, Decode, kPasses.after(Vectors)>(dim, is_cached);
    }
    listed.weigh = weigh_slice<S, Pairs>;
    if constexpr (kNarrowSlices) {
      listed.add = add_narrow<Rows, Decode, Vectors>;
    } else {
      listed.add = is_cached ? &add_slice<false, Pairs, Rows, Decode, Vectors>
                             : &add_slice<Target::kLongSlices, Pairs, Rows, Decode, Vectors>;
    }
    if constexpr (kFixesDim<Rows, Pairs> && Vectors * kLanes == kSmallDim) {
      if (dim == kSmallDim) listed.add = add_slice<false, Pairs, Rows, Decode, Vectors, kSmallDim>;
    }
    if constexpr (kStrides<Decode>) {
      strided.weigh = weigh_strided<S, Pairs>;
      strided.add = add_strided<Pairs, Rows, Decode, Vectors>;
    }
  }
};

SPLITFUSE_TARGET_END
