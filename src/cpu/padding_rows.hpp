#pragma once

#include "batch/checked_batch.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {

/// Calls clear(place), on any thread, for each row of `out` that belongs to no token of the batch.
/// `out` has one or two token axes, and then heads and channels.
template <class Clear>
void for_each_padding_row(const CheckedBatch& batch, const ConstView& out, const Clear& clear) {
  const bool by_request = out.rank == 4;
  const int64_t per_request = by_request ? out.shape[1] : 1;
  const int64_t num_rows = out.shape[0] * per_request;
  if (num_rows == batch.num_tokens) return;
  const int64_t first = by_request ? 0 : batch.num_tokens;
  const int64_t row_bytes = out.shape[out.rank - 2] * out.shape[out.rank - 1] * size_of(out.dtype);
  run_ranges(num_rows - first, row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = first + begin; row < first + end; ++row) {
      const TokenPlace place{static_cast<int32_t>(row / per_request),
                             static_cast<int32_t>(row % per_request), static_cast<int32_t>(row)};
      const bool is_token = by_request && place.request < std::ssize(batch.requests) &&
                            place.index < batch.requests[place.request].q_len;
      if (!is_token) clear(place);
    }
  });
}

}  // namespace splitfuse::detail
