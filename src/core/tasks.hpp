#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/float_mode.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse::detail {

/// Moving this much takes a few microseconds: the cost of waking a thread.
inline constexpr int64_t kBytesPerTask = 64 << 10;

/// Calls body(0) to body(count - 1) through the host's parallel-for, or OpenMP.
void run_workers(int count, const std::function<void(int)>& body);
/// The threads that this wakes, which may be more than `count`.
int threads_woken_for(int count);
/// Starts all of OpenMP's threads now, so that no later call allocates for them.
void start_threads();
/// The CPUs that OpenMP binds its threads to, if it does. The first thread then has only one of
/// them in its affinity mask, which new processes inherit.
std::vector<int> bound_cpus();

/// Calls body(worker) for each of `count` workers, with IEEE arithmetic. Allocates nothing.
template <class Body>
void run_on_workers(int count, const Body& body) {
  const auto run = [body](int worker) {
    const DefaultFloatMode mode;
    body(worker);
  };
  count <= 1 ? run(0) : run_workers(count, std::cref(run));
}

/// Calls task(index, worker) for each index below `count`, on up to `max_workers` threads.
/// Workers take indices in order from one queue, so any number of them finishes the job, and no
/// two calls with the same `worker` run at once. `task` must not throw. Allocates nothing.
template <class Task>
void run_tasks(int64_t count, int max_workers, const Task& task) {
  const auto workers = static_cast<int>(std::min<int64_t>(count, max_workers));
  std::atomic<int64_t> next = 0;
  run_on_workers(workers, [&](int worker) {
    for (int64_t index = next++; index < count; index = next++) task(index, worker);
  });
}

/// Calls task(begin, end) on ranges that cover [0, count), for work that moves memory.
template <class Task>
void run_ranges(int64_t count, int64_t bytes_per_index, const Task& task) {
  const int64_t step = std::max<int64_t>(1, kBytesPerTask / std::max<int64_t>(1, bytes_per_index));
  run_tasks((count + step - 1) / step, num_threads(), [&](int64_t index, int /*worker*/) {
    task(index * step, std::min(count, (index + 1) * step));
  });
}

}  // namespace splitfuse::detail
