#pragma once

// The kernel for few rows, which memory bounds. It reads K and V where they lie, once for all rows.
//
// Scores: a vector holds four words each of several rows' queries, and meets four words of a key,
// repeated across it by the load. Only those four lanes are left to be summed for each score.
// Values: channels lie along the lanes, and each weight is broadcast.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/arithmetic.hpp"
#include "kernel/block.hpp"
#include "kernel/call.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/packing.hpp"
#include "kernel/prefetcher.hpp"
#include "kernel/products.hpp"
#include "kernel/rows.hpp"
#include "kernel/softmax.hpp"
#include "kernel/workspace.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// A block's queries are [quad of words][vector][row in the vector][4], and its sums
/// [row][channel].
class StreamingKernel {
 public:
  static constexpr int kMaxWidth = kLanes;
  static constexpr bool kReadsValuesLate = true;

  /// `num_rows` are those of the whole span, so that the choice follows from the request alone.
  static bool serves(const Call& call, int64_t num_rows) {
    return num_rows <= kMaxWidth + kMaxWidth / 2 && call.value_dim % kLanes == 0;
  }

  StreamingKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : call_(call),
        work_(work),
        depth_(call, keys_in_pairs(call)),
        tile_keys_(tile_keys_for(call, num_rows)),
        factor_(call.scale * kLog2E) {}

  [[nodiscard]] int tile_keys() const { return tile_keys_; }
  [[nodiscard]] const Depth& depth() const { return depth_; }
  [[nodiscard]] int64_t row_stride() const { return work_.value_words; }
  [[nodiscard]] static int64_t channel_stride(const Block& /*block*/) { return 1; }

  static int width_for(int num_rows) {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(num_rows, kRowsAtOnce))));
  }

  template <class Use>
  SPLITFUSE_INLINE static void with_shape(const Block& block, const Use& use) {
    if (block.width == 4) return use(Shape<4>());
    if (block.width == 8) return use(Shape<std::min(8, kMaxWidth)>());
    use(Shape<kMaxWidth>());
  }

  template <class S>
  static constexpr int kKeyStep = kLanes >= 16 ? 16 : 8;

  void load_queries(const ItemRows& rows, const Block& block) const {
    rows.load_queries(block, depth_, work_.staging);
    const int vectors = block.width / kQuads;
    for (int row = 0; row < block.width; ++row) {
      float* target = block.queries + row % vectors * kLanes + row / vectors * 4;
      for (int word = 0; word < depth_.stride; word += 4) {
        std::copy_n(work_.staging + row * depth_.stride + word, 4, target + word * block.width);
      }
    }
  }

  [[nodiscard]] static const float* outputs_by_row(const Block& block) { return block.outputs; }

  /// Keys that are not whole lines of words already are packed, and the tile then points at those.
  void begin_tile(KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    const Plane& keys = tile.source().keys;
    const bool in_place = keys.dtype == (depth_.pairs ? DType::kBFloat16 : DType::kFloat32) &&
                          keys.row_bytes() == depth_.stride * 4 && !tile.source().rope;
    value_pairs_ = values_in_pairs(call_, tile);
    ahead_ = prefetcher.start(
        ahead, num_rounds(tile, num_rows) + (in_place ? 0 : packing_rounds(tile, depth_)));
    line_bytes_ = in_place ? kCacheLine : kPanel * kCacheLine;
    if (in_place) return;
    pack_keys(tile, depth_, work_.packed_keys, ahead_);
    for (int key = 0; key < tile.padded_size(); key += kPanel) {
      const float* panel = work_.packed_keys + key_offset(depth_, key, 0);
      list_addresses(reinterpret_cast<const std::byte*>(panel), kCacheLine, kPanel,
                     tile.key_rows + key);
    }
  }

  template <class S>
  SPLITFUSE_INLINE void score(const Block& block, const KeyTile& tile, KeyRange keys) {
    if (depth_.pairs) return score_with<S, kHasPairs>(block, tile, keys);
    score_with<S, false>(block, tile, keys);
  }

  template <class S>
  SPLITFUSE_INLINE void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (value_pairs_) {
      softmax<S, kHasPairs, kKeyStep<S>>(block, tile, keys, work_);
    } else {
      softmax<S, false, kKeyStep<S>>(block, tile, keys, work_);
    }
    with_values(tile, value_pairs_,
                [&](auto pairs, auto decode) { add_values<pairs>(decode, block, tile, keys); });
  }

 private:
  static constexpr int kQuads = kLanes / 4;  ///< In a vector.
  static constexpr int kRowsAtOnce = 4;      ///< For the values.

  static constexpr int kMaxVectors = kAccumulators / kRowsAtOnce;

  /// A tile's keys are prefetched one tile ahead, and on Zen 5 about 8 KB ahead is best. With many
  /// rows, it matters more that their sums are loaded and stored less often.
  static int tile_keys_for(const Call& call, int64_t num_rows) {
    const int64_t key_bytes = call.cache.keys.row_bytes();
    if (key_bytes > 512) return num_rows > 8 ? 32 : 16;
    return key_bytes <= 128 || num_rows > 8 ? 64 : 32;
  }

  /// The most rounds of the accumulators that a tile's products take.
  [[nodiscard]] int64_t num_rounds(const KeyTile& tile, unsigned num_rows) const {
    const unsigned rest = num_rows % kMaxWidth;
    const unsigned score_rows =
        num_rows - rest + (rest == 0 ? 0 : width_for(static_cast<int>(rest)));
    const unsigned vectors = call_.value_dim / kLanes;
    const unsigned passes = vectors / kMaxVectors + std::popcount(vectors % kMaxVectors);
    const int64_t keys = tile.padded_size();
    return keys * score_rows * depth_.stride / (kAccumulators * kLanes) +
           (value_pairs_ ? keys / 2 : keys) * passes * ceil_div(num_rows, kRowsAtOnce);
  }

  /// From [row / Vectors][key][row % Vectors], as the fold leaves the scores, to [key][row].
  template <int Width, int... Lane>
  SPLITFUSE_INLINE static Floats by_key_and_row(Floats x,
                                                std::integer_sequence<int, Lane...> /*lanes*/) {
    constexpr int kVectors = Width / kQuads;
    return __builtin_shufflevector(
        x, x, (Lane % Width / kVectors * 4 + Lane / Width * kVectors + Lane % kVectors)...);
  }

  template <class S, bool Pairs>
  [[gnu::noinline]] void score_with(const Block& block, const KeyTile& tile, KeyRange keys) {
    // Each key has four sums: one per vector of rows, or several that take the quads in turn.
    constexpr int kKeys = kAccumulators / 4;
    constexpr int kVectors = S::kWidth / kQuads;
    Prefetcher::Cursor ahead = ahead_;
    const float* const end = block.queries + depth_.stride * S::kWidth;
    const float* key_scales = tile.source().key_scale ? tile.key_scales : nullptr;
    for (int64_t first = keys.lo; first < keys.hi; first += kKeys) {
      Floats sums[kKeys][4] = {};
      const float* queries = block.queries;
      int64_t line = 0;
      do {
        ahead.step(kVectors);
        SPLITFUSE_UNROLL
        for (int quad = 0; quad < 4; ++quad) {
          SPLITFUSE_UNROLL
          for (int key = 0; key < kKeys; ++key) {
            const Floats k = load_quad(tile.key_rows[first + key] + line + quad * 16);
            SPLITFUSE_UNROLL
            for (int vector = 0; vector < kVectors; ++vector) {
              Floats& sum = sums[key][(quad * kVectors + vector) % 4];
              sum =
                  multiply_add<Pairs>(load(queries + (quad * kVectors + vector) * kLanes), k, sum);
            }
          }
        }
        line += line_bytes_;
      } while ((queries += kLine * S::kWidth) != end);

      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; key += S::kKeysPerVector) {
        Floats parts[4];
        SPLITFUSE_UNROLL
        for (int part = 0; part < 4; ++part) {
          const Floats* of_key = sums[key + part / kVectors];
          parts[part] = of_key[part % kVectors];
          if constexpr (kVectors == 2) parts[part] += of_key[part % kVectors + 2];
          if constexpr (kVectors == 1)
            parts[part] = (of_key[0] + of_key[1]) + (of_key[2] + of_key[3]);
        }
        Floats score = by_key_and_row<S::kWidth>(sum_quads(parts), LaneIndices{}) * factor_;
        if (key_scales != nullptr) score *= S::by_key(key_scales + first + key);
        store(work_.scores + (first + key) * S::kWidth, score);
      }
    }
    ahead_ = ahead;
  }

  /// The channels from `channel` on, `Vectors` at a time while that many are left.
  template <bool Pairs, int Vectors = kMaxVectors, class Decode>
  [[gnu::noinline]] void add_values(Decode decode, const Block& block, const KeyTile& tile,
                                    KeyRange keys, int64_t channel = 0) {
    constexpr int kKeys = Pairs ? 2 : 1;
    Prefetcher::Cursor ahead = ahead_;
    const int64_t width = block.width;
    const int64_t partner = kLanes / width;  // How far apart the keys of a pair lie.
    const int64_t dim = tile.source().values.dim;
    for (; channel + Vectors * kLanes <= dim; channel += Vectors * kLanes) {
      for (int64_t first_row = 0; first_row < block.num_rows; first_row += kRowsAtOnce) {
        Floats sums[kRowsAtOnce][Vectors] = {};
        int64_t step = keys.lo / kKeys;
        const float* weights = work_.weights + step * width + first_row;
        do {
          ahead.step();
          Floats v[Vectors];
          load_values<Pairs>(decode, tile.value_rows + step + (Pairs ? step & -partner : 0),
                             partner, channel, v);
          SPLITFUSE_UNROLL
          for (int row = 0; row < kRowsAtOnce; ++row) {
            SPLITFUSE_UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
              sums[row][vector] =
                  multiply_add<Pairs>(load_word(weights + row), v[vector], sums[row][vector]);
            }
          }
          weights += width;
        } while (++step < keys.hi / kKeys);
        SPLITFUSE_UNROLL
        for (int row = 0; row < kRowsAtOnce; ++row) {
          const Floats decay = splat(block.decay[0][first_row + row]);
          float* output = block.outputs + (first_row + row) * row_stride() + channel;
          SPLITFUSE_UNROLL
          for (int vector = 0; vector < Vectors; ++vector, output += kLanes) {
            store(output, fma(load(output), decay, sums[row][vector]));
          }
        }
      }
    }
    ahead_ = ahead;
    if constexpr (Vectors > 1) {
      if (channel < dim) add_values<Pairs, Vectors / 2>(decode, block, tile, keys, channel);
    }
  }

  const Call& call_;
  Workspace work_;
  Depth depth_;
  int tile_keys_;
  float factor_;
  // Of the current tile.
  bool value_pairs_ = false;
  int64_t line_bytes_ = 0;  ///< From one line of a key to its next.
  Prefetcher::Cursor ahead_;
};

SPLITFUSE_TARGET_END
