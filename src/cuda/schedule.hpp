#pragma once

#include <array>
#include <vector>

#include "batch/checked_batch.hpp"
#include "cuda/kernels/arguments.hpp"

namespace splitfuse::detail::cuda {

/// The lengths of a step's arrays.
struct StepSizes {
  std::array<int64_t, kNumShapes> items{};
  int64_t split_tokens = 0;
  int64_t tokens = 0;
  int64_t requests = 0;
  int64_t pages = 0;
  int64_t partials = 0;  ///< For each query head.

  /// Of the `Step` with its arrays.
  [[nodiscard]] int64_t step_bytes() const;
};

/// Divides a step's work among blocks, and calls no GPU.
///
/// A request's shape and key splits change its rounding, so they follow from that request alone:
/// never from the batch or the GPU.
class Schedule {
 public:
  explicit Schedule(const BatchRules& rules);

  /// Takes the memory for any batch within the rules, and returns the most that one needs.
  StepSizes reserve(const BatchRules& rules);
  void assign(const CheckedBatch& batch);

  [[nodiscard]] StepSizes sizes() const;
  /// Writes the `Step` and its arrays to `target`, for a copy that will lie at `address`.
  void serialize(std::byte* target, const std::byte* address) const;
  /// In multiply-adds, in the order of the launches.
  [[nodiscard]] std::vector<int64_t> costs() const;

 private:
  void add_request(const CheckedBatch& batch, int32_t number);
  [[nodiscard]] int64_t most_splits(Shape shape, int64_t row_blocks, int64_t num_keys) const;

  int64_t page_size_;
  int64_t num_kv_heads_;
  int64_t group_;
  int64_t dim_;
  std::array<std::vector<Item>, kNumShapes> items_;
  std::vector<SplitToken> split_tokens_;
  std::vector<Token> tokens_;
  std::vector<int32_t> q_lens_;
  std::vector<int32_t> pages_;
  int64_t num_partials_ = 0;
  int64_t max_q_len_ = 0;
};

}  // namespace splitfuse::detail::cuda
