// Stands in for the rest of this folder in a build without CUDA.

#include "cuda/backend.hpp"
#include "splitfuse/cuda.hpp"

namespace splitfuse {

bool has_cuda() { return false; }

Device device_of(const void* /*address*/) { return {}; }

const DeviceBackend& detail::cuda_backend(Device device) {
  fail<TypeError>("device is {}, but must be the CPU: build with SPLITFUSE_WITH_CUDA=ON for a GPU",
                  device);
}

}  // namespace splitfuse
