#include "core/tasks.hpp"

#include <utility>

#include "core/cpu_quota.hpp"
#include "core/own_threads.hpp"
#include "core/require.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {
namespace {

std::atomic<int> chosen_threads = 0;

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
  return quota < own_threads::num_cpus() ? quota : limits::kMaxThreads;
}();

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
    static const int kNumCpus = own_threads::num_cpus();
    return std::min(kNumCpus, quota);
  }
  return own_threads::default_count(quota);
}

void set_parallel_for(ParallelFor parallel_for) { host_parallel_for() = std::move(parallel_for); }

int detail::threads_woken_for(int count) {
  return host_parallel_for() ? count : own_threads::num_woken(count, chosen_threads);
}

void detail::run_workers(int count, const std::function<void(int)>& body) {
  if (const ParallelFor& parallel_for = host_parallel_for()) {
    parallel_for(count, body);
    return;
  }
  own_threads::run(count, chosen_threads, body);
}

void detail::start_threads() {
  if (host_parallel_for() || num_threads() == 1) return;
  run_workers(num_threads(), [](int /*worker*/) {});
}

}  // namespace splitfuse
