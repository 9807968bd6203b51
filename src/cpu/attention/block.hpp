#pragma once

// A block is the query rows that go through the micro-kernels together.
//
// Its scores are always laid out [key][row], `Width` rows to a key, so one softmax serves every
// kernel. A wide block has one or two vectors to a key; a narrow one has several keys to a vector:
//
//     Width 32:  | key 0, rows 0-15 | key 0, rows 16-31 | key 1, rows 0-15 | ...
//     Width 4:   | k0 r0-3, k1 r0-3, k2 r0-3, k3 r0-3 | k4 r0-3, ...
//
// Either way a lane belongs to one row throughout, and the state of the rows is kept by lane.

#include <algorithm>

#include "batch/visibility.hpp"
#include "cpu/simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

template <int Width>
struct Shape {
  static constexpr int kWidth = Width;
  static constexpr int kVectorsPerKey = std::max(Width / kLanes, 1);
  static constexpr int kKeysPerVector = std::max(kLanes / Width, 1);

  /// Gives each lane its key's element of an array by key, which has a vector to spare.
  template <class T>
  SPLITFUSE_INLINE static auto by_key(const T* first) {
    if constexpr (kKeysPerVector == 1) {
      return splat(*first);
    } else {
      return stretch<Width>(load<decltype(splat(*first))>(first), LaneIndices{});
    }
  }

  /// Replaces each vector of scores by change(scores, its first key, its vector of rows).
  template <class Change>
  SPLITFUSE_INLINE static void transform(float* scores, KeyRange keys, const Change& change) {
    for (int key = keys.lo; key < keys.hi; key += kKeysPerVector) {
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < kVectorsPerKey; ++vector) {
        float* at = scores + key * Width + vector * kLanes;
        store(at, change(load(at), key, vector));
      }
    }
  }
};

/// What a block sees of a tile: no key, every key with its score as it is, or anything else.
enum class Seen : uint8_t { kHidden, kPlain, kMixed };

struct Block {
  static constexpr int kMaxVectors = 2;

  // The running softmax, with scores as powers of 2. A narrow block's sums are spread over lanes.
  Floats max[kMaxVectors];
  Floats sum[kMaxVectors];
  Floats decay[kMaxVectors];  ///< What the last tile's new maximum did to the earlier weights.
  /// The largest scores of this tile, if the kernel found them in passing and they still hold.
  Floats tile_max[kMaxVectors];
  bool knows_tile_max;

  Ints lo[kMaxVectors];
  Ints hi[kMaxVectors];
  Ints position[kMaxVectors];
  Ints token_bit[kMaxVectors];  ///< In the words of `wanted_by`.
  Floats slope[kMaxVectors];
  Floats bias_scale[kMaxVectors];
  /// What a key centre takes from each of a row's scores. Only a soft cap and the LSE need it back.
  Floats center_score[kMaxVectors];

  KeyRange seen_by_any;
  KeyRange seen_by_all;
  const int32_t* wanted_by;  ///< The block's row of the `KeyList`'s, or null.
  int32_t token_bits;        ///< Of all its rows.
  bool needs_masks;          ///< Whether any row does, within its range.
  Seen seen;                 ///< Of this tile.
  bool is_masked;            ///< Whether more than the rows' ranges may hide its keys.
  int64_t first_row;
  int32_t num_rows;
  int32_t width;
  int32_t head;
  float* queries;  ///< Both in the layout of the kernel.
  float* outputs;
  int32_t stretch;  ///< Both for `LongSums`.
  double* totals;

  [[nodiscard]] float max_of(int row) const { return max[row / kLanes][row % kLanes]; }
  [[nodiscard]] float sum_of(int row) const {
    float total = 0;
    for (int lane = row; lane < std::max(width, kLanes); lane += width) {
      total += sum[lane / kLanes][lane % kLanes];
    }
    return total;
  }
};

SPLITFUSE_TARGET_END
