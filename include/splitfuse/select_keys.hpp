#pragma once

#include "splitfuse/batch.hpp"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

struct SelectOptions {
  /// Which keys a token can see, as for a plan.
  Causal causal{};
  Window window{};
  /// Receives the scores of the keys in `out`, and -inf beside each -1: float32, of its shape.
  View scores{};
};

/// The indexer of sparse attention. It picks each token's best visible keys, by
///
///     score = sum over heads of weight * max(0, q.k)
///
/// q is [tokens, heads, head_dim] and weights [tokens, heads], each of any float type. The cache
/// has one KV head, and its values are not read. `out` is [tokens, 1, count], int32 or int64, and
/// suits `RunOptions::selected`: positions, ascending, and then -1. All three may instead have the
/// token axes [requests, queries]. Ties go to the lower position, and a score of NaN ranks first.
void select_keys(const ConstView& q, const KVCache& cache, const Batch& batch,
                 const ConstView& weights, const View& out, const SelectOptions& options = {});

}  // namespace splitfuse
