#pragma once

// The little that the plug-in knows of ggml's memory layout. `Host` checks it against the running
// program, and tests/llama checks it against ggml's headers.

#include <cstddef>
#include <cstdint>

namespace splitfuse::ggml {

/// Structs that are only passed around.
struct Backend;
struct Context;
struct Device;
struct Graph;

/// GGUF files fix these numbers.
enum Type : int32_t { kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ8_0 = 8, kI32 = 26, kBF16 = 30 };
enum Status : int32_t { kAllocFailed = -2, kFailed = -1, kSuccess = 0 };

inline constexpr int kCpuDevice = 0;
inline constexpr int kAllThreads = -1;
/// What a context spends on a tensor besides the struct.
inline constexpr size_t kObjectBytes = 32;

struct Tensor {
  Type type;
  void* buffer;
  int64_t ne[4];  ///< Sizes, innermost first.
  size_t nb[4];   ///< Strides in bytes.
  int32_t op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  void* data;
  char name[64];
  void* extra;
  char padding[8];
};

/// The places in `src` of an attention node's inputs.
enum Source : int { kQ, kK, kV, kMask, kSinks, kKvRows };

struct ContextParams {
  size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

struct Registry {
  int api_version;
  const char* (*get_name)(Registry*);
  size_t (*get_device_count)(Registry*);
  Device* (*get_device)(Registry*, size_t);
  void* (*get_proc_address)(Registry*, const char*);
  void* context;
};

using InitBackend = Backend* (*)(Device*, const char*);
using FreeBackend = void (*)(Backend*);
using ComputeGraph = Status (*)(Backend*, Graph*);
using CustomOp = void (*)(Tensor* node, int thread, int num_threads, void* data);

}  // namespace splitfuse::ggml
