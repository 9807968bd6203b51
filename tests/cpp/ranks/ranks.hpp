#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/harness.hpp"

namespace splitfuse::test {

/// Calls `body` on each of `count` ranks, at most 8, and reports what it throws as a failure.
/// threads.cpp and mpi.cpp each define it.
void on_ranks(int64_t count, const std::function<void(Communicator&)>& body, double timeout = 120);

/// The rows `tokens` of an array, with NaN for -1.
Array rows_of(const ConstView& array, std::span<const int64_t> tokens);

/// A float32 cache with pages of 16, in which request r has the pages from 8 * r on.
class Steps {
 public:
  explicit Steps(Communicator& communicator, const Grid& grid, int64_t num_q_heads = 1,
                 int64_t num_kv_heads = 1)
      : cache(32, 16, num_kv_heads, kDim, DType::kFloat32),
        communicator_(communicator),
        grid_(grid),
        num_q_heads_(num_q_heads) {}

  static constexpr int64_t kDim = 64;

  /// Good until the next call.
  Batch batch(const std::vector<int64_t>& q_lens, const std::vector<int64_t>& kv_lens) {
    q_lens_ = indices(q_lens);
    kv_lens_ = indices(kv_lens);
    table_ = consecutive({std::ssize(q_lens), 8});
    return {.q_lens = q_lens_, .kv_lens = kv_lens_, .page_table = table_};
  }

  ParallelPlan plan(const std::vector<int64_t>& q_lens, const std::vector<int64_t>& kv_lens,
                    const ParallelOptions& options = {}, const PlanOptions& plan_options = {}) {
    return {communicator_, grid_,  batch(q_lens, kv_lens), cache, num_q_heads_,
            plan_options,  options};
  }

  /// With Q = 0 and each V filled with `first_value` plus its position, a result is the mean of the
  /// values that it sees. Returns one number for each of the batch's tokens.
  std::vector<double> ramp(ParallelPlan& plan, double first_value = 0,
                           const RunOptions& options = {});

  KVCache cache;

 private:
  Communicator& communicator_;
  Grid grid_;
  int64_t num_q_heads_;
  Array q_lens_;
  Array kv_lens_;
  Array table_;
};

::testing::AssertionResult are_near(const std::vector<double>& actual,
                                    const std::vector<double>& expected);

}  // namespace splitfuse::test
