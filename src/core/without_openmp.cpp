// The library has no threads of its own: all that the host's parallel-for does not run is serial.

#include <sched.h>
#include <unistd.h>

#include "core/own_threads.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {

int own_threads::num_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
}

int own_threads::default_count(int /*cpu_quota*/) { return 1; }

int own_threads::num_woken(int /*count*/, int /*chosen*/) { return 1; }

void own_threads::run(int count, int /*chosen*/, const std::function<void(int)>& body) {
  for (int worker = 0; worker < count; ++worker) body(worker);
}

std::vector<int> bound_cpus() { return {}; }

}  // namespace splitfuse::detail
