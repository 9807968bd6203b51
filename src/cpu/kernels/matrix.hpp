#pragma once

// The kernel for many rows, which arithmetic bounds. Rows lie along the lanes, so nothing is summed
// across them, and both products are one micro-kernel on a tile that is packed once for all blocks.

#include <algorithm>

#include "cpu/attention/softmax.hpp"
#include "cpu/kernels/doubled_steps.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"
#include "cpu/kernels/squares.hpp"

SPLITFUSE_TARGET_BEGIN

/// sums[column] += rows[step] * scalars[step * StepStride + column * ColumnStride], over `Steps`
/// steps. `rows` has `Vectors` vectors to a step.
template <bool Pairs, int Steps, int StepStride, int ColumnStride, class Sum, int Columns,
          int Vectors>
SPLITFUSE_INLINE void multiply_unrolled(Sum (&sums)[Columns][Vectors], const float* rows,
                                        const float* scalars) {
  SPLITFUSE_UNROLL
  for (int step = 0; step < Steps; ++step) {
    Floats row[Vectors];
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      row[vector] = load_once(rows + (step * Vectors + vector) * kLanes);
    }
    SPLITFUSE_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const Floats scalar = load_word(scalars + step * StepStride + column * ColumnStride);
      SPLITFUSE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        Sum& sum = sums[column][vector];
        sum = multiply_add<Pairs>(row[vector], scalar, sum);
      }
    }
  }
}

/// Narrow vectors do so little in a step that the loop itself would show. With bfloat16 pairs, a
/// block may see only `kAccumulators / 4` steps of a tile.
inline constexpr int kUnrolledSteps =
    std::min(Target::kUnroll, kAccumulators / (Target::kBf16Dot ? 4 : 2));

/// The same over a positive multiple of `kUnrolledSteps`.
template <bool Pairs, int StepStride, int ColumnStride, int Columns, int Vectors>
SPLITFUSE_INLINE void multiply(Floats (&sums)[Columns][Vectors], const float* rows,
                               const float* scalars, int steps) {
  const float* const end = rows + steps * Vectors * kLanes;
  do {
    multiply_unrolled<Pairs, kUnrolledSteps, StepStride, ColumnStride>(sums, rows, scalars);
    scalars += kUnrolledSteps * StepStride;
  } while ((rows += kUnrolledSteps * Vectors * kLanes) != end);
}

/// A block's queries are [depth][row] and its sums [channel][row].
class MatrixKernel {
 public:
  static constexpr const char* kName = "matrix";
  static constexpr bool kIsAvailable = true;
  static constexpr int kMaxWidth = 2 * kLanes;
  static constexpr bool kReadsValuesLate = false;

  static bool serves(const Call& /*call*/, const Span& /*span*/) { return true; }
  static int64_t scratch_words(const Workspace& work) {
    return kMaxTileKeys * (work.key_words + work.value_words);
  }

  MatrixKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : call_(call),
        work_(work),
        packed_values_(work.of_kernel + kMaxTileKeys * work.key_words),
        words_(call, keys_in_pairs(call)),
        factor_(call.scale * kLog2E),
        tile_keys_(tile_keys_for(words_.stride, num_rows)) {}

  [[nodiscard]] int tile_keys() const { return tile_keys_; }
  [[nodiscard]] int query_words() const { return words_.stride; }
  [[nodiscard]] float* scores() const { return work_.scores; }
  static void catch_up() {}
  [[nodiscard]] static int64_t row_stride() { return 1; }
  [[nodiscard]] static int64_t channel_stride(const Block& block) { return block.width; }

  static int max_width() { return kMaxWidth; }
  static int width_for(int num_rows) { return num_rows <= kLanes ? kLanes : kMaxWidth; }

  template <class Use>
  SPLITFUSE_INLINE static void with_shape(const Block& block, const Use& use) {
    if (block.width == kLanes) return use(Shape<kLanes>());
    use(Shape<kMaxWidth>());
  }

  /// Keys, or channels, to a call of the micro-kernel.
  template <class S>
  static constexpr int kKeyStep = kAccumulators / S::kVectorsPerKey;

  void load_queries(const ItemRows& rows, const Block& block) const {
    load_columns(rows, block);
    if (!words_.pairs) double_queries(block, block.queries, words_.stride);
    if (Target::kBf16Squares && words_.pairs)
      with_shape(block, [&]<class S>(S) { zip_steps<S::kWidth>(block.queries, words_.stride); });
  }

  static void double_queries(const Block& block, float* queries, int steps) {
    if constexpr (Target::kDoublesSteps)
      with_shape(block, [&]<class S>(S) { double_steps<S::kWidth>(queries, steps); });
  }

  [[nodiscard]] const float* outputs_by_row(const Block& block) const {
    transpose(block.outputs, work_.value_words, block.width, work_.staging);
    return work_.staging;
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    value_pairs_ = values_in_pairs(call_, tile.source());
    ahead_ = prefetcher.start(ahead, product_rounds(tile, num_rows) + packing_rounds(tile, words_));
    pack_tile_keys(tile, ahead_);
    pack_tile_values(tile);
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (words_.pairs) return score_with<S, Target::kBf16Dot>(block, tile, keys);
    score_with<S, false>(block, tile, keys);
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    if (value_pairs_) return accumulate_with<S, Target::kBf16Dot>(block, tile, keys);
    accumulate_with<S, false>(block, tile, keys);
  }

 protected:
  /// A long tile loads and stores the sums less often. With few blocks to repay its packing, it
  /// matters more that the packed keys stay in the L1 cache.
  static int tile_keys_for(int key_words, int64_t num_rows) {
    if (num_rows > 128 || key_words <= 64) return kMaxTileKeys;
    return key_words <= 128 ? 64 : 32;
  }

  void load_columns(const ItemRows& rows, const Block& block) const {
    if (!rows.are_stored_as(words_)) {
      rows.load_queries(block, words_, work_.staging);
      return transpose(work_.staging, block.width, words_.stride, block.queries);
    }
    const std::byte* stored[kMaxWidth];
    std::fill_n(stored, kMaxWidth, kZeroRow);
    rows.for_each_in(call_.q, block, [&](int row, const std::byte* query) { stored[row] = query; });
    transpose_rows([&](int64_t row) { return stored[row]; }, block.width, words_.stride,
                   block.queries);
  }

  void pack_tile_keys(const KeyTile& tile, Prefetcher::Cursor& ahead) const {
    pack_keys(tile, words_, work_.of_kernel, ahead);
    if (Target::kBf16Squares && words_.pairs)
      zip_keys(work_.of_kernel, int64_t{tile.padded_size()} * words_.stride);
  }

  void pack_tile_values(const KeyTile& tile) const {
    with_values<kHasPairs>(tile, value_pairs_, [&](auto pairs, auto decode) {
      pack_values<pairs>(tile, decode, packed_values_);
    });
    if (Target::kBf16Squares && value_pairs_)
      zip_steps<kPanel>(packed_values_, tile.padded_size() / 2 * work_.value_words / kPanel);
    if (Target::kDoublesSteps && !value_pairs_)
      double_steps<kPanel>(packed_values_, tile.padded_size() * work_.value_words / kPanel);
  }

  template <bool Pairs>
  static constexpr bool kInSquares = Pairs&& Target::kBf16Squares;

  template <bool Pairs, int StepStride, int ColumnStride, class Sums>
  SPLITFUSE_INLINE static void add_products(Sums& sums, const float* rows, const float* scalars,
                                            int steps) {
    if constexpr (kInSquares<Pairs>) {
      multiply_squares<StepStride, ColumnStride>(sums, rows, scalars, steps);
    } else {
      multiply<Pairs, StepStride, ColumnStride>(sums, rows, scalars, steps);
    }
  }

  [[nodiscard]] int64_t product_rounds(const KeyTile& tile, int num_rows) const {
    const int64_t per_key = words_.stride + work_.value_words / (value_pairs_ ? 2 : 1);
    return ceil_div(num_rows, kLanes) * tile.padded_size() * per_key / kAccumulators;
  }

  template <class S, bool Pairs>
  [[gnu::noinline]] void score_with(Block& block, const KeyTile& tile, KeyRange keys) {
    constexpr int kKeys = kKeyStep<S>;
    const bool is_scaled = static_cast<bool>(tile.source().key_scale);
    const auto num_words = static_cast<int>(round_up(words_.num_words, kUnrolledSteps));
    Floats largest[S::kVectorsPerKey];
    for (Floats& lanes : largest) lanes = splat(-kInfinity);
    for (int first = keys.lo; first < keys.hi; first += kKeys) {
      ahead_.advance(words_.stride);
      Floats sums[kKeys][S::kVectorsPerKey] = {};
      const float* line = work_.of_kernel + key_offset(words_, first, 0);
      if constexpr (Target::kDoublesSteps) {
        multiply_doubled<Pairs, true>(sums, block.queries, line, num_words);
      } else {
        int word = 0;
        do {
          add_products<Pairs, 1, kLine>(sums, block.queries + word * S::kWidth, line,
                                        std::min(kLine, num_words - word));
          line += kPanel * kLine;
        } while ((word += kLine) < num_words);
      }
      if constexpr (kInSquares<Pairs>) sort_squares(sums);
      float* score = work_.scores + first * S::kWidth;
      const Floats factor = splat(factor_);
      SPLITFUSE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < S::kVectorsPerKey; ++vector, score += kLanes) {
          const Floats scaled = sums[key][vector] * factor;
          largest[vector] = max(scaled, largest[vector]);
          store(score, scaled);
        }
      }
    }
    for (int vector = 0; vector < S::kVectorsPerKey; ++vector)
      block.tile_max[vector] = largest[vector];
    block.knows_tile_max = !is_scaled;
    if (is_scaled) {
      S::transform(work_.scores, keys, [&](Floats score, int key, int /*vector*/) {
        return score * tile.key_scales[key];
      });
    }
  }

  template <class S, bool Pairs>
  [[gnu::noinline]] void accumulate_with(Block& block, const KeyTile& tile, KeyRange keys) {
    constexpr int kChannels = kKeyStep<S>;
    constexpr int kKeysPerStep = Pairs ? 2 : 1;
    softmax<S, Pairs, kKeyStep<S>>(block, tile.dynamic_value_scales(), keys, work_);
    const int first = keys.lo / kKeysPerStep;
    const int steps = (keys.hi - keys.lo) / kKeysPerStep;
    const int tile_steps = tile.padded_size() / kKeysPerStep;
    if constexpr (kInSquares<Pairs>) zip_steps<S::kWidth>(work_.weights + first * S::kWidth, steps);
    if constexpr (Target::kDoublesSteps)
      double_steps<S::kWidth>(work_.weights + first * S::kWidth, steps);
    float* output = block.outputs;
    for (int channel = 0; channel < call_.value_dim; channel += kChannels) {
      // A tile is summed from zero, which keeps rounding from piling up over a long request.
      Floats sums[kChannels][S::kVectorsPerKey] = {};
      ahead_.advance(steps);
      const float* values = packed_values_ + value_offset(tile_steps, first, channel);
      if constexpr (kInSquares<Pairs>) values += channel % kPanel;  // Each has two words there.
      if constexpr (Target::kDoublesSteps) {
        multiply_doubled<Pairs, false>(sums, work_.weights + first * S::kWidth, values, steps);
      } else {
        add_products<Pairs, kPanel, 1>(sums, work_.weights + first * S::kWidth, values, steps);
      }
      if constexpr (kInSquares<Pairs>) sort_squares(sums);
      SPLITFUSE_UNROLL
      for (int column = 0; column < kChannels; ++column) {
        SPLITFUSE_UNROLL
        for (int vector = 0; vector < S::kVectorsPerKey; ++vector, output += kLanes) {
          store(output, fma(load(output), block.decay[vector], sums[column][vector]));
        }
      }
    }
  }

  const Call& call_;
  Workspace work_;  ///< The packed keys come first in its room for the kernel.
  float* packed_values_;
  KeyWords words_;
  float factor_;
  int tile_keys_;
  // Of the current tile.
  bool value_pairs_ = false;
  Prefetcher::Cursor ahead_;
};

SPLITFUSE_TARGET_END
