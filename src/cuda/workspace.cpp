#include "cuda/workspace.hpp"

#include <utility>

namespace splitfuse::detail::cuda {

void Workspace::reserve(int64_t step_bytes, int64_t partial_bytes) {
  if (step_bytes <= step_bytes_ && partial_bytes <= partial_bytes_) return;
  // A step's needs creep up with its lengths, so grow by half at least.
  const auto grow = [](int64_t& held, int64_t needed) {
    if (needed <= held) return false;
    held = std::max(needed, held + held / 2);
    return true;
  };
  Workspace grown = *this;
  if (grow(grown.step_bytes_, step_bytes)) {
    grown.pinned_step_ = runtime::allocate_pinned(grown.step_bytes_);
    grown.step_ = runtime::allocate(grown.step_bytes_);
  }
  if (grow(grown.partial_bytes_, partial_bytes)) {
    grown.partials_ = runtime::allocate(grown.partial_bytes_);
  }
  runtime::wait_for(last_use_);
  *this = std::move(grown);
}

void Workspace::upload(const Schedule& schedule, const Queue& queue) {
  runtime::wait_for(uploaded_);
  schedule.serialize(pinned_step_.get(), step_.get());
  use(queue, [&] {
    runtime::copy(step_.get(), pinned_step_.get(), schedule.sizes().step_bytes(), queue.stream());
    runtime::record(uploaded_, queue.stream());
  });
}

std::unique_ptr<Workspace> SpareWorkspaces::take() {
  const std::scoped_lock lock(mutex_);
  if (spares_.empty()) return std::make_unique<Workspace>();
  std::unique_ptr<Workspace> workspace = std::move(spares_.back());
  spares_.pop_back();
  return workspace;
}

void SpareWorkspaces::give_back(std::unique_ptr<Workspace> workspace) {
  const std::scoped_lock lock(mutex_);
  if (spares_.size() < kMost) spares_.push_back(std::move(workspace));
}

}  // namespace splitfuse::detail::cuda
