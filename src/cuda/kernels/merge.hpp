#pragma once

// The one merge: warps, key splits, sink logits and the caller's parts all join here.

#include "cuda/kernels/numbers.hpp"

namespace splitfuse::detail::cuda {

/// The weight of a partial result: sum * e^largest. As one LSE, a huge score would swallow the sum.
struct Weight {
  float largest = -kInfinity;
  float sum = 0;
};

/// Some channels of a partial result, not yet divided by its sum.
template <int kCount>
struct Partial {
  Weight weight;
  float sums[kCount]{};

  /// Adding 0 turns -0 into 0, so that the sign of a hidden value cannot show.
  [[nodiscard]] SPLITFUSE_DEVICE float output(int index) const {
    return fmaf(sums[index], weight.sum == 0 ? 0 : 1 / weight.sum, 0);
  }
  [[nodiscard]] SPLITFUSE_DEVICE float lse() const {
    return weight.sum == 0 ? -kInfinity : weight.largest + logf(weight.sum);
  }
};

/// Joins parts in their order. weight_of(part) gives a `Weight`, and sum_of(part, index) a channel.
template <int kCount, class WeightOf, class SumOf>
SPLITFUSE_DEVICE Partial<kCount> merge_parts(int num_parts, const WeightOf& weight_of,
                                             const SumOf& sum_of) {
  Partial<kCount> whole;
  for (int part = 0; part < num_parts; ++part) {
    whole.weight.largest = fmaxf(whole.weight.largest, weight_of(part).largest);
  }
  for (int part = 0; part < num_parts; ++part) {
    const Weight weight = weight_of(part);
    // An empty part's channels may hold anything.
    if (weight.largest == -kInfinity && !std::isnan(weight.sum)) continue;
    const float factor = fast_exp2((weight.largest - whole.weight.largest) * kLog2E);
    whole.weight.sum = fmaf(factor, weight.sum, whole.weight.sum);
    SPLITFUSE_UNROLLED
    for (int index = 0; index < kCount; ++index) {
      whole.sums[index] = fmaf(factor, sum_of(part, index), whole.sums[index]);
    }
  }
  return whole;
}

/// The public `merge`. A block takes a row, and a thread a channel.
struct Merge {
  using Arguments = MergeArguments;

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    const int64_t num_rows = call.shape[0] * call.shape[1] * call.shape[2];
    for (int64_t row = block_index(); row < num_rows; row += num_blocks()) {
      const int64_t outer = row / call.shape[2];
      const int64_t at[] = {outer / call.shape[1], outer % call.shape[1], row % call.shape[2]};
      const auto in = [&](const Rows& rows) { return row_at(rows, at[0], at[1], at[2]); };
      float lse = 0;
      for (int channel = thread_index(); channel < call.dim; channel += kThreads) {
        const Partial<1> whole = merge_parts<1>(
            call.num_parts,
            [&](int part) {
              return Weight{load_number(in(call.lses[part]), DType::kFloat32), 1};
            },
            [&](int part, int /*index*/) {
              return load_number(in(call.outs[part]), call.outs[part].dtype, channel);
            });
        store_number(in(call.out), call.out.dtype, channel, whole.output(0));
        lse = whole.lse();
      }
      sync_block();  // The LSE may replace that of a part.
      if (thread_index() == 0 && call.lse.data != nullptr) {
        store_number(in(call.lse), DType::kFloat32, 0, lse);
      }
    }
  }
};

}  // namespace splitfuse::detail::cuda
