#pragma once

// The arithmetic of one warp: 16 rows against its keys of each tile, as in FlashAttention-2.
//
// Scores and sums lie in fragments of 16 rows by 8 columns, as `multiply_add` leaves them. Number n
// of a fragment belongs to the lane's row n / 2 and its column n % 2. Four lanes share a row.

#include "cuda/kernels/merge.hpp"
#include "cuda/kernels/non_finite.hpp"

namespace splitfuse::detail::cuda {

/// A row in shared memory. The spare chunk puts eight rows in a column on different banks.
template <int kDim>
using SharedRow = Chunk[kDim / kChunkNumbers + 1];

/// A warp's finished row there: the sums, then the weight, and padding against bank conflicts.
template <int kDim>
using SharedPartial = float[kDim + 8];

/// What decides the scores of one of a lane's two rows, in one tile.
struct RowRules {
  Keys visible;  ///< All keys and positions here count from the warp's first key in the tile.
  int32_t position;
  float slope;
};

template <DType kElement, int kDim, int kKeys>
class WarpRows {
 public:
  using Scores = float[kKeys / 8][4];

  /// The lane's first row. Its second is 8 further on.
  static SPLITFUSE_DEVICE int lane_row() { return lane_index() / 4; }

  /// Adds the products to `scores`.
  static SPLITFUSE_DEVICE void score(const SharedRow<kDim>* queries, const SharedRow<kDim>* keys,
                                     Scores& scores) {
    const int lane = lane_index();
    SPLITFUSE_UNROLLED
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t q[4];
      load_matrices(q, &queries[lane % 16][chunk + lane / 16]);
      SPLITFUSE_UNROLLED
      for (int step = 0; step < kSteps; ++step) {
        uint32_t k[4];
        load_matrices(k, &keys[16 * step + lane / 16 * 8 + lane % 8][chunk + lane / 8 % 2]);
        multiply_add<kElement>(scores[2 * step], q, k[0], k[1]);
        multiply_add<kElement>(scores[2 * step + 1], q, k[2], k[3]);
      }
    }
  }

  /// A hidden key's score becomes -inf, whatever its product was.
  static SPLITFUSE_DEVICE void apply(const AttentionArguments& call, const RowRules (&rules)[2],
                                     bool has_alibi, bool hides_keys, Scores& scores) {
    for_each(scores, [&](float& score, int /*row*/, int /*key*/) { score *= call.scale; });
    if (call.softcap != 0) {
      const float inverse = 1 / call.softcap;
      for_each(scores, [&](float& score, int /*row*/, int /*key*/) {
        score = call.softcap * tanhf(score * inverse);
      });
    }
    if (has_alibi) {
      for_each(scores, [&](float& score, int row, int key) {
        score =
            fmaf(-rules[row].slope, fabsf(static_cast<float>(rules[row].position - key)), score);
      });
    }
    if (hides_keys) {
      for_each(scores, [&](float& score, int row, int key) {
        if (!sees(rules[row], key)) score = -kInfinity;
      });
    }
  }

  /// Folds the scores into the running softmax, and adds the weighted values.
  SPLITFUSE_DEVICE void accumulate(Scores& scores, const SharedRow<kDim>* values) {
    float decay[2];
    uint32_t weights[kSteps][4];
    weigh(scores, decay, weights);
    add_values(values, decay, weights);
  }

  /// Gives the numbers that were cleared from the tile to the rows that see them. No weight could
  /// make one finite. value_of(key) is a value as it lies in the cache.
  template <class ValueOf>
  SPLITFUSE_DEVICE void add_non_finite(const RowRules (&rules)[2], const ValueOf& value_of) {
    SPLITFUSE_ROLLED
    for (int key = 0; key < kKeys; ++key) {
      const bool is_seen[] = {sees(rules[0], key), sees(rules[1], key)};
      if (!is_seen[0] && !is_seen[1]) continue;
      const uint16_t* value = reinterpret_cast<const uint16_t*>(value_of(key)) + lane_column();
      SPLITFUSE_UNROLLED
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        SPLITFUSE_UNROLLED
        for (int number = 0; number < 4; ++number) {
          const uint16_t bits = value[8 * chunk + number % 2];
          if (!is_finite<kElement>(bits) && is_seen[number / 2]) {
            sums_[chunk][number] += widen<kElement>(bits);
          }
        }
      }
    }
  }

  SPLITFUSE_DEVICE void store(SharedPartial<kDim>* rows) const {
    constexpr float kUnscale = 1.0F / (1U << kWeightExponent);
    SPLITFUSE_UNROLLED
    for (int row = 0; row < 2; ++row) {
      float* target = rows[lane_row() + 8 * row];
      SPLITFUSE_UNROLLED
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        target[8 * chunk + lane_column()] = sums_[chunk][2 * row] * kUnscale;
        target[8 * chunk + lane_column() + 1] = sums_[chunk][2 * row + 1] * kUnscale;
      }
      float sum = weights_[row].sum;
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      if (lane_column() == 0) {
        target[kDim] = weights_[row].largest;
        target[kDim + 1] = sum * kUnscale;
      }
    }
  }

 private:
  static constexpr int kChunks = kDim / kChunkNumbers;
  static constexpr int kSteps = kKeys / 16;
  /// float16 has nothing below 2^-24, and would lose a long tail of faint keys. So its weights are
  /// larger by this power of 2.
  static constexpr int kWeightExponent = kElement == DType::kFloat16 ? 15 : 0;

  static SPLITFUSE_DEVICE int lane_column() { return lane_index() % 4 * 2; }

  static SPLITFUSE_DEVICE bool sees(const RowRules& rules, int key) {
    return key >= rules.visible.lo && key < rules.visible.hi;
  }

  template <class Visit>
  static SPLITFUSE_DEVICE void for_each(Scores& scores, const Visit& visit) {
    SPLITFUSE_UNROLLED
    for (int fragment = 0; fragment < 2 * kSteps; ++fragment) {
      SPLITFUSE_UNROLLED
      for (int number = 0; number < 4; ++number) {
        visit(scores[fragment][number], number / 2, 8 * fragment + lane_column() + number % 2);
      }
    }
  }

  /// Two fragments of scores, rounded, are the left operand for 16 keys.
  SPLITFUSE_DEVICE void weigh(Scores& scores, float (&decay)[2], uint32_t (&weights)[kSteps][4]) {
    float reference[2] = {weights_[0].largest, weights_[1].largest};
    for_each(scores, [&](float& score, int row, int /*key*/) {
      reference[row] = fmaxf(reference[row], score);
    });
    SPLITFUSE_UNROLLED
    for (int row = 0; row < 2; ++row) {
      float largest = fmaxf(reference[row], shuffle_xor(reference[row], 1));
      largest = fmaxf(largest, shuffle_xor(largest, 2));
      reference[row] = largest == -kInfinity ? 0 : largest;  // -inf minus -inf would be NaN.
      decay[row] = fast_exp2((weights_[row].largest - reference[row]) * kLog2E);
      weights_[row].largest = largest;
    }
    float sum[2] = {};
    for_each(scores, [&](float& score, int row, int /*key*/) {
      score = fast_exp2(fmaf(score - reference[row], kLog2E, kWeightExponent));
      sum[row] += score;
    });
    SPLITFUSE_UNROLLED
    for (int row = 0; row < 2; ++row) {
      weights_[row].sum = fmaf(weights_[row].sum, decay[row], sum[row]);
    }
    SPLITFUSE_UNROLLED
    for (int fragment = 0; fragment < 2 * kSteps; ++fragment) {
      const float(&four)[4] = scores[fragment];
      weights[fragment / 2][fragment % 2 * 2] = pack<kElement>(four[0], four[1]);
      weights[fragment / 2][fragment % 2 * 2 + 1] = pack<kElement>(four[2], four[3]);
    }
  }

  /// Tensor cores may round their sums toward 0, which would add up over a long request. So each
  /// tile's product starts from 0, and joins the sums in the FMA that decays them anyway.
  SPLITFUSE_DEVICE void add_values(const SharedRow<kDim>* values, const float (&decay)[2],
                                   const uint32_t (&weights)[kSteps][4]) {
    const int lane = lane_index();
    SPLITFUSE_UNROLLED
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      float product[2][4] = {};
      SPLITFUSE_UNROLLED
      for (int step = 0; step < kSteps; ++step) {
        uint32_t v[4];
        load_transposed(v, &values[16 * step + lane % 16][chunk + lane / 16]);
        multiply_add<kElement>(product[0], weights[step], v[0], v[1]);
        multiply_add<kElement>(product[1], weights[step], v[2], v[3]);
      }
      SPLITFUSE_UNROLLED
      for (int number = 0; number < 8; ++number) {
        float& sum = sums_[chunk + number / 4][number % 4];
        sum = fmaf(sum, decay[number % 4 / 2], product[number / 4][number % 4]);
      }
    }
  }

  float sums_[kChunks][4] = {};
  Weight weights_[2];  ///< Each sum is over this lane's keys alone.
};

}  // namespace splitfuse::detail::cuda
