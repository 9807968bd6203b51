#pragma once

// Where results go, and the kernel that completes `out` after the items have run.

#include "cuda/kernels/merge.hpp"

namespace splitfuse::detail::cuda {

/// One query head of one token.
struct QueryRow {
  int32_t index;  ///< Of the token, within its request.
  int32_t head;
};

/// `run` has checked this, but a graph may be replayed after an update to a larger batch.
SPLITFUSE_DEVICE bool step_fits(const AttentionArguments& call) {
  const Step& step = *call.step;
  return call.by_request
             ? step.num_requests <= call.request_axis && step.max_q_len <= call.token_axis
             : step.num_tokens <= call.token_axis;
}

/// In `q`, `out` or `lse`.
SPLITFUSE_DEVICE std::byte* row_at(const Rows& rows, const AttentionArguments& call,
                                   const RequestPlace& request, QueryRow row) {
  const int32_t token = call.by_request ? row.index : request.first_token + row.index;
  return row_at(rows, request.number, token, row.head);
}

SPLITFUSE_DEVICE float* partial_at(const AttentionArguments& call, const RequestPlace& request,
                                   QueryRow row, int split) {
  const int64_t first = request.first_partial + int64_t{row.index} * request.num_splits;
  const int64_t number = first * call.num_kv_heads * call.group + row.head * request.num_splits;
  return call.partials + (number + split) * (call.dim + kWeightFloats);
}

/// Stores the channels `first`, `first` + 32 and so on. The thread with channel 0 stores the LSE.
template <int kCount>
SPLITFUSE_DEVICE void store_result(const AttentionArguments& call, const RequestPlace& request,
                                   QueryRow row, int first, const Partial<kCount>& result) {
  std::byte* out = row_at(call.out, call, request, row);
  SPLITFUSE_UNROLLED
  for (int index = 0; index < kCount; ++index) {
    store_number(out, call.out.dtype, first + index * kLanes, result.output(index));
  }
  if (first == 0 && call.lse.data != nullptr) {
    store_number(row_at(call.lse, call, request, row), DType::kFloat32, 0, result.lse());
  }
}

struct Finish {
  using Arguments = AttentionArguments;

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    const Step& step = *call.step;
    const bool fits = step_fits(call);
    if (fits) merge_splits(call, step);
    const int64_t num_rows = int64_t{call.request_axis} * call.token_axis;
    const int64_t first = fits && !call.by_request ? step.num_tokens : 0;
    for (int64_t row = first + block_index(); row < num_rows; row += num_blocks()) {
      const int32_t request = static_cast<int32_t>(row) / call.token_axis;
      const int32_t token = static_cast<int32_t>(row) % call.token_axis;
      if (!fits) {
        fill(call, request, token, kNaN, kNaN);
      } else if (!call.by_request || request >= step.num_requests ||
                 token >= step.q_lens[request]) {
        fill(call, request, token, 0, -kInfinity);
      }
    }
  }

 private:
  static SPLITFUSE_DEVICE void merge_splits(const Arguments& call, const Step& step) {
    const int heads = call.num_kv_heads * call.group;
    const int64_t num_rows = int64_t{step.num_split_tokens} * heads;
    for (int64_t number = block_index(); number < num_rows; number += num_blocks()) {
      const SplitToken token = step.split_tokens[number / heads];
      const QueryRow row{token.index, static_cast<int32_t>(number % heads)};
      const float* first = partial_at(call, token.request, row, 0);
      const auto part_at = [&](int split) { return first + split * (call.dim + kWeightFloats); };
      for (int channel = thread_index(); channel < call.dim; channel += kThreads) {
        const Partial<1> whole = merge_parts<1>(
            token.request.num_splits,
            [&](int split) {
              return Weight{part_at(split)[call.dim], part_at(split)[call.dim + 1]};
            },
            [&](int split, int /*index*/) { return part_at(split)[channel]; });
        store_result(call, token.request, row, channel, whole);
      }
    }
  }

  static SPLITFUSE_DEVICE void fill(const Arguments& call, int32_t request, int32_t token,
                                    float number, float lse) {
    for (int head = warp_index(); head < call.num_kv_heads * call.group; head += kWarps) {
      for (int channel = lane_index(); channel < call.dim; channel += kLanes) {
        store_number(row_at(call.out, request, token, head), call.out.dtype, channel, number);
      }
      if (lane_index() == 0 && call.lse.data != nullptr) {
        store_number(row_at(call.lse, request, token, head), DType::kFloat32, 0, lse);
      }
    }
  }
};

}  // namespace splitfuse::detail::cuda
