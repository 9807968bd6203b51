#include "plan/execute.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/stats.hpp"
#include "core/tasks.hpp"
#include "kernel/kernels.hpp"
#include "kernel/merge_row.hpp"

namespace splitfuse {
namespace {

int workers_for(const Schedule& schedule, const Call& call) {
  constexpr double kMinCostPerWorker = 1.5e6;  // About 5 us: less does not repay waking a thread.
  constexpr double kMinCostPerIdler = 2e5;     // For a thread that wakes only as part of its team.
  const double sink_cost = static_cast<double>(call.batch->num_tokens * call.num_q_heads) *
                           call.num_sinks * (call.head_dim + call.value_dim);
  const double cost = static_cast<double>(schedule.total_cost) + sink_cost;
  const int64_t most = std::min<int64_t>(std::ssize(schedule.items), num_threads());
  const auto workers =
      static_cast<int>(std::min(cost / kMinCostPerWorker, static_cast<double>(most)));
  return workers > 1 && cost >= kMinCostPerIdler * threads_woken_for(workers) ? workers : 1;
}

void store_lse(const Call& call, TokenPlace place, int64_t head, float lse) {
  if (call.lse) std::memcpy(call.lse.at(place, head), &lse, sizeof(lse));
}

void merge_partials(const Kernels& code, const Schedule& schedule, const Call& call) {
  const int64_t count = std::ssize(schedule.split_tokens);
  if (count == 0) return;
  const int64_t bytes_per_row = schedule.num_slots / count * call.value_dim * 4;
  run_ranges(count * call.num_q_heads, bytes_per_row, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const SplitToken& token = schedule.split_tokens[index / call.num_q_heads];
      const int64_t head = index % call.num_q_heads;
      const int64_t first = token.slots.row(head, call.num_q_heads);
      const auto part = [&](int64_t piece) {
        const float* out = call.partial_outs + (first + piece) * call.value_dim;
        return PartialRow{reinterpret_cast<const std::byte*>(out), DType::kFloat32,
                          call.partial_weights[first + piece]};
      };
      store_lse(call, token.place, head,
                merge_row(code, token.slots.count, part, call.value_dim,
                          call.out.at(token.place, head), call.out.dtype));
    }
  });
}

void clear_padding(const Call& call, const ConstView& out) {
  const CheckedBatch& batch = *call.batch;
  const bool by_request = out.rank == 4;
  const int64_t per_request = by_request ? out.shape[1] : 1;
  const int64_t num_rows = out.shape[0] * per_request;
  if (num_rows == batch.num_tokens) return;
  const int64_t first = by_request ? 0 : batch.num_tokens;
  const int64_t row_bytes = call.value_dim * size_of(out.dtype);
  run_ranges(num_rows - first, row_bytes * call.num_q_heads, [&](int64_t begin, int64_t end) {
    for (int64_t row = first + begin; row < first + end; ++row) {
      const TokenPlace place{static_cast<int32_t>(row / per_request),
                             static_cast<int32_t>(row % per_request), static_cast<int32_t>(row)};
      if (by_request && place.request < std::ssize(batch.requests) &&
          place.index < batch.requests[place.request].q_len) {
        continue;
      }
      for (int64_t head = 0; head < call.num_q_heads; ++head) {
        std::memset(call.out.at(place, head), 0, row_bytes);
        store_lse(call, place, head, kEmptyLse);
      }
    }
  });
}

/// Of one token and head. Values that lie in the keys are not read again.
int64_t bytes_per_key(const KeySource& source) {
  const bool has_own_values = source.values.data != source.keys.data;
  return source.keys.row_bytes() + source.rope.row_bytes() + source.key_scale.row_bytes() +
         (has_own_values ? source.values.row_bytes() + source.value_scale.row_bytes() : 0);
}

void record(const Kernels& code, const Schedule& schedule, const Call& call,
            std::chrono::nanoseconds time) {
  CallStats stats;
  const int64_t heads = call.num_q_heads / call.group;
  for (const Span& span : schedule.spans) {
    const int32_t num_cached = call.batch->requests[span.request].keys.num_cached();
    const int64_t cached = (span.keys & KeyRange{0, num_cached}).size();
    const int64_t sinks = span.is_shared ? 0 : call.num_sinks;
    const int64_t bytes = cached * bytes_per_key(call.cache) + sinks * bytes_per_key(call.sinks) +
                          (span.keys.size() - cached) * bytes_per_key(call.fresh);
    stats.add(code.path_of(call, span), span.is_shared ? 0 : span.num_tokens, heads * bytes,
              span.cost);
  }
  stats.record(time);
}

}  // namespace

Executor::Executor(const CacheGeometry& geometry, int64_t num_q_heads)
    : geometry_(geometry), num_q_heads_(num_q_heads) {}

void Executor::reserve(int64_t num_slots) {
  reserve(num_slots, {geometry_.head_dim, geometry_.value_dim, kMaxItemRows}, num_threads());
}

void Executor::reserve(int64_t num_slots, const ScratchLayout& layout, int num_workers) {
  scratch_.reserve(layout.num_bytes * num_workers);
  partials_.reserve(checked_product("the plan's partial results",
                                    {num_slots, num_q_heads_, geometry_.value_dim + 2, 4}));
}

void Executor::run(const Schedule& schedule, Call call, const ConstView& out) {
  const auto start = std::chrono::steady_clock::now();
  const Kernels& code = kernels();
  const int64_t count = std::ssize(schedule.items);
  const int workers = workers_for(schedule, call);
  const ScratchLayout layout(call.head_dim, call.value_dim, schedule.max_item_rows);
  reserve(schedule.num_slots, layout, workers);

  call.spans = schedule.spans.data();
  call.tokens = schedule.tokens.data();
  call.partial_outs = reinterpret_cast<float*>(partials_.data());
  call.partial_weights = reinterpret_cast<PartialWeight*>(
      call.partial_outs + schedule.num_slots * num_q_heads_ * call.value_dim);
  run_tasks(count, workers, [&](int64_t index, int worker) {
    code.attend(call, schedule.items[index], layout, scratch_.data() + worker * layout.num_bytes);
  });
  merge_partials(code, schedule, call);
  clear_padding(call, out);
  record(code, schedule, call, std::chrono::steady_clock::now() - start);
}

}  // namespace splitfuse
