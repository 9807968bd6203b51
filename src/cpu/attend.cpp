#include <chrono>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/merge_row.hpp"
#include "cpu/padding_rows.hpp"
#include "cpu/selected_keys.hpp"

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

void store_lse(const Call& call, TokenPlace place, int64_t head, float lse) {
  if (call.lse) std::memcpy(call.lse.at(place, head), &lse, sizeof(lse));
}

void merge_partials(const Routines& code, const Work& work, const Call& call) {
  const int64_t count = std::ssize(work.split_tokens);
  if (count == 0) return;
  const int64_t bytes_per_row = work.num_partials / count * call.value_dim * 4;
  run_ranges(count * call.num_q_heads, bytes_per_row, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const SplitToken& token = work.split_tokens[index / call.num_q_heads];
      const int64_t head = index % call.num_q_heads;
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
  });
}

void clear_padding(const Call& call, const ConstView& out) {
  for_each_padding_row(*call.batch, out, [&](TokenPlace place) {
    for (int64_t head = 0; head < call.num_q_heads; ++head) {
      std::memset(call.out.at(place, head), 0, call.value_dim * size_of(out.dtype));
      store_lse(call, place, head, kEmptyLse);
    }
  });
}

void record(const Routines& code, const Work& work, const Call& call,
            std::chrono::nanoseconds time) {
  CallStats stats;
  const int64_t heads = call.num_q_heads / call.group;
  for (const Span& span : work.spans) {
    const int32_t num_cached = call.batch->requests[span.request].keys.num_cached();
    const int64_t cached = (span.keys & KeyRange{0, num_cached}).size();
    const int64_t sinks = span.is_shared ? 0 : call.num_sinks;
    const int64_t bytes = cached * call.cache.bytes_per_key() + sinks * call.sinks.bytes_per_key() +
                          (span.keys.size() - cached) * call.new_kv.bytes_per_key();
    stats.add(code.path_of(call, span), span.is_shared ? 0 : span.num_tokens, heads * bytes,
              span.cost);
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
  run_tasks(std::ssize(work.items), workers, [&](int64_t index, int worker) {
    const auto attend = [&](const WorkItem& item, const KeyList& list) {
      code.attend(call, item, list, work.max_item_rows, scratch.workspaces.data() + worker * bytes);
    };
    if (!call.selected) return attend(work.items[index], {});
    for_each_list(call, work.items[index], {call, work, scratch.lists.data() + worker * list_bytes},
                  attend);
  });
  merge_partials(code, work, call);
  clear_padding(call, out);
  record(code, work, call, std::chrono::steady_clock::now() - call.start);
}

}  // namespace splitfuse::detail
