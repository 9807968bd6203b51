#include "parallel/setup.hpp"

#include <algorithm>

#include "cache/storage.hpp"
#include "core/arithmetic.hpp"

namespace splitfuse::detail::parallel {
namespace {

Capacity capacity_within(const BatchRules& rules, int64_t pcp, int64_t decode_threshold) {
  const int64_t tokens = rules.max_tokens;
  const int64_t split_requests = std::min(rules.max_requests, tokens / (decode_threshold + 1));
  return {.requests = rules.max_requests,
          .tokens = tokens,
          .kv_len = rules.max_kv_len,
          .rows = std::min(tokens + split_requests, limits::kMaxTokens),
          .split_requests = split_requests,
          .split_rows = ceil_div(tokens, pcp) + 2 * split_requests};
}

}  // namespace

Setup::Setup(const Link& link, const Grid& grid, const KVCache& cache, int64_t own_q_heads,
             const PlanOptions& plan_options, const ParallelOptions& parallel_options)
    : geometry(cache.geometry()),
      num_q_heads(own_q_heads),
      window(plan_options.window),
      share_prefixes(plan_options.share_prefixes),
      options(parallel_options) {
  require(grid.num_ranks() == link.size(), "grid has {} ranks, but the communicator has {}",
          grid.num_ranks(), link.size());
  require_range("num_q_heads", num_q_heads, 1, limits::kMaxHeads / grid.dcp);
  require(geometry.num_kv_heads % grid.dcp == 0 || grid.dcp % geometry.num_kv_heads == 0,
          "num_kv_heads ({}) must be a multiple or a divisor of dcp ({})", geometry.num_kv_heads,
          grid.dcp);
  require(num_q_heads * grid.dcp % geometry.num_kv_heads == 0,
          "num_q_heads ({}) times dcp ({}) must be a multiple of num_kv_heads ({})", num_q_heads,
          grid.dcp, geometry.num_kv_heads);
  const Device device = plan_options.device.value_or(Device());
  require(device.is_cpu(), "device is {}, but a ParallelPlan runs on the CPU", device);
  require_range("decode_threshold", options.decode_threshold, 0, limits::kMaxTokens);
  require(options.context_route <= ContextRoute::kMoveKeys, "context_route is {}, which is none",
          static_cast<int>(options.context_route));

  place = GridPosition(grid, link.rank());
  rules = rules_for(geometry, grid.dcp * num_q_heads, plan_options);
  if (plan_options.max_requests && plan_options.max_tokens && plan_options.max_kv_len)
    capacity = capacity_within(rules, place.pcp, options.decode_threshold);
  const int64_t query_size = cache.dtype() == DType::kFloat32 ? 4 : 2;  // The likely one.
  query_bytes = geometry.head_dim * query_size + (geometry.value_dim + 1) * 4;
  key_bytes = storage_of(cache).arrays.bytes_per_key();
}

void Setup::add_shared(SharedArguments& shared) const {
  shared.add("pcp", place.pcp);
  shared.add("dcp", place.dcp);
  shared.add("interleave", place.shard.interleave);
  shared.add("num_q_heads", num_q_heads);
  shared.add("num_kv_heads", geometry.num_kv_heads);
  shared.add("head_dim", geometry.head_dim);
  shared.add("value_dim", geometry.value_dim);
  shared.add("the type of the cache", Digest().add(key_bytes).add(query_bytes));
  shared.add("decode_threshold", options.decode_threshold);
  shared.add("context_route", Digest().add(static_cast<int64_t>(options.context_route)));
  shared.add("separate_new_kv", rules.separate_new_kv ? 1 : 0);
}

Capacity Setup::capacity_for(Route route) const {
  if (route == Route::kWhole) return capacity;
  const ContextRoute chosen = options.context_route;
  const bool is_ruled_out = (route == Route::kMoveKeys && chosen == ContextRoute::kMoveQueries) ||
                            (route == Route::kMoveQueries && chosen == ContextRoute::kMoveKeys);
  const bool splits = place.shard.count > 1 && capacity.split_requests > 0;
  return splits && !is_ruled_out ? capacity : Capacity();
}

/// Each rank sends the other shards either its 1 / pcp of the rows, and gets as many results, or
/// its 1 / (pcp * dcp) of the keys.
int64_t Setup::most_keys_to_move(int64_t q_len) const {
  return q_len * num_q_heads * query_bytes * place.dcp / (kv_heads_of(0).size() * key_bytes);
}

}  // namespace splitfuse::detail::parallel
