#include <chrono>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/indexer/routines.hpp"
#include "cpu/padding_rows.hpp"
#include "cpu/routines.hpp"

namespace splitfuse::detail {
namespace {

void record(const IndexerCall& call, const Work& work) {
  const KeySource& cache = call.cache;
  const int64_t key_bytes = cache.keys.row_bytes + cache.rope.row_bytes + cache.key_scale.row_bytes;
  CallStats stats;
  for (const Span& span : work.spans) {
    stats.add({.kernel = "indexer"}, span.num_tokens, span.keys.size() * key_bytes, 1);
  }
  stats.record(std::chrono::steady_clock::now() - call.start);
}

}  // namespace

void CpuBackend::select_keys(IndexerCall call, const Work& work, const View& out,
                             Scratch& scratch) const {
  constexpr int64_t kMinCostPerWorker = 1'500'000;  // Less does not repay waking a thread.
  const IndexerRoutines& code = *routines().indexer;
  const auto workers = static_cast<int>(std::clamp<int64_t>(
      std::min(work.total_cost / kMinCostPerWorker, std::ssize(work.items)), 1, num_threads()));
  const int64_t bytes = code.workspace_bytes(call);
  scratch.workspaces.reserve(bytes * workers);
  scratch.partials.reserve(checked_product("the indexer's partial results",
                                           {work.num_partials, call.partial_words(), 4}));

  call.spans = work.spans.data();
  call.tokens = work.tokens.data();
  call.partials = reinterpret_cast<int32_t*>(scratch.partials.data());
  std::byte* const workspaces = scratch.workspaces.data();
  run_tasks(std::ssize(work.items), workers, [&](int64_t index, int worker) {
    code.select(call, work.items[index], workspaces + worker * bytes);
  });
  run_tasks(std::ssize(work.split_tokens), workers, [&](int64_t index, int worker) {
    code.merge(call, work.split_tokens[index], workspaces + worker * bytes);
  });
  // Without partials, a merge leaves its workspace alone.
  for_each_padding_row(*call.batch, out, [&](TokenPlace place) {
    code.merge(call, {place, {}}, workspaces);
  });
  record(call, work);
}

}  // namespace splitfuse::detail
