#include "splitfuse/select_keys.hpp"

#include <algorithm>
#include <utility>

#include "backend/indexer_call.hpp"
#include "core/arithmetic.hpp"
#include "plan/arguments.hpp"
#include "plan/token_axes.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse {
namespace {

/// Of the heads of a span's tokens, which share the reading and packing of keys.
constexpr int64_t kSpanRows = 256;
constexpr int64_t kMinSplitKeys = 512;
constexpr int64_t kItemsPerThread = 16;

struct Arguments {
  const ConstView& q;
  const CacheStorage& cache;
  const ConstView& weights;
  const View& out;
  const View& scores;
};

void check_output(std::string_view name, const ConstView& output, const Arguments& arguments) {
  require_rows(name, output);
  require_writable(name, output);
  require_apart(name, output, arguments.cache);
  require_apart(name, output, "q", arguments.q);
  require_apart(name, output, "weights", arguments.weights);
}

IndexerCall check_call(const CheckedBatch& batch, const Arguments& arguments) {
  const auto& [q, cache, weights, out, scores] = arguments;
  IndexerCall call;
  call.start = std::chrono::steady_clock::now();
  call.batch = &batch;
  call.num_q_heads = call.group = static_cast<int32_t>(q.shape[q.rank - 2]);
  call.head_dim = static_cast<int32_t>(cache.geometry.head_dim);
  call.page_size = cache.geometry.page_size;
  call.cache = cache.attended;
  call.basis = cache.basis;

  const TokenAxes axes(q, batch, batch.num_tokens);
  axes.check("q", q, call.num_q_heads, call.head_dim);
  call.q = axes.array(q, call.head_dim);
  axes.check_per_head("weights", weights, call.num_q_heads);
  require_float("weights", weights);
  call.weights = axes.array(weights, 1);

  axes.check_shape("out", out, 1, kAnySize);
  require<TypeError>(out.dtype == DType::kInt32 || out.dtype == DType::kInt64,
                     "out is {}, but must be int32 or int64", out.dtype);
  const int64_t count = last_size(out);
  require_range("count, the last axis of out,", count, 1, limits::kMaxLength);
  check_output("out", out, arguments);
  call.positions = axes.array(out, count);
  call.count = static_cast<int32_t>(std::min(count, batch.max_kv_len));
  if (scores) {
    axes.check_shape("scores", scores, 1, count);
    require_dtype("scores", scores, DType::kFloat32);
    check_output("scores", scores, arguments);
    require_apart("scores", scores, "out", out);
    call.scores = axes.array(scores, count);
  }
  return call;
}

void add_spans(IndexerCall& call, Work& work) {
  const CheckedBatch& batch = *call.batch;
  work.spans.clear();
  work.tokens.clear();
  call.span_tokens = static_cast<int32_t>(
      std::min(batch.max_q_len, std::clamp<int64_t>(kSpanRows / call.group, 1, kMaxIndexerTokens)));
  batch.for_each_token(0, batch.num_tokens, [&](TokenPlace place) {
    if (place.index % call.span_tokens == 0) {
      work.spans.push_back({.first_token = place.row, .request = place.request, .keys = {}});
    }
    const KeyRange visible = batch.visible(batch.requests[place.request], place.index);
    work.tokens.push_back({.place = place, .visible = visible, .partials = {}});
    Span& span = work.spans.back();
    span.num_tokens += 1;
    span.keys = span.keys | visible;
    span.cost += static_cast<double>(visible.size()) * call.group * call.head_dim;
  });
}

/// A key's score has the same bits in any item, so the cuts may follow the batch and the threads.
void add_items(IndexerCall& call, Work& work) {
  work.items.clear();
  work.split_tokens.clear();
  work.num_partials = 0;
  double total = 1;
  for (const Span& span : work.spans) total += span.cost;
  work.total_cost = static_cast<int64_t>(std::min(total, 0x1p62));
  const auto wanted = static_cast<double>(num_threads() == 1 ? 0 : num_threads() * kItemsPerThread);
  for (int32_t number = 0; number < std::ssize(work.spans); ++number) {
    Span& span = work.spans[number];
    const int64_t length = std::max(span.keys.size(), 1);
    const int64_t splits = std::max<int64_t>(
        std::min(static_cast<int64_t>(wanted * span.cost / total), length / kMinSplitKeys), 1);
    span.split_keys = static_cast<int32_t>(round_up(ceil_div(length, splits), kMaxTileKeys));
    span.num_splits = static_cast<int32_t>(ceil_div(length, span.split_keys));
    for (int32_t key_split = 0; key_split < span.num_splits; ++key_split) {
      const int32_t first_key = span.keys.lo + key_split * span.split_keys;
      work.items.push_back({.cost = static_cast<int64_t>(span.cost) / span.num_splits,
                            .span = number,
                            .num_heads = 1,
                            .key_split = key_split,
                            .keys = span.keys & KeyRange{first_key, first_key + span.split_keys}});
    }
    if (span.num_splits == 1) continue;
    call.partial_keys = std::max(call.partial_keys, std::min(call.count, span.split_keys));
    for (Token& token : std::span(work.tokens).subspan(span.first_token, span.num_tokens)) {
      token.partials = {work.num_partials, span.num_splits};
      work.num_partials += span.num_splits;
      work.split_tokens.push_back({token.place, token.partials});
    }
  }
  std::ranges::sort(work.items, std::greater(), &WorkItem::cost);
}

/// What one call leaves for the next, so that calls of the same size allocate nothing.
struct Memory {
  CheckedBatch batch;
  Work work;
  Scratch scratch;
};

}  // namespace

void select_keys(const ConstView& q, const KVCache& cache, const Batch& batch,
                 const ConstView& weights, const View& out, const SelectOptions& options) {
  const CacheStorage& pages = storage_of(cache);
  require(pages.geometry.num_kv_heads == 1,
          "cache has num_kv_heads {}, but that of select_keys must have 1",
          pages.geometry.num_kv_heads);
  require_query_axes(q, batch.num_tokens());
  const BatchRules rules =
      rules_for(pages.geometry, q.shape[q.rank - 2], {.window = options.window});

  // It is taken out meanwhile, since a host's parallel-for may run another call on this thread.
  thread_local Memory spare;
  Memory memory = std::exchange(spare, {});
  memory.batch.causal.assign(options.causal, rules.max_requests);
  memory.batch.assign(batch, rules);
  IndexerCall call = check_call(memory.batch, {q, pages, weights, out, options.scores});
  add_spans(call, memory.work);
  add_items(call, memory.work);
  pages.backend->select_keys(call, memory.work, out, memory.scratch);
  spare = std::move(memory);
}

}  // namespace splitfuse
