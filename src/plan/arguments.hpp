#pragma once

#include "cache/storage.hpp"

namespace splitfuse::detail {

/// `q` has one or two token axes with room for these tokens, and then heads and channels.
void require_query_axes(const ConstView& q, int64_t num_tokens, Device device = {});

struct RunArguments {
  const ConstView& q;
  const CacheStorage& cache;
  const View& out;
  const RunOptions& options;
};

/// Checks a run and translates it for a back end, but writes nothing. `q` has `num_rows` tokens of
/// `num_q_heads` heads: all those of the batch and the rules, or one rank's share of them.
Call check_run(const BatchRules& rules, const CheckedBatch& batch, const RunArguments& arguments,
               int64_t num_rows, int64_t num_q_heads);

}  // namespace splitfuse::detail
