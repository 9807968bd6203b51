#pragma once

#include <pthread.h>

#include <atomic>
#include <mutex>

#include "core/require.hpp"

namespace splitfuse::detail {

/// A mutex that knows of forks. A thread that held it then does not exist in the child, which gets
/// an error instead of waiting for ever.
class Turns {
 public:
  void lock() {
    if (!mutex_.try_lock()) {
      const int holder = holder_;
      require(holder == 0 || holder == process_,
              "another thread was using this plan when the process forked: make a new one");
      mutex_.lock();
    }
    holder_.store(process_, std::memory_order_relaxed);
  }

  void unlock() {
    holder_.store(0, std::memory_order_relaxed);
    mutex_.unlock();
  }

 private:
  /// Counts the forks that led to this process, from 1.
  static inline int process_ = 1;
  static void count_fork() { ++process_; }
  static inline const int kForkHandler = pthread_atfork(nullptr, nullptr, count_fork);

  std::mutex mutex_;
  std::atomic<int> holder_ = 0;
};

}  // namespace splitfuse::detail
