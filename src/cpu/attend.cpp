#include <chrono>
#include <cstring>
#include <optional>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/merge_row.hpp"
#include "cpu/padding_rows.hpp"
#include "cpu/selected_keys.hpp"
#include "cpu/skipped_keys.hpp"

namespace splitfuse::detail {
namespace {

int workers_for(const Work& work, const Call& call) {
  constexpr double kMinCostPerWorker = 1.5e6;  // About 5 us: less does not repay waking a thread.
  constexpr double kMinCostPerIdler = 2e5;     // For a thread that wakes only as part of its team.
  const double sink_cost = static_cast<double>(call.batch->num_tokens * call.num_q_heads) *
                           call.num_sinks * (call.head_dim + call.value_dim);
  const double cost = static_cast<double>(work.total_cost) + sink_cost;
  const int64_t most = std::min<int64_t>(std::ssize(work.items), num_threads());
  const auto workers =
      static_cast<int>(std::min(cost / kMinCostPerWorker, static_cast<double>(most)));
  return workers > 1 && cost >= kMinCostPerIdler * threads_woken_for(workers) ? workers : 1;
}

void reserve_partials(int64_t count, int64_t num_q_heads, int64_t value_dim, Scratch& scratch) {
  scratch.partials.reserve(
      checked_product("the plan's partial results", {count, num_q_heads, value_dim + 2, 4}));
}

/// Calls attend(part of the item, its list) for each of its key splits, and each head that has a
/// list of its own.
template <class Attend>
void for_each_list(const Call& call, const WorkItem& item, SelectedKeys selected,
                   const Attend& attend) {
  const Span& span = call.spans[item.span];
  WorkItem part = item;
  if (call.selected.is_per_head()) part.num_heads = 1;
  for (; part.first_head < item.first_head + item.num_heads; part.first_head += part.num_heads) {
    const KeyList list = selected.list_of(span, part.first_head);
    int32_t first = item.keys.lo;
    part.key_split = item.key_split;
    do {
      part.keys = item.keys & KeyRange{first, std::min(first + span.split_keys, list.size)};
      attend(part, list);
      ++part.key_split;
    } while ((first += span.split_keys) < item.keys.hi);
  }
}

void store_lse(const Call& call, TokenPlace place, int64_t head, PartialWeight weight) {
  if (!call.lse) return;
  const float lse = lse_of(weight);
  std::memcpy(call.lse.at(place, head), &lse, sizeof(lse));
}

void merge_splits(const Routines& code, const Call& call, const SplitToken& token, int64_t head) {
  const int64_t first = token.partials.row(head, call.num_q_heads);
  const auto part = [&](int64_t key_split) {
    const float* out = call.partial_outs + (first + key_split) * call.value_dim;
    return PartialRow{reinterpret_cast<const std::byte*>(out), DType::kFloat32,
                      call.partial_weights[first + key_split]};
  };
  store_lse(call, token.place, head,
            merge_row(code, token.partials.count, part, call.value_dim,
                      call.out.at(token.place, head), call.out.dtype));
}

void merge_partials(const Routines& code, const Work& work, const Call& call) {
  const int64_t count = std::ssize(work.split_tokens);
  if (count == 0) return;
  const int64_t bytes_per_row = work.num_partials / count * call.value_dim * 4;
  run_ranges(count * call.num_q_heads, bytes_per_row, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      merge_splits(code, call, work.split_tokens[index / call.num_q_heads],
                   index % call.num_q_heads);
  });
}

/// For a span that `merges_in_item`. Calls attend(the item's first key split), and puts the others
/// back. After the last, it merges them.
template <class Attend>
void attend_first_split(const Routines& code, const Call& call, WorkItem item, ItemQueue& queue,
                        const Attend& attend) {
  const Span& span = call.spans[item.span];
  if (item.keys.size() > span.split_keys) {
    WorkItem rest = item;
    ++rest.key_split;
    item.keys.hi = rest.keys.lo += span.split_keys;
    queue.put_back(rest);
    return attend(item);
  }
  attend(item);
  for (const Token& token : std::span(call.tokens + span.first_token, span.num_tokens)) {
    for (int64_t head = 0; head < call.num_q_heads; ++head)
      merge_splits(code, call, {token.place, token.partials}, head);
  }
}

void clear_padding(const Call& call, const ConstView& out) {
  for_each_padding_row(*call.batch, out, [&](TokenPlace place) {
    for (int64_t head = 0; head < call.num_q_heads; ++head) {
      std::memset(call.out.at(place, head), 0, call.value_dim * size_of(out.dtype));
      store_lse(call, place, head, {kEmptyLse, 0});
    }
  });
}

/// Null for a short request, which gains nothing by it.
const char* why_nothing_is_skipped(const Call& call, const Span& span) {
  if (span.may_skip) return "skip_mass found the weights too even, or the sketch too coarse";
  if (call.tokens[span.first_token].needs_masks || call.alibi_slopes || call.softcap != 0)
    return "skip_mass skips nothing under a mask, a bias, ALiBi or a soft cap";
  return call.group > kRowStep ? "skip_mass skips nothing for over 32 query heads to a KV head"
                               : nullptr;
}

void record(const Routines& code, const Work& work, const Call& call,
            const std::optional<SkippedKeys>& skipped, std::chrono::nanoseconds time) {
  CallStats stats;
  const int64_t heads = call.num_q_heads / call.group;
  for (const Span& span : work.spans) {
    if (const int64_t bytes = skipped ? skipped->bytes_read(&span - work.spans.data()) : 0) {
      stats.add({"sketch"}, span.num_tokens, bytes, span.cost);
      continue;
    }
    Path path = code.path_of(call, span);
    if (call.skip_mass != 0 && span.num_tokens == 1 && path.slow_reason == nullptr)
      path.slow_reason = why_nothing_is_skipped(call, span);
    const int32_t num_cached = call.batch->requests[span.request].keys.num_cached();
    const int64_t cached = (span.keys & KeyRange{0, num_cached}).size();
    const int64_t sinks = span.is_shared ? 0 : call.num_sinks;
    const int64_t bytes = cached * call.cache.bytes_per_key() + sinks * call.sinks.bytes_per_key() +
                          (span.keys.size() - cached) * call.new_kv.bytes_per_key();
    stats.add(path, span.is_shared ? 0 : span.num_tokens, heads * bytes, span.cost);
  }
  stats.record(time);
}

}  // namespace

void CpuBackend::reserve(const BatchRules& rules, int64_t num_partials, Scratch& scratch) const {
  const CacheGeometry& sizes = rules.geometry;
  scratch.workspaces.reserve(
      routines().workspace_bytes(sizes.head_dim, sizes.value_dim, kMaxItemRows) * num_threads());
  reserve_partials(num_partials, rules.num_q_heads, sizes.value_dim, scratch);
  start_threads();
}

void CpuBackend::attend(Call call, const Work& work, const View& out, Scratch& scratch) const {
  const Routines& code = routines();
  const int workers = workers_for(work, call);
  const int64_t bytes = code.workspace_bytes(call.head_dim, call.value_dim, work.max_item_rows);
  scratch.workspaces.reserve(bytes * workers);
  reserve_partials(work.num_partials, call.num_q_heads, call.value_dim, scratch);
  const int64_t list_bytes = SelectedKeys::scratch_bytes(call, work);
  scratch.lists.reserve(list_bytes * std::max(workers, num_threads()));

  call.spans = work.spans.data();
  call.tokens = work.tokens.data();
  call.partial_outs = reinterpret_cast<float*>(scratch.partials.data());
  call.partial_weights = reinterpret_cast<PartialWeight*>(
      call.partial_outs + work.num_partials * call.num_q_heads * call.value_dim);
  std::optional<SkippedKeys> skipped;
  if (work.num_weights != 0) skipped.emplace(call, work, workers, scratch.sketch_weights);
  run_items(work, workers, [&](const WorkItem& item, ItemQueue& queue, int worker) {
    std::byte* const workspace = scratch.workspaces.data() + worker * bytes;
    const auto attend_list = [&](const WorkItem& part, const KeyList& list) {
      code.attend(call, part, list, nullptr, work.max_item_rows, workspace);
    };
    const auto attend_all = [&](const WorkItem& part) {
      code.attend(call, part, {}, &queue, work.max_item_rows, workspace);
    };
    if (call.selected) {
      for_each_list(call, item, {call, work, scratch.lists.data() + worker * list_bytes},
                    attend_list);
    } else if (skipped && skipped->serves(item)) {
      skipped->for_each_list(item, worker, std::cref(attend_list));
    } else if (call.spans[item.span].merges_in_item) {
      attend_first_split(code, call, item, queue, attend_all);
    } else {
      attend_all(item);
    }
  });
  merge_partials(code, work, call);
  clear_padding(call, out);
  record(code, work, call, skipped, std::chrono::steady_clock::now() - call.start);
}

}  // namespace splitfuse::detail
