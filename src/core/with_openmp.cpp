// The library's own threads are OpenMP's, which it shares with a host such as PyTorch.

#include <omp.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cstdlib>

#include "core/own_threads.hpp"
#include "core/tasks.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {
namespace {

/// The threads that OpenMP keeps for this thread's parallel regions, as far as we know.
thread_local int team_size = 1;

const bool kOpenMpHasCount = std::getenv("OMP_NUM_THREADS") != nullptr;

/// A child has none of its parent's threads, and GNU OpenMP would wait for them for ever. So they
/// end before a fork, and both processes start new ones when they need them.
[[maybe_unused]] const int kForkHandler = pthread_atfork(
    [] {
      if (omp_in_parallel() == 0) omp_pause_resource_all(omp_pause_soft);
      team_size = 1;
    },
    nullptr, nullptr);

int threads_in_process() {
  struct stat folder {};
  return stat("/proc/self/task", &folder) == 0 ? static_cast<int>(folder.st_nlink) - 2 : INT32_MAX;
}

}  // namespace

int own_threads::num_cpus() { return omp_get_num_procs(); }

int own_threads::default_count(int cpu_quota) {
  return std::min(omp_get_max_threads(), kOpenMpHasCount ? limits::kMaxThreads : cpu_quota);
}

int own_threads::num_woken(int count, int chosen) {
  // GNU OpenMP ends the threads that a smaller team leaves out, and the next large team must start
  // them again. So a team grows only as needed, but never shrinks. Nor does one that the host may
  // have started: PyTorch uses all of its threads in every operator.
  const int whole = std::max(count, chosen != 0 ? chosen : omp_get_max_threads());
  if (std::max(team_size, count) < whole && threads_in_process() >= whole) team_size = whole;
  return std::clamp(team_size, count, whole);
}

void own_threads::run(int count, int chosen, const std::function<void(int)>& body) {
  team_size = num_woken(count, chosen);
#pragma omp parallel num_threads(team_size)
  if (omp_get_thread_num() < count) body(omp_get_thread_num());
}

std::vector<int> bound_cpus() {
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t first = cpus.size();
    cpus.resize(first + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + first);
  }
  return cpus;
}

}  // namespace splitfuse::detail
