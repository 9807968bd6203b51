#include "cuda/runtime.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <array>
#include <new>
#include <stdexcept>

#include "core/require.hpp"
#include "cuda/kernels/arguments.hpp"

namespace splitfuse::detail::cuda::runtime {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  require<std::runtime_error>(status == cudaSuccess, "CUDA could not {}: {}", action,
                              cudaGetErrorString(status));
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

/// Allocating, freeing or waiting would otherwise end any graph capture that is under way, on any
/// thread. And a garbage collector may free a plan at any time.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Frees on the GPU that is current now. An error, as when the process exits, has no one to go to.
template <class T, class Free>
std::shared_ptr<T> owning(T* resource, Free free) {
  return {resource, [free, home = current_device()](T* held) {
            int before = home;
            cudaGetDevice(&before);
            if (before != home) cudaSetDevice(home);
            {
              const BesideCaptures relaxed;
              free(held);
            }
            if (before != home) cudaSetDevice(before);
          }};
}

}  // namespace

int num_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status == cudaSuccess, "device is a GPU, but CUDA cannot start: {}",
          cudaGetErrorString(status));
  return count;
}

Properties properties_of(int device) {
  const auto attribute = [device](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "describe the GPU");
    return value;
  };
  return {attribute(cudaDevAttrComputeCapabilityMajor),
          attribute(cudaDevAttrComputeCapabilityMinor), attribute(cudaDevAttrMultiProcessorCount)};
}

std::optional<int> device_holding(const void* address) {
  // The runtime would start CUDA. The driver only answers with an error until someone else has.
  static const auto kQuery = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    return reinterpret_cast<decltype(&cuPointerGetAttributes)>(
        driver == nullptr ? nullptr : dlsym(driver, "cuPointerGetAttributes"));
  }();
  unsigned type = 0;
  unsigned is_managed = 0;
  int device = 0;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, names.size()> values{&type, &is_managed, &device};
  const bool is_known =
      kQuery != nullptr && kQuery(names.size(), names.data(), values.data(),
                                  reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS;
  if (is_known && type == CU_MEMORYTYPE_DEVICE && is_managed == 0) return device;
  return std::nullopt;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "name the current GPU");
  return device;
}

void set_device(int device) { check(cudaSetDevice(device), "select the GPU"); }

std::shared_ptr<std::byte> allocate(int64_t num_bytes) {
  const BesideCaptures relaxed;
  void* memory = nullptr;
  check(cudaMalloc(&memory, num_bytes), "allocate memory");
  return owning(static_cast<std::byte*>(memory), cudaFree);
}

std::shared_ptr<std::byte> allocate_pinned(int64_t num_bytes) {
  const BesideCaptures relaxed;
  void* memory = nullptr;
  check(cudaMallocHost(&memory, num_bytes), "allocate pinned memory");
  return owning(static_cast<std::byte*>(memory), cudaFreeHost);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return owning(event, cudaEventDestroy);
}

void load_kernel(const void* entry, int shared_bytes) {
  const BesideCaptures relaxed;
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "load a kernel");
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(native(stream), &status), "use the stream");
  return status != cudaStreamCaptureStatusNone;
}

void launch(const void* entry, int num_blocks, int shared_bytes, const void* arguments,
            Stream stream) {
  void* first = const_cast<void*>(arguments);
  check(cudaLaunchKernel(entry, dim3(num_blocks), dim3(kThreads), &first, shared_bytes,
                         native(stream)),
        "launch a kernel");
}

void clear(void* target, int64_t num_bytes, Stream stream) {
  check(cudaMemsetAsync(target, 0, num_bytes, native(stream)), "clear memory");
}

void copy(void* target, const void* source, int64_t num_bytes, Stream stream) {
  check(cudaMemcpyAsync(target, source, num_bytes, cudaMemcpyDefault, native(stream)),
        "copy memory");
}

void record(const Event& event, Stream stream) {
  check(cudaEventRecord(native(event), native(stream)), "record an event");
}

void queue_after(const Event& event, Stream stream) {
  check(cudaStreamWaitEvent(native(stream), native(event), 0), "order two streams");
}

void wait_for(const Event& event) {
  const BesideCaptures relaxed;
  check(cudaEventSynchronize(native(event)), "finish its work");
}

void synchronize(Stream stream) {
  const BesideCaptures relaxed;
  check(cudaStreamSynchronize(native(stream)), "finish its work");
}

}  // namespace splitfuse::detail::cuda::runtime
