#pragma once

// The kernel for few rows, which memory bounds. Channels lie along the lanes, and each K and V row
// is read once, in place, for all the rows. Each load prefetches the same bytes of the next tile.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernel/block.hpp"
#include "kernel/call.hpp"
#include "kernel/item_rows.hpp"
#include "kernel/key_tile.hpp"
#include "kernel/rows.hpp"
#include "kernel/softmax.hpp"
#include "kernel/workspace.hpp"
#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// A block's queries are [row][depth] and its sums [row][value_words].
class StreamingKernel {
 public:
  static constexpr int kMaxWidth = kLanes >= 16 ? 8 : 4;

  /// `num_rows` are those of the whole span, so that the choice follows from the request alone.
  static bool serves(const Call& call, int64_t num_rows) {
    return num_rows <= kMaxWidth && !call.cache.rope && call.head_dim % kLanes == 0 &&
           call.value_dim % kLanes == 0;
  }

  StreamingKernel(const Call& call, const Workspace& work, int64_t /*num_rows*/)
      : work_(work), depth_(call, multiplies_pairs(call)), factor_(call.scale * kLog2E) {}

  [[nodiscard]] static int tile_keys() { return 32; }
  [[nodiscard]] const Depth& depth() const { return depth_; }
  [[nodiscard]] int64_t row_stride() const { return work_.value_words; }
  [[nodiscard]] static int64_t channel_stride(const Block& /*block*/) { return 1; }

  static int width_for(int num_rows) { return num_rows == 1 ? 1 : num_rows <= 4 ? 4 : kMaxWidth; }

  template <class Use>
  SPLITFUSE_INLINE static void with_shape(const Block& block, const Use& use) {
    if (block.width == 1) return use(Shape<1>());
    if (block.width == 4) return use(Shape<4>());
    use(Shape<kMaxWidth>());
  }

  template <class S>
  static constexpr int kKeyStep = S::kKeysPerVector;

  void load_queries(const ItemRows& rows, const Block& block) const {
    rows.load_queries(block, depth_, block.queries);
  }

  [[nodiscard]] static const float* outputs_by_row(const Block& block) { return block.outputs; }

  void begin_tile(const KeyTile& /*tile*/, const KeyTile& next, int /*num_blocks*/) {
    next_ = &next;
  }

  template <class S>
  void score(const Block& block, const KeyTile& tile, KeyRange keys) const {
    if (depth_.pairs) {
      score_with<S, kHasPairs>(Decoder<float>(), block, tile, keys);  // A pair loads like a float.
    } else {
      with_decoder(tile.source().keys, tile.head,
                   [&](auto decode) { score_with<S, false>(decode, block, tile, keys); });
    }
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) const {
    softmax<S, false>(block, work_.scores, keys, work_.weights);
    if (tile.source().value_scale) {
      S::transform(work_.weights, keys, [&](Floats weight, int key, int /*vector*/) {
        return weight * S::by_key(tile.value_scales + key);
      });
    }
    with_decoder(tile.source().values, tile.head, [&](auto decode) {
      add_values<S::kWidth, std::min(kAccumulators / S::kWidth, 8)>(decode, block, tile, keys, 0);
    });
  }

 private:
  static bool multiplies_pairs(const Call& call) {
    const auto is_pairs = [](const auto& array) {
      return !array || array.dtype == DType::kBFloat16;
    };
    return kHasPairs && call.head_dim % (2 * kLanes) == 0 && is_pairs(call.q) &&
           is_pairs(call.cache.keys) && is_pairs(call.sinks.keys) && is_pairs(call.fresh.keys);
  }

  /// The next tile's rows for these keys. A shorter tile has none for the last ones.
  [[nodiscard]] const KeyTile& ahead_of(const KeyTile& tile, KeyRange keys) const {
    return keys.hi <= next_->padded_size() ? *next_ : tile;
  }

  /// One vector of scores at a time: a sum for each of its lanes, and then one fold for them all.
  template <class S, bool Pairs, class Decode>
  [[gnu::noinline]] void score_with(Decode decode, const Block& block, const KeyTile& tile,
                                    KeyRange keys) const {
    constexpr int64_t kElement = sizeof(typename Decode::Element);
    const std::byte* const* ahead = ahead_of(tile, keys).key_rows;
    const int64_t num_words = depth_.num_words;
    const int64_t stride = depth_.stride;
    const float* queries = block.queries;
    const bool is_scaled = static_cast<bool>(tile.source().key_scale);
    for (int first = keys.lo; first < keys.hi; first += S::kKeysPerVector) {
      Floats sums[kLanes] = {};
      int64_t word = 0;
      do {
        SPLITFUSE_UNROLL
        for (int key = 0; key < S::kKeysPerVector; ++key) {
          __builtin_prefetch(ahead[first + key] + word * kElement);
          const Floats k = decode(tile.key_rows[first + key], word);
          SPLITFUSE_UNROLL
          for (int row = 0; row < S::kWidth; ++row) {
            Floats& sum = sums[key * S::kWidth + row];
            sum = multiply_add<Pairs>(load(queries + row * stride + word), k, sum);
          }
        }
      } while ((word += kLanes) < num_words);
      Floats scores = sum_each(sums) * factor_;
      if (is_scaled) scores *= S::by_key(tile.key_scales + first);
      store(work_.scores + first * S::kWidth, scores);
    }
  }

  /// The channels from `channel` on, `Vectors` at a time while that many are left.
  template <int Width, int Vectors, class Decode>
  [[gnu::noinline]] void add_values(Decode decode, const Block& block, const KeyTile& tile,
                                    KeyRange keys, int64_t channel) const {
    constexpr int64_t kElement = sizeof(typename Decode::Element);
    const std::byte* const* ahead = ahead_of(tile, keys).value_rows;
    const float* weights = work_.weights;
    const int64_t dim = tile.source().values.dim;
    for (; channel + Vectors * kLanes <= dim; channel += Vectors * kLanes) {
      Floats sums[Width][Vectors] = {};
      int64_t key = keys.lo;
      do {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          const int64_t at = channel + vector * kLanes;
          if (vector * kLanes * kElement % kCacheLine == 0) {
            __builtin_prefetch(ahead[key] + at * kElement);
          }
          const Floats v = decode(tile.value_rows[key], at);
          SPLITFUSE_UNROLL
          for (int row = 0; row < Width; ++row) {
            sums[row][vector] = fma(splat(weights[key * Width + row]), v, sums[row][vector]);
          }
        }
      } while (++key < keys.hi);
      SPLITFUSE_UNROLL
      for (int row = 0; row < Width; ++row) {
        const Floats decay = splat(block.decay[0][row]);
        float* output = block.outputs + row * row_stride() + channel;
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector, output += kLanes) {
          store(output, fma(load(output), decay, sums[row][vector]));
        }
      }
    }
    if constexpr (Vectors > 1) {
      if (channel < dim) add_values<Width, Vectors / 2>(decode, block, tile, keys, channel);
    }
  }

  Workspace work_;
  Depth depth_;
  float factor_;
  const KeyTile* next_ = nullptr;
};

SPLITFUSE_TARGET_END
