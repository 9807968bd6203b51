#include "splitfuse/replay.hpp"

#include <algorithm>
#include <numeric>

#include "batch/query_ranges.hpp"
#include "core/arrays.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {

AttentionState attention_state(const Batch& batch, const ConstView& num_drafts,
                               bool chunked_prefill) {
  const QueryRanges queries(batch);
  const Indices drafts =
      num_drafts ? Indices("num_drafts", num_drafts, "requests", {queries.size()}) : Indices();
  bool all_fresh = true;
  bool all_single = true;
  bool all_verify = true;
  for (int64_t request = 0; request < queries.size(); ++request) {
    const auto [start, q_len] = queries[request];
    const int64_t count = drafts ? drafts.checked(request, 0, q_len) : 0;
    if (q_len == 0) continue;
    all_fresh = all_fresh && start <= 0;
    all_single = all_single && q_len == 1;
    all_verify = all_verify && q_len - count == 1;
  }
  if (all_fresh) return AttentionState::kPrefillNoCache;
  if (all_single) return AttentionState::kDecodeOnly;
  if (all_verify) return AttentionState::kSpecDecoding;
  return chunked_prefill ? AttentionState::kChunkedPrefill : AttentionState::kPrefillCacheHit;
}

RequestOrder decode_first_order(const Batch& batch, int64_t decode_threshold) {
  require_range("decode_threshold", decode_threshold, 1, limits::kMaxTokens);
  const QueryRanges queries(batch);
  RequestOrder order{.requests = std::vector<int64_t>(queries.size())};
  std::iota(order.requests.begin(), order.requests.end(), 0);
  const auto padding =
      std::stable_partition(order.requests.begin(), order.requests.end(),
                            [&](int64_t request) { return queries[request].q_len > 0; });
  const auto prefills = std::stable_partition(
      order.requests.begin(), padding,
      [&](int64_t request) { return queries[request].q_len <= decode_threshold; });
  order.num_decodes = prefills - order.requests.begin();
  return order;
}

std::vector<int64_t> bucket_sizes(int64_t largest) {
  require_range("largest", largest, 1, limits::kMaxTokens);
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size < largest; size += std::min<int64_t>(size, 8)) sizes.push_back(size);
  sizes.push_back(largest);
  return sizes;
}

std::optional<int64_t> bucket_for(int64_t count, const ConstView& sizes) {
  require_range("count", count, 0, limits::kMaxTokens);
  const Indices buckets("sizes", sizes, "buckets", {kAnySize});
  require_range("the number of sizes", buckets.size(), 0, limits::kMaxTokens);
  std::optional<int64_t> best;
  for (int64_t index = 0; index < buckets.size(); ++index) {
    const int64_t size = buckets.checked(index, 1, limits::kMaxTokens);
    if (size >= count) best = std::min(size, best.value_or(size));
  }
  return best;
}

void pad(Step& step, int64_t num_tokens, std::optional<int64_t> num_requests) {
  const int64_t requests = num_requests.value_or(step.batch().num_requests());
  require_range("num_tokens", num_tokens, std::ssize(step.slots), limits::kMaxTokens);
  require_range("num_requests", requests, step.batch().num_requests(), limits::kMaxRequests);
  require_range("step.table_width", step.table_width, 0, limits::kMaxLength);
  require_range("step.conv_width", step.conv_width, 1, limits::kMaxConvWidth);
  step.page_table.resize(requests * step.table_width, -1);  // The largest, so the first to fail.
  step.q_lens.resize(requests, 0);
  step.kv_lens.resize(requests, 0);
  step.state_reads.resize(requests * (step.conv_width - 1), -1);
  step.positions.resize(num_tokens, 0);
  step.slots.resize(num_tokens, -1);
  step.state_writes.resize(num_tokens, -1);
}

Batch Step::batch() const& {
  const int64_t num_requests = std::ssize(q_lens);
  int64_t num_entries = 0;
  require(!__builtin_mul_overflow(num_requests, table_width, &num_entries) &&
              num_entries == std::ssize(page_table),
          "step.page_table has {} entries, but must have requests * table_width = {} * {}",
          page_table.size(), num_requests, table_width);
  return {.q_lens = q_lens,
          .kv_lens = kv_lens,
          .page_table = {page_table.data(), {num_requests, table_width}},
          .parents = parents.empty() ? ConstView{} : ConstView{parents},
          .shard = shard};
}

}  // namespace splitfuse
