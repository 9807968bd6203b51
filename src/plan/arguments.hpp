#pragma once

#include <cstdint>

#include "batch/checked_batch.hpp"
#include "cache/storage.hpp"
#include "kernel/call.hpp"
#include "splitfuse/options.hpp"

namespace splitfuse {

/// `q` has one or two token axes with room for these tokens, and then heads and channels.
void require_query_axes(const ConstView& q, int64_t num_tokens);

/// Checks the arguments of a run against its plan, and translates them for the kernels.
/// The schedule and the partials are left for the caller to fill in.
Call make_call(const CheckedBatch& batch, const BatchRules& rules, int64_t num_q_heads,
               const ConstView& q, const CacheStorage& cache, const View& out,
               const RunOptions& options);

}  // namespace splitfuse
