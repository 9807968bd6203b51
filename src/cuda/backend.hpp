#pragma once

#include "backend/device_backend.hpp"

namespace splitfuse::detail {

/// The back end of a GPU. The first call for a GPU starts CUDA and runs the self-check. It throws
/// an `Error` if the build has no CUDA, there is no such GPU, or the check has ever failed.
const DeviceBackend& cuda_backend(Device device);

}  // namespace splitfuse::detail
