#pragma once

#include <algorithm>
#include <string_view>

#include "core/require.hpp"
#include "cuda/kernels/kernels.hpp"
#include "cuda/runtime.hpp"
#include "splitfuse/cuda.hpp"

namespace splitfuse::detail::cuda {

struct Gpu {
  int index = 0;
  /// A few times what the GPU holds at once. Blocks take several items each if there are more.
  int max_blocks = 0;
};

/// One call's way to a GPU: it makes that GPU current until the end of the scope, and queues work
/// on the caller's stream.
class Queue {
 public:
  explicit Queue(Gpu gpu) : gpu_(gpu), before_(runtime::current_device()) {
    if (before_ != gpu_.index) runtime::set_device(gpu_.index);
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    try {
      if (before_ != gpu_.index) runtime::set_device(before_);
    } catch (const std::exception&) {
      // CUDA has failed for good, and the next call says so.
    }
  }

  [[nodiscard]] runtime::Stream stream() const { return stream_; }
  [[nodiscard]] bool is_capturing() const { return runtime::is_capturing(stream_); }

  void require_no_capture(std::string_view action, std::string_view remedy) const {
    require(!is_capturing(), "{} cannot be captured in a CUDA graph: {}", action, remedy);
  }

  /// Does nothing for 0 blocks.
  template <class Arguments>
  void launch(Kernel<Arguments> kernel, int64_t useful_blocks, const Arguments& arguments) const {
    const auto blocks = static_cast<int>(std::min<int64_t>(useful_blocks, gpu_.max_blocks));
    if (blocks > 0) runtime::launch(kernel.entry, blocks, kernel.shared_bytes, &arguments, stream_);
  }

 private:
  Gpu gpu_;
  int before_;
  runtime::Stream stream_ = ScopedStream::current();
};

}  // namespace splitfuse::detail::cuda
