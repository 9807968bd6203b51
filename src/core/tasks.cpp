#include "core/tasks.hpp"

#include <omp.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cstdlib>
#include <utility>

#include "core/cpu_quota.hpp"
#include "core/require.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

std::atomic<int> chosen_threads = 0;

/// The threads that OpenMP keeps for this thread's parallel regions, as far as we know.
thread_local int team_size = 1;

/// Never destroyed, since other threads may be in a call when the process exits.
ParallelFor& host_parallel_for() {
  static union Kept {
    ParallelFor parallel_for{};
    ~Kept() {}  // NOLINT(modernize-use-equals-default): that would be deleted
  } kept{};
  return kept.parallel_for;
}

/// Read as the library loads, so that no call allocates for it.
const int kThreadQuota = [] {
  const int quota = cpu_quota().value_or(limits::kMaxThreads);
  return quota < omp_get_num_procs() ? quota : limits::kMaxThreads;
}();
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

std::string_view version() { return SPLITFUSE_VERSION; }

void set_num_threads(int count) {
  require_range("num_threads", count, 0, limits::kMaxThreads);
  chosen_threads = count;
}

int num_threads() {
  if (const int chosen = chosen_threads) return chosen;
  const int quota = kThreadQuota != 0 ? kThreadQuota : limits::kMaxThreads;  // 0 before it is read.
  if (host_parallel_for()) {
    static const int kNumCpus = omp_get_num_procs();
    return std::min(kNumCpus, quota);
  }
  return std::min(omp_get_max_threads(), kOpenMpHasCount ? limits::kMaxThreads : quota);
}

void set_parallel_for(ParallelFor parallel_for) { host_parallel_for() = std::move(parallel_for); }

int detail::threads_woken_for(int count) {
  if (host_parallel_for()) return count;
  // GNU OpenMP ends the threads that a smaller team leaves out, and the next large team must start
  // them again. So a team grows only as needed, but never shrinks. Nor does one that the host may
  // have started: PyTorch uses all of its threads in every operator.
  const int chosen = chosen_threads;
  const int whole = std::max(count, chosen != 0 ? chosen : omp_get_max_threads());
  if (std::max(team_size, count) < whole && threads_in_process() >= whole) team_size = whole;
  return std::clamp(team_size, count, whole);
}

void detail::run_workers(int count, const std::function<void(int)>& body) {
  if (const ParallelFor& parallel_for = host_parallel_for()) {
    parallel_for(count, body);
    return;
  }
  team_size = threads_woken_for(count);
#pragma omp parallel num_threads(team_size)
  if (omp_get_thread_num() < count) body(omp_get_thread_num());
}

void detail::start_threads() {
  if (host_parallel_for() || num_threads() == 1) return;
  run_workers(num_threads(), [](int /*worker*/) {});
}

std::vector<int> detail::bound_cpus() {
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t first = cpus.size();
    cpus.resize(first + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + first);
  }
  return cpus;
}

}  // namespace splitfuse
