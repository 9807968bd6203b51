#pragma once

// The threads that run tasks when the host has set no parallel-for. A build takes either
// with_openmp.cpp or without_openmp.cpp. `chosen` is the count given to `set_num_threads`.

#include <functional>

namespace splitfuse::detail::own_threads {

/// The CPUs that this process may run on.
int num_cpus();
/// The threads that a call uses when none were chosen.
int default_count(int cpu_quota);
/// The threads that wake to run `count` workers.
int num_woken(int count, int chosen);
/// Calls body(0) to body(count - 1).
void run(int count, int chosen, const std::function<void(int)>& body);

}  // namespace splitfuse::detail::own_threads
