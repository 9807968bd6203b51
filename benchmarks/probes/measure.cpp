#include "measure.hpp"

#include <algorithm>
#include <chrono>
#include <iterator>

#include "core/buffer.hpp"
#include "core/require.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {
namespace {

// Tasks of some tens of microseconds, so that threads end together even at unequal speeds.
constexpr int64_t kStepsPerTask = 16384;
constexpr int64_t kMultiplyTasksPerThread = 64;
constexpr int64_t kReadTasksPerThread = 64;
constexpr int kMaxStreams = 64;
constexpr float kFactor = 0x1p-30F;  // The sums neither overflow nor turn subnormal.

template <class Task>
double seconds_of(int64_t num_tasks, const Task& task) {
  run_workers(num_threads(), [](int /*worker*/) {});  // Waking the threads is not the work.
  const auto start = std::chrono::steady_clock::now();
  run_tasks(num_tasks, num_threads(), [&](int64_t index, int /*worker*/) {
    [[maybe_unused]] const volatile auto result = task(index);
  });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_peak(bool pairs) {
  const Probes& probes = *probes_by_isa().at(isa());
  const Probes::Multiply& probe = pairs ? probes.pairs : probes.floats;
  if (probe.operations_per_step == 0) return 0;
  const int64_t num_tasks = kMultiplyTasksPerThread * num_threads();
  const double seconds =
      seconds_of(num_tasks, [&](int64_t /*index*/) { return probe.run(kStepsPerTask, kFactor); });
  return static_cast<double>(num_tasks * kStepsPerTask * probe.operations_per_step) / seconds;
}

double measure_bandwidth(std::span<const std::byte> memory, int streams, int64_t prefetch_bytes,
                         bool to_l1) {
  require_range("streams", streams, 1, kMaxStreams);
  require_range("prefetch_bytes", prefetch_bytes, 0, std::ssize(memory));
  const int64_t lines = std::ssize(memory) / kCacheLine - 1;  // One is lost to alignment.
  require(lines >= streams, "memory has {} bytes, but {} streams need {}", memory.size(), streams,
          (streams + 1) * kCacheLine);
  const std::byte* first_line =
      memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % kCacheLine;

  const int64_t num_tasks = std::min(kReadTasksPerThread * num_threads(), lines / streams);
  const int64_t stream_bytes = lines / (num_tasks * streams) * kCacheLine;
  const Probes& probes = *probes_by_isa().at(isa());
  const Probes::Read read = to_l1 ? probes.read_prefetching_to_l1 : probes.read;
  const double seconds = seconds_of(num_tasks, [&](int64_t index) {
    return read(first_line + index * streams * stream_bytes, stream_bytes, streams, prefetch_bytes);
  });
  return static_cast<double>(num_tasks * streams * stream_bytes) / seconds;
}

}  // namespace splitfuse::detail
