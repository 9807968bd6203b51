#include "core/stats.hpp"

#include <pthread.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "core/require.hpp"
#include "splitfuse/stats.hpp"

namespace splitfuse {
namespace {

/// The counters of the first text that comes to them. `stats` joins copies of the same text.
template <class Counters, size_t Size>
class ByText {
 public:
  struct Entry {
    std::atomic<const char*> text;
    Counters counters;
  };

  Counters& operator[](const char* text) {
    for (Entry& entry : entries) {
      const char* held = entry.text;
      if (held == nullptr && entry.text.compare_exchange_strong(held, text)) held = text;
      if (held == text) return entry.counters;
    }
    return entries.back().counters;
  }

  std::array<Entry, Size> entries;
};

struct Counters {
  std::atomic<int64_t> calls, tokens, bytes_read, nanoseconds;
  ByText<std::atomic<int64_t>, 32> slow_paths;
};

/// Each instruction set may have its own copy of a name.
constinit ByText<Counters, 64> by_kernel{};
constinit std::atomic<bool> has_logged = false;

bool wants_log() {
  const char* setting = std::getenv("SPLITFUSE_LOG");  // NOLINT(concurrency-mt-unsafe)
  return setting != nullptr && std::string_view(setting) == "1";
}

#ifndef SPLITFUSE_EMBEDDED
[[maybe_unused]] const int kExitHandler = std::atexit(log_stats);
#endif
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, reset_stats);

}  // namespace

void CallStats::add(Path path, int64_t tokens, int64_t bytes_read, double cost) {
  int index = 0;
  while (index < num_shares_ && shares_[index].path.kernel != path.kernel) ++index;
  if (index == num_shares_) shares_.at(num_shares_++) = {path, 0, 0, 0};
  Share& share = shares_[index];
  if (path.slow_reason != nullptr) share.path = path;
  share.tokens += tokens;
  share.bytes_read += bytes_read;
  share.cost += cost;
  cost_ += cost;
}

void CallStats::record(std::chrono::nanoseconds time) const {
  for (int index = 0; index < num_shares_; ++index) {
    const auto& [path, tokens, bytes_read, cost] = shares_[index];
    Counters& counters = by_kernel[path.kernel];
    ++counters.calls;
    counters.tokens += tokens;
    counters.bytes_read += bytes_read;
    counters.nanoseconds += static_cast<int64_t>(static_cast<double>(time.count()) * cost / cost_);
    if (path.slow_reason != nullptr) ++counters.slow_paths[path.slow_reason];
  }
}

std::map<std::string, KernelStats, std::less<>> stats() {
  std::map<std::string, KernelStats, std::less<>> all;
  for (const auto& [kernel, counters] : by_kernel.entries) {
    if (counters.calls == 0) continue;
    KernelStats& each = all[kernel.load()];
    each.calls += counters.calls;
    each.tokens += counters.tokens;
    each.bytes_read += counters.bytes_read;
    each.seconds += static_cast<double>(counters.nanoseconds) / 1e9;
    for (const auto& [reason, calls] : counters.slow_paths.entries) {
      if (calls != 0) each.slow_paths[reason.load()] += calls;
    }
  }
  return all;
}

void reset_stats() {
  for (auto& [kernel, counters] : by_kernel.entries) {
    if (kernel == nullptr) break;
    counters.calls = counters.tokens = counters.bytes_read = counters.nanoseconds = 0;
    for (auto& reason : counters.slow_paths.entries) reason.counters = 0;
  }
}

void detail::log_stats() {
  if (!wants_log() || has_logged.exchange(true)) return;
  const auto all = stats();
  if (all.empty()) std::fputs("splitfuse: no attention calls in this process\n", stderr);
  for (const auto& [kernel, each] : all) {
    std::fprintf(stderr,
                 "splitfuse: %s kernel: %" PRId64 " calls, %" PRId64
                 " tokens, %.1f MB read, %.3f s\n",
                 kernel.c_str(), each.calls, each.tokens,
                 static_cast<double>(each.bytes_read) / 1e6, each.seconds);
    for (const auto& [reason, calls] : each.slow_paths) {
      std::fprintf(stderr, "splitfuse:   %" PRId64 " on a slow path: %s\n", calls, reason.c_str());
    }
  }
}

}  // namespace splitfuse
