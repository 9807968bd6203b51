#pragma once

#include <atomic>
#include <span>
#include <utility>

#include "backend/work.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {

/// One worker's view of the work items. A worker that nears the end of an item may claim its next
/// one, to fetch the first keys of that in time.
class ItemQueue {
 public:
  ItemQueue(std::span<const WorkItem> items, std::atomic<size_t>& next)
      : items_(items), next_(next) {}

  /// Both give null at the end.
  const WorkItem* take() {
    was_foreseen_ = claimed_ != nullptr;
    const WorkItem* item = foresee();
    claimed_ = nullptr;
    return item;
  }
  const WorkItem* foresee() {
    if (claimed_ != nullptr) return claimed_;
    const size_t index = next_++;
    return claimed_ = index < items_.size() ? &items_[index] : nullptr;
  }

  /// Of the item that was taken last.
  [[nodiscard]] bool was_foreseen() const { return was_foreseen_; }

 private:
  std::span<const WorkItem> items_;
  std::atomic<size_t>& next_;
  const WorkItem* claimed_ = nullptr;
  bool was_foreseen_ = false;
};

/// Calls task(item, queue, worker) for each item, as `run_tasks` would.
template <class Task>
void run_items(const Work& work, int workers, const Task& task) {
  std::atomic<size_t> next = 0;
  run_tasks(workers, workers, [&](int64_t /*index*/, int worker) {
    ItemQueue queue(work.items, next);
    while (const WorkItem* item = queue.take()) task(*item, queue, worker);
  });
}

}  // namespace splitfuse::detail
