#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <utility>

#include "backend/work.hpp"
#include "core/buffer.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {

/// The item that each of the work's queues has come to.
class QueueHeads {
 public:
  explicit QueueHeads(const Work& work) : items_(work.items) {
    for (int queue = 0; queue < std::min(work.num_queues, Work::kMaxQueues); ++queue)
      heads_[queue].item.store(work.queues[queue], std::memory_order_relaxed);
  }

  /// Null at its end.
  const WorkItem* pop(int queue) {
    std::atomic<int32_t>& head = heads_[queue].item;
    int32_t item = head;
    while (item >= 0 && !head.compare_exchange_weak(item, items_[item].next)) {
    }
    return item >= 0 ? &items_[item] : nullptr;
  }

 private:
  struct alignas(kCacheLine) Head {
    std::atomic<int32_t> item;
  };

  std::span<const WorkItem> items_;
  std::array<Head, Work::kMaxQueues> heads_;
};

/// One worker's view of the work items. A worker that nears the end of an item may claim its next
/// one, to fetch the first keys of that in time.
///
/// It goes through all the queues. Among those that read memory it starts at the part that matches
/// its place among the workers: a host that fills a cache in an OpenMP loop leaves that part on
/// this worker's NUMA node. Every second worker reads before it multiplies, so that memory is busy
/// while the others do arithmetic.
class ItemQueue {
 public:
  ItemQueue(const Work& work, QueueHeads& heads, int worker, int num_workers)
      : heads_(heads),
        num_parts_(work.num_queues - 1),
        own_part_(worker * num_parts_ / num_workers),
        turn_(worker % 2),
        end_(turn_ + work.num_queues) {}

  /// Both give null at the end.
  const WorkItem* take() {
    was_foreseen_ = std::exchange(foresees_, false);
    claim();
    return std::exchange(claimed_, nullptr);
  }
  const WorkItem* foresee() {
    claim();
    foresees_ = true;
    return claimed_;
  }

  /// Makes the rest of the item that was taken last the next one. It may overwrite that item.
  void put_back(const WorkItem& rest) { claimed_ = &(rest_ = rest); }

  /// Of the item that was taken last.
  [[nodiscard]] bool was_foreseen() const { return was_foreseen_; }

 private:
  void claim() {
    while (claimed_ == nullptr && turn_ < end_) {
      const bool multiplies = turn_ == 0 || turn_ > num_parts_;
      claimed_ = heads_.pop(multiplies ? 0 : 1 + (own_part_ + turn_ - 1) % num_parts_);
      if (claimed_ == nullptr) ++turn_;
    }
  }

  QueueHeads& heads_;
  int num_parts_;
  int own_part_;
  int turn_;
  int end_;
  const WorkItem* claimed_ = nullptr;
  WorkItem rest_;
  bool foresees_ = false;
  bool was_foreseen_ = false;
};

/// Calls task(item, queue, worker) for each item, as `run_tasks` would.
template <class Task>
void run_items(const Work& work, int workers, const Task& task) {
  QueueHeads heads(work);
  run_on_workers(workers, [&work, &heads, &task, workers](int worker) {
    ItemQueue queue(work, heads, worker, workers);
    while (const WorkItem* item = queue.take()) task(*item, queue, worker);
  });
}

}  // namespace splitfuse::detail
