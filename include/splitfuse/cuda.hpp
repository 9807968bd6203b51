#pragma once

// The optional CUDA back end. These exist in every build, and none of them starts CUDA.

#include "splitfuse/device.hpp"

namespace splitfuse {

/// Whether the library was built with SPLITFUSE_WITH_CUDA.
bool has_cuda();

/// The GPU whose memory holds this address, or else the CPU, as always in a build without CUDA.
Device device_of(const void* address);

/// Until the end of its scope, this thread's calls on a GPU are queued on `stream`, a
/// `cudaStream_t` of that GPU. Outside any such scope they use the default stream.
class ScopedStream {
 public:
  explicit ScopedStream(void* stream);
  ScopedStream(const ScopedStream&) = delete;
  ScopedStream& operator=(const ScopedStream&) = delete;
  ~ScopedStream();

  /// That of this thread's innermost scope, or null.
  static void* current();

 private:
  void* outer_;
};

}  // namespace splitfuse
