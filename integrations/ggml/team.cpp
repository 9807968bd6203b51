#include "team.hpp"

#include <thread>

namespace splitfuse::ggml {
namespace {

/// Spins, as ggml's threads do between nodes, but gives way where threads outnumber cores.
class Waiter {
 public:
  void wait() {
    constexpr int kSpinsPerYield = 1024;
    if (++spins_ == kSpinsPerYield) {
      spins_ = 0;
      std::this_thread::yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  int spins_ = 0;
};

bool is_task(uint64_t ticket) { return (ticket & UINT32_MAX) < ticket >> 32U; }

}  // namespace

bool Team::run_one_task() {
  if (!is_task(tickets_.load(std::memory_order_relaxed))) return false;
  const uint64_t ticket = tickets_.fetch_add(1, std::memory_order_acquire);
  if (!is_task(ticket)) return false;
  task_(task_context_, static_cast<int>(ticket & UINT32_MAX));
  num_unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void Team::help() {
  Waiter waiter;
  while (!is_finished_.load(std::memory_order_acquire)) {
    if (!run_one_task()) waiter.wait();
  }
}

void Team::parallel_for(void* /*context*/, int count, splitfuse_task task, void* task_context) {
  Team* team = led_;
  if (team == nullptr || count <= 1) {
    for (int index = 0; index < count; ++index) task(task_context, index);
    return;
  }
  team->task_ = task;
  team->task_context_ = task_context;
  team->num_unfinished_.store(count, std::memory_order_relaxed);
  team->tickets_.store(static_cast<uint64_t>(count) << 32U, std::memory_order_release);
  Waiter waiter;
  while (team->num_unfinished_.load(std::memory_order_acquire) != 0) {
    if (!team->run_one_task()) waiter.wait();
  }
}

}  // namespace splitfuse::ggml
