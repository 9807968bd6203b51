#pragma once

// All that the host code needs of the CUDA runtime. The tests' emulator defines the same functions.
// They act on the thread's current GPU. Failures are std::bad_alloc or std::runtime_error.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace splitfuse::detail::cuda::runtime {

using Stream = void*;
using Event = std::shared_ptr<void>;

struct Properties {
  int major = 0;  ///< Of the compute capability.
  int minor = 0;
  int multiprocessors = 0;
};

/// Throws an `Error` if CUDA cannot start, as without a driver.
int num_devices();
Properties properties_of(int device);
/// Nothing for memory that the host may read. This never starts CUDA.
std::optional<int> device_holding(const void* address);
int current_device();
void set_device(int device);

/// Both are uninitialised. Freeing waits for the GPU.
std::shared_ptr<std::byte> allocate(int64_t num_bytes);
std::shared_ptr<std::byte> allocate_pinned(int64_t num_bytes);
Event make_event();
/// Once for each kernel and GPU, before its first launch.
void load_kernel(const void* entry, int shared_bytes);

bool is_capturing(Stream stream);

// These queue work and return.
void launch(const void* entry, int num_blocks, int shared_bytes, const void* arguments,
            Stream stream);
void clear(void* target, int64_t num_bytes, Stream stream);
/// In either direction. The host's side must stay until the copy is done.
void copy(void* target, const void* source, int64_t num_bytes, Stream stream);
void record(const Event& event, Stream stream);
/// Later work on `stream` runs after the event's last record, if it has one.
void queue_after(const Event& event, Stream stream);

// These block the thread.
void wait_for(const Event& event);
void synchronize(Stream stream);

}  // namespace splitfuse::detail::cuda::runtime
