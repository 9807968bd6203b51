#include "core/tasks.hpp"

#include <omp.h>

#include <utility>

#include "core/require.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

std::atomic<int> chosen_threads = 0;

ParallelFor& host_parallel_for() {
  static ParallelFor parallel_for;
  return parallel_for;
}

}  // namespace

void set_num_threads(int count) {
  require_range("num_threads", count, 0, limits::kMaxThreads);
  chosen_threads = count;
}

int num_threads() {
  const int chosen = chosen_threads;
  return chosen != 0 ? chosen : std::min(omp_get_max_threads(), limits::kMaxThreads);
}

void set_parallel_for(ParallelFor parallel_for) { host_parallel_for() = std::move(parallel_for); }

void run_workers(int count, const std::function<void(int)>& body) {
  if (const ParallelFor& parallel_for = host_parallel_for()) {
    parallel_for(count, body);
    return;
  }
  // Always the whole team: libgomp ends threads and allocates when a team's size changes.
#pragma omp parallel num_threads(num_threads())
  if (omp_get_thread_num() < count) body(omp_get_thread_num());
}

}  // namespace splitfuse
