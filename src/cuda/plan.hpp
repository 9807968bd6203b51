#pragma once

#include <optional>

#include "backend/device_backend.hpp"
#include "cuda/workspace.hpp"

namespace splitfuse::detail::cuda {

class CudaPlan final : public DevicePlan {
 public:
  CudaPlan(Gpu gpu, SpareWorkspaces& spares, const BatchRules& rules, const PlanOptions& options);
  CudaPlan(const CudaPlan&) = delete;
  CudaPlan& operator=(const CudaPlan&) = delete;
  ~CudaPlan() override;

  void update(const CheckedBatch& batch) override;
  void check(const Call& call) const override;
  void run(const Call& call, const View& out) override;
  [[nodiscard]] std::vector<int64_t> work_costs() const override { return current_.costs(); }

 private:
  void reserve(const StepSizes& sizes);
  [[nodiscard]] AttentionArguments arguments_of(const Call& call, const View& out) const;

  Gpu gpu_;
  SpareWorkspaces& spares_;
  int64_t num_q_heads_;
  int64_t dim_;
  Schedule current_;
  Schedule spare_;
  /// With one, the workspace never moves, and so a graph may point into it.
  std::optional<StepSizes> capacity_;
  std::unique_ptr<Workspace> workspace_;
};

}  // namespace splitfuse::detail::cuda
