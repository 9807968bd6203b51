#pragma once

// Copies of the tests' arrays on the current GPU, real or emulated. They use the current stream.

#include <memory>

#include "cuda/runtime.hpp"
#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {

namespace runtime = detail::cuda::runtime;

inline Device current_gpu() { return Device::cuda(runtime::current_device()); }

/// A view of device memory that mirrors `host`, gaps included.
class GpuArray : public View {
 public:
  explicit GpuArray(Array on_host);

  /// Both wait for the stream.
  void upload() const;
  const Array& download() const;  // NOLINT(modernize-use-nodiscard)

  Array host;

 private:
  std::shared_ptr<std::byte> memory_;
};

/// Moves a recipe to what CUDA supports, and to a size that the emulator runs in a moment.
Recipe draw_gpu_recipe(Random& random);

/// A case that runs on the GPU, and whose results are then in its `out` and `run.lse`.
class GpuCase : public Case {
 public:
  /// With `is_strided`, the arrays on the GPU have gaps, and their axes lie in any order.
  explicit GpuCase(const Recipe& from, bool is_strided = false);

  /// Copies the inputs as they are now. Returns whether nothing was written between the outputs.
  bool attend_on_gpu() const;  // NOLINT(modernize-use-nodiscard)

 private:
  bool is_strided_;
  std::vector<Array> sinks_;
};

/// Attention whose answer can be read off, as `Ramp` is on the CPU: Q is 0 and value j is j. Each
/// request has its own pages, and all other slots hold NaN.
struct GpuRamp {
  static constexpr int64_t kDim = 64;
  static constexpr int64_t kPageSize = 16;
  static constexpr DType kType = DType::kFloat16;

  struct Seen {
    double mean;
    double count;
  };

  /// Each request has room for `max_kv_len` keys, and `q` has `num_rows`.
  GpuRamp(int64_t num_requests, int64_t max_kv_len, int64_t num_rows);

  /// Valid until the next call.
  Batch batch_of(const std::vector<int64_t>& new_tokens, const std::vector<int64_t>& lengths);
  void run(Plan& plan) const { plan.run(q, cache, out, {.lse = lse}); }
  /// Also fills the outputs with NaN again. A count of 0 stands for the empty result.
  [[nodiscard]] ::testing::AssertionResult saw(const std::vector<Seen>& rows) const;

  Array q_lens, kv_lens, page_table;
  GpuArray keys, values, q, out, lse;
  KVCache cache;
  PlanOptions capacity;
};

}  // namespace splitfuse::test
