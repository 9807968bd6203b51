#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cuda/queue.hpp"
#include "cuda/schedule.hpp"

namespace splitfuse::detail::cuda {

/// A plan's memory on its GPU, and the events that order the uses of it. That GPU must be current.
class Workspace {
 public:
  /// Memory moves only if it must grow. If this throws, the workspace is as it was.
  void reserve(int64_t step_bytes, int64_t partial_bytes);
  /// Queues the copy of a schedule that fits. It waits only for the copy before.
  void upload(const Schedule& schedule, const Queue& queue);

  /// Calls queue_work(), whose work then runs after all earlier uses, on whichever streams.
  template <class QueueWork>
  void use(const Queue& queue, const QueueWork& queue_work) const {
    runtime::queue_after(last_use_, queue.stream());
    queue_work();
    runtime::record(last_use_, queue.stream());
  }

  [[nodiscard]] const Step* step() const { return reinterpret_cast<const Step*>(step_.get()); }
  [[nodiscard]] float* partials() const { return reinterpret_cast<float*>(partials_.get()); }

 private:
  int64_t step_bytes_ = 0;
  int64_t partial_bytes_ = 0;
  std::shared_ptr<std::byte> pinned_step_;
  std::shared_ptr<std::byte> step_;
  std::shared_ptr<std::byte> partials_;
  runtime::Event uploaded_ = runtime::make_event();
  runtime::Event last_use_ = runtime::make_event();
};

/// The workspaces that short-lived plans have left on one GPU. Freeing memory waits for the GPU, so
/// without these every `attention` would.
class SpareWorkspaces {
 public:
  SpareWorkspaces() { spares_.reserve(kMost); }

  std::unique_ptr<Workspace> take();
  void give_back(std::unique_ptr<Workspace> workspace);

 private:
  static constexpr size_t kMost = 4;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Workspace>> spares_;
};

}  // namespace splitfuse::detail::cuda
