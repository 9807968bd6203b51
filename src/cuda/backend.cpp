#include "cuda/backend.hpp"

#include <array>
#include <atomic>
#include <mutex>
#include <string>

#include "cuda/cache_rows.hpp"
#include "cuda/plan.hpp"
#include "cuda/rows.hpp"
#include "cuda/self_check.hpp"
#include "cuda/support.hpp"

namespace splitfuse {
namespace detail::cuda {
namespace {

class CudaBackend final : public DeviceBackend {
 public:
  explicit CudaBackend(Gpu gpu) : gpu_(gpu) {}

  void check_cache(const CacheGeometry& geometry, const Format& keys, const Format& values,
                   const CacheOptions& options) const override {
    require_supported(geometry, keys, values, options);
  }
  void check_arrays(const KeySource& arrays) const override { require_supported(arrays); }
  void check_options(const RunOptions& options) const override { require_supported(options); }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(int64_t num_bytes) const override {
    const Queue queue(gpu_);
    queue.require_no_capture("allocating a cache", "make it before");
    auto memory = runtime::allocate(num_bytes);
    runtime::clear(memory.get(), num_bytes, queue.stream());
    runtime::synchronize(queue.stream());  // Any stream may use it next.
    return memory;
  }

  [[nodiscard]] std::unique_ptr<DevicePlan> make_plan(const BatchRules& rules,
                                                      const PlanOptions& options) const override {
    return std::make_unique<CudaPlan>(gpu_, spares_, rules, options);
  }

  void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
             const View& lse) const override {
    require(outs.size() <= MergeArguments::kMaxParts,
            "outs has {} parts, but may have at most {} on CUDA", outs.size(),
            MergeArguments::kMaxParts);
    const int axes = out.rank - 1;
    MergeArguments call{.shape = {1, 1, 1},
                        .dim = static_cast<int32_t>(last_size(out)),
                        .num_parts = static_cast<int32_t>(outs.size()),
                        .out = rows_of(out, axes),
                        .lse = rows_of(lse, axes)};
    std::copy_n(out.shape.begin(), axes, call.shape + 3 - axes);
    for (int part = 0; part < call.num_parts; ++part) {
      call.outs[part] = rows_of(outs[part], axes);
      call.lses[part] = rows_of(lses[part], axes);
    }
    Queue(gpu_).launch(merge_kernel(), call.shape[0] * call.shape[1] * call.shape[2], call);
  }

  void write(const CacheStorage& cache, const Indices& slots, const ConstView& k,
             const ConstView& k_rope, const ConstView& v) const override {
    refuse_if(k_rope, "k_rope");
    write_rows(Queue(gpu_), cache, slots, k, v);
  }
  void read(const CacheStorage& cache, const Indices& slots, const View& k,
            const View& v) const override {
    read_rows(Queue(gpu_), cache, slots, k, v);
  }
  void copy(const CacheStorage& cache, const Indices& sources, const Indices& targets,
            int64_t length) const override {
    copy_runs(Queue(gpu_), cache, sources, targets, length);
  }

 private:
  Gpu gpu_;
  mutable SpareWorkspaces spares_;
};

Gpu describe(Device device) {
  const int count = runtime::num_devices();
  require(device.index < count, "device is {}, but CUDA finds {} GPUs", device, count);
  const auto [major, minor, multiprocessors] = runtime::properties_of(device.index);
  require(major >= 8, "device is {}, with compute capability {}.{}, but must have 8.0 or later",
          device, major, minor);
  return {device.index, 16 * multiprocessors};
}

void load_kernels() {
  const auto load = [](auto... kernels) {
    (runtime::load_kernel(kernels.entry, kernels.shared_bytes), ...);
  };
  load(finish_kernel(), merge_kernel(), write_kernel(), read_kernel(), copy_kernel());
  for (const DType element : kElementTypes) {
    for (const int dim : kHeadDims) {
      load(attention_kernel(element, dim, kDecode), attention_kernel(element, dim, kPrefill));
    }
  }
}

/// One GPU's back end, which no caller gets before the self-check has passed.
class Gate {
 public:
  const CudaBackend& pass(Device device) {
    if (is_open_) return *backend_;
    // The self-check is a caller too, and comes through here on the thread that runs it.
    const std::scoped_lock lock(mutex_);
    if (!is_open_ && !is_checking_ && fault_.empty()) check(device);
    require(fault_.empty(), "device is {}, which failed the self-check and will not be used: {}",
            device, fault_);
    return *backend_;
  }

 private:
  /// If it throws, as for a lack of memory, the next caller tries again.
  void check(Device device) {
    const Gpu gpu = describe(device);
    const Queue queue(gpu);
    queue.require_no_capture("the first use of a GPU", "make the cache and the plan before");
    load_kernels();
    if (!backend_) backend_ = std::make_unique<CudaBackend>(gpu);
    is_checking_ = true;
    try {
      fault_ = self_check(queue, device);
    } catch (...) {
      is_checking_ = false;
      throw;
    }
    is_checking_ = false;
    is_open_ = fault_.empty();
  }

  std::atomic<bool> is_open_ = false;
  std::recursive_mutex mutex_;
  bool is_checking_ = false;
  std::string fault_;
  std::unique_ptr<CudaBackend> backend_;
};

}  // namespace
}  // namespace detail::cuda

bool has_cuda() { return true; }

Device device_of(const void* address) {
  const std::optional<int> index = cuda::runtime::device_holding(address);
  return index ? Device::cuda(*index) : Device();
}

const DeviceBackend& detail::cuda_backend(Device device) {
  // Never destroyed: static caches and plans may outlive them, and CUDA may be gone by then.
  static auto* const kGates = new std::array<cuda::Gate, UINT8_MAX + 1>();
  return (*kGates)[device.index].pass(device);
}

}  // namespace splitfuse
