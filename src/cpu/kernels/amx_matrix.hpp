#pragma once

// The matrix kernel on AMX's bfloat16 products. Those are so fast that the softmax takes about as
// long, so three blocks are under way at once:
//
//     tile registers:  scores of block n + 1,  values of block n - 1
//     vectors:         softmax of block n, in slices between the products

#include <algorithm>
#include <utility>

#include "cpu/kernels/amx_products.hpp"
#include "cpu/kernels/matrix.hpp"

SPLITFUSE_TARGET_BEGIN

class AmxKernel : public MatrixKernel {
 public:
  static constexpr const char* kName = "amx_matrix";
  static constexpr bool kIsAvailable = Target::kAmx;
  template <class S>
  static constexpr int kKeyStep = kStrip;

  /// With fewer rows, memory is the limit, and packing would be wasted.
  static bool serves(const Call& call, const Span& span) {
    return call.rows_of(span) >= kLine && std::min(call.head_dim, call.value_dim) >= kStrip &&
           all_keys_fit_pairs(call) && fits_pairs(call.cache.values) &&
           fits_pairs(call.sinks.values) && fits_pairs(call.new_kv.values);
  }
  static int64_t scratch_words(const Workspace& work) {
    return MatrixKernel::scratch_words(work) + kMaxTileKeys * kRowStep;
  }

  AmxKernel(const Call& call, const Workspace& work, int64_t num_rows)
      : MatrixKernel(call, work, num_rows),
        num_terms_(terms_for(call.basis.rotates ? DType::kFloat32 : call.q.dtype)),
        other_scores_(work.of_kernel + MatrixKernel::scratch_words(work)),
        other_weights_(work.weights + kMaxTileKeys * kRowStep / 2) {
    words_ = KeyWords(call, true);
    tile_keys_ = kMaxTileKeys;
  }

  [[nodiscard]] int query_words() const { return num_terms_ * words_.stride; }

  void load_queries(const ItemRows& rows, const Block& block) const {
    if (num_terms_ == 1) return MatrixKernel::load_queries(rows, block);
    const KeyWords floats(call_, false);
    rows.load_queries(block, floats, work_.staging);
    for (int term = 0; term < num_terms_; ++term) {
      take_term(floats, block.width, work_.of_kernel);
      transpose(work_.of_kernel, block.width, words_.stride,
                block.queries + term * words_.stride * block.width);
    }
  }

  void begin_tile(const KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    ahead_ = prefetcher.start(ahead, product_rounds(tile, num_rows) + packing_rounds(tile, words_));
    pack_tile_keys(tile, ahead_);
    pack_tile_values(tile);
  }

  template <class S>
  void score(Block& block, const KeyTile& tile, KeyRange keys) {
    if (to_weigh_.block != nullptr && to_weigh_.block->width != S::kWidth) catch_up();
    tile_ = &tile;
    std::swap(work_.scores, other_scores_);
    step<S>({&block, keys, work_.scores});
  }

  template <class S>
  void accumulate(Block& block, const KeyTile& /*tile*/, KeyRange keys) {
    to_weigh_ = {&block, keys, work_.scores};
  }

  void catch_up() {
    while (const Block* block = to_weigh_.block != nullptr ? to_weigh_.block : to_sum_.block)
      with_shape(*block, [&]<class S>(S /*shape*/) { step<S>({}); });
  }

 protected:
  void pack_tile_values(const KeyTile& tile) {
    value_pairs_ = true;
    MatrixKernel::pack_tile_values(tile);
    transpose_squares(packed_values_, value_squares(tile), ahead_, kRoundsPerSquare);
  }

  [[nodiscard]] int64_t product_rounds(const KeyTile& tile, int num_rows) const {
    const KeyRange all{0, tile.padded_size()};
    const int64_t per_block = score_squares(all) + sum_squares(all);
    return (ceil_div(num_rows, kMaxWidth) * per_block + value_squares(tile)) * kRoundsPerSquare;
  }

 private:
  /// A strip's four products take 64 cycles for each square, and so does transposing one.
  static constexpr int kRoundsPerSquare = 8;

  /// A block at one stage, with the scores or the weights that it has.
  struct Job {
    Block* block = nullptr;
    KeyRange keys{};
    float* numbers = nullptr;
  };

  /// A wider query is not rounded: it enters as a sum of bfloat16 numbers, of 8 bits each.
  static int terms_for(DType dtype) {
    return dtype == DType::kBFloat16 ? 1 : dtype == DType::kFloat16 ? 2 : 3;
  }

  /// Moves the first 8 bits of the queries in the staging area to `pairs`, row by row.
  void take_term(const KeyWords& floats, int num_rows, float* pairs) const {
    const auto take = [&](float* row, int channel, int end) {
      if (channel >= end) return Floats{};
      const auto term = as<Floats>(load<Bits>(row + channel) & 0xFFFF0000);
      store(row + channel, load(row + channel) - term);
      return term;
    };
    for (int index = 0; index < num_rows; ++index) {
      float* row = work_.staging + index * floats.stride;
      for (int word = 0; word < words_.stride; word += kLanes, pairs += kLanes) {
        const bool is_rope = word >= words_.rope_word;
        const int channel = is_rope ? floats.rope_word + 2 * (word - words_.rope_word) : 2 * word;
        const int end = is_rope ? floats.stride : floats.rope_word;
        store(pairs, pair_neighbours(take(row, channel, end), take(row, channel + kLanes, end)));
      }
    }
  }

  [[nodiscard]] int value_squares(const KeyTile& tile) const {
    return tile.padded_size() / kStrip * work_.value_words / kLine;
  }
  /// Those that the strips of either product go through.
  [[nodiscard]] int score_squares(KeyRange keys) const {
    return keys.size() / kStrip * query_words() / kLine;
  }
  [[nodiscard]] int sum_squares(KeyRange keys) const {
    return keys.size() / kStrip * static_cast<int>(ceil_div(work_.value_words, kStrip));
  }

  /// Moves each block on by one stage. All have the shape S, and any may be missing.
  template <class S>
  void step(const Job& to_score) {
    tile_->dynamic_value_scales() != nullptr ? overlap<S, true>(to_score)
                                             : overlap<S, false>(to_score);
    to_sum_ = std::exchange(to_weigh_, {});
    to_sum_.numbers = work_.weights;
    std::swap(work_.weights, other_weights_);
  }

  template <class S, bool IsScaled>
  [[gnu::noinline, gnu::flatten]] void overlap(const Job& to_score) {
    Softmax<S, true, kStrip> softmax;
    if (to_weigh_.block != nullptr)
      softmax.start(*to_weigh_.block, to_weigh_.keys, to_weigh_.numbers, work_.weights);
    const float* const scales = tile_->value_scales;
    const int batches = to_weigh_.keys.size() / softmax.kBatchKeys;
    const int squares = score_squares(to_score.keys) + sum_squares(to_sum_.keys);
    int credit = 0;  // Spreads the batches evenly over the squares.
    const auto weigh_some = [&] {
      for (credit += batches; credit >= squares; credit -= squares)
        softmax.template weigh_batch<IsScaled>(scales);
    };
    if (to_score.block != nullptr) multiply_keys<S>(to_score, weigh_some);
    if (to_sum_.block != nullptr) multiply_values<S>(to_sum_, weigh_some);
    if (to_weigh_.block != nullptr) softmax.template finish<IsScaled>(*to_weigh_.block, scales);
  }

  // In both products a strip's sums are read only after the next strip has been multiplied, since
  // they are slow to arrive in memory.

  template <class S, class Beside>
  SPLITFUSE_INLINE void multiply_keys(const Job& job, const Beside& beside) {
    using Sums = StripSums<S, Operands::kBFloat16>;
    constexpr int kVectors = S::kVectorsPerKey;
    const float* const key_scales = tile_->dynamic_key_scales();
    const float factor = factor_;
    Floats largest[2 * kVectors];
    SPLITFUSE_UNROLL
    for (Floats& lanes : largest) lanes = splat(-kInfinity);
    for (int first = job.keys.lo; first <= job.keys.hi; first += kStrip) {
      if (first < job.keys.hi) {
        ahead_.advance(score_squares({0, kStrip}) * kRoundsPerSquare);
        const Strip keys{work_.of_kernel + key_offset(words_, first, 0), words_.stride * kLine,
                         words_.stride / kLine};
        Sums::clear();
        for (int term = num_terms_ - 1; term >= 0; --term)
          Sums::add(keys, job.block->queries + term * words_.stride * S::kWidth, beside);
        Sums::store(job.numbers + first * S::kWidth);
      }
      for (int key = std::max(first - kStrip, job.keys.lo); key < first; key += 2) {
        SPLITFUSE_UNROLL
        for (int index = 0; index < 2 * kVectors; ++index) {
          float* score = job.numbers + key * S::kWidth + index * kLanes;
          Floats scaled = load(score) * factor;
          if (key_scales != nullptr) scaled *= key_scales[key + index / kVectors];
          largest[index] = max(scaled, largest[index]);
          store(score, scaled);
        }
      }
    }
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      job.block->tile_max[vector] = max(largest[vector], largest[vector + kVectors]);
    job.block->knows_tile_max = true;
  }

  /// Tile registers cannot be scaled, so a tile is summed from zero, and vectors apply the decay.
  template <class S, class Beside>
  SPLITFUSE_INLINE void multiply_values(const Job& job, const Beside& beside) {
    using Sums = StripSums<S, Operands::kBFloat16>;
    constexpr int kVectors = S::kVectorsPerKey;
    const int steps = tile_->padded_size() / 2;
    const int first_step = job.keys.lo / 2;
    const int channels = work_.value_words;
    const auto sums_of = [&](int channel) {
      return work_.staging + channel % (2 * kStrip) * S::kWidth;
    };
    for (int first = 0; first < channels + kStrip; first += kStrip) {
      if (first < channels) {
        const Strip values{packed_values_ + value_offset(steps, first_step, first),
                           first + kLine < channels ? steps * kLine : 0, job.keys.size() / kStrip};
        ahead_.advance(values.num_squares * kRoundsPerSquare);
        Sums::clear();
        Sums::add(values, job.numbers + first_step * S::kWidth, beside);
        Sums::store(sums_of(first));
      }
      if (first == 0) continue;
      const float* sums = sums_of(first - kStrip);
      float* outputs = job.block->outputs + (first - kStrip) * S::kWidth;
      const int words = (std::min(first, channels) - (first - kStrip)) * S::kWidth;
      const Floats decay[] = {job.block->decay[0], job.block->decay[kVectors - 1]};
      const auto add = [&](int word, Floats factor) __attribute__((always_inline)) {
        store(outputs + word, fma(load(outputs + word), factor, load(sums + word)));
      };
      for (int word = 0; word < words; word += 4 * kLanes) {
        add(word, decay[0]);
        add(word + kLanes, decay[1]);
        add(word + 2 * kLanes, decay[0]);
        add(word + 3 * kLanes, decay[1]);
      }
    }
  }

  TileShapesScope shapes_;
  int num_terms_;
  float* other_scores_;  ///< Both take turns with those of `work_`.
  float* other_weights_;
  const KeyTile* tile_ = nullptr;
  Job to_weigh_;
  Job to_sum_;
};

SPLITFUSE_TARGET_END
