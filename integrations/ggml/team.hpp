#pragma once

#include <atomic>
#include <cstdint>

#include "splitfuse.h"

namespace splitfuse::ggml {

/// ggml's threads, for the length of one node. The first leads: it calls splitfuse, and the others
/// take the tasks that this yields. So the plug-in starts no thread of its own.
class Team {
 public:
  /// Calls `work`, which must not throw, and then lets the helpers go.
  template <class Work>
  void lead(const Work& work) {
    led_ = this;
    work();
    led_ = nullptr;
    is_finished_.store(true, std::memory_order_release);
  }

  /// Takes tasks until the leader has finished. The leader never waits for a helper to arrive.
  void help();

  /// A `splitfuse_parallel_for` on the team that the calling thread leads, if any.
  static void parallel_for(void* context, int count, splitfuse_task task, void* task_context);

  template <class Body>
  static void for_each(int count, const Body& body) {
    const auto task = [](void* of, int index) { (*static_cast<const Body*>(of))(index); };
    parallel_for(nullptr, count, task, const_cast<Body*>(&body));
  }

 private:
  bool run_one_task();

  static inline thread_local Team* led_ = nullptr;

  /// The number of tasks in the high half and the next one in the low half, so that a helper who
  /// is late can never pair an index with the count of another round.
  alignas(64) std::atomic<uint64_t> tickets_ = 0;
  std::atomic<bool> is_finished_ = false;
  splitfuse_task task_ = nullptr;
  void* task_context_ = nullptr;
  alignas(64) std::atomic<int> num_unfinished_ = 0;
};

}  // namespace splitfuse::ggml
