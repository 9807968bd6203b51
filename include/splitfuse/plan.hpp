#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "splitfuse/batch.hpp"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// Plans and runs in one call. `separate_new_kv` follows from `new_keys`.
void attention(const ConstView& q, const KVCache& cache, const Batch& batch, const View& out,
               const PlanOptions& plan_options = {}, const RunOptions& run_options = {});

/// The work of one step, divided once and run for every layer. Separate plans may run at once.
class Plan {
 public:
  /// `cache` gives only the geometry and the device.
  Plan(const Batch& batch, const KVCache& cache, int64_t num_q_heads,
       const PlanOptions& options = {});
  Plan(const Batch& batch, const CacheGeometry& geometry, int64_t num_q_heads,
       const PlanOptions& options = {});
  Plan(Plan&& other) noexcept;
  Plan& operator=(Plan&& other) noexcept;
  ~Plan();

  /// Plans the next step in place. If it throws, the plan is as it was.
  void update(const Batch& batch);
  void update(const Batch& batch, const Causal& causal);

  /// Attends q [tokens, q_heads, head_dim] to `cache`, into out [tokens, q_heads, value_dim] of the
  /// query's type or float32. Both may instead be [requests, queries, q_heads, dim], with each
  /// request's tokens first. Any strides will do if the last axis is contiguous. Rows that see no
  /// key, and rows beyond the batch's tokens, get 0 and an LSE of -inf. `out` may be `q` itself.
  void run(const ConstView& q, const KVCache& cache, const View& out,
           const RunOptions& options = {});

  /// Throws the `Error` that `run` would, and otherwise does nothing.
  void check(const ConstView& q, const KVCache& cache, const View& out,
             const RunOptions& options = {}) const;

  [[nodiscard]] Device device() const;
  [[nodiscard]] int64_t num_requests() const;
  [[nodiscard]] int64_t num_tokens() const;
  /// The estimated cost of each work item, in the order in which threads take them.
  [[nodiscard]] std::vector<int64_t> work_costs() const;

 private:
  friend void attention(const ConstView& q, const KVCache& cache, const Batch& batch,
                        const View& out, const PlanOptions& plan_options,
                        const RunOptions& run_options);

  class State;
  std::unique_ptr<State> state_;
};

}  // namespace splitfuse
