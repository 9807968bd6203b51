#pragma once

// All that the kernels need of CUDA. The tests' emulator has a header of the same name.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/kernels/arguments.hpp"

#define SPLITFUSE_DEVICE __device__ __forceinline__
#define SPLITFUSE_UNROLLED _Pragma("unroll")
#define SPLITFUSE_ROLLED _Pragma("unroll 1")

namespace splitfuse::detail::cuda {

template <class Body, int kResidentBlocks>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    entry(const __grid_constant__ typename Body::Arguments arguments) {
  Body::run(arguments);
}

/// The compiler leaves registers for this many blocks on a multiprocessor. With 0 it chooses.
template <class Body, int kResidentBlocks>
const void* entry_of() {
  return reinterpret_cast<const void*>(&entry<Body, kResidentBlocks>);
}

SPLITFUSE_DEVICE int thread_index() {
  __builtin_assume(threadIdx.x < kThreads);
  return static_cast<int>(threadIdx.x);
}
SPLITFUSE_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
SPLITFUSE_DEVICE int num_blocks() { return static_cast<int>(gridDim.x); }

SPLITFUSE_DEVICE void* shared_memory() {
  extern __shared__ uint4 chunks[];
  return chunks;
}

SPLITFUSE_DEVICE void sync_block() { __syncthreads(); }

/// Also a barrier.
SPLITFUSE_DEVICE bool any_thread(bool condition) { return __syncthreads_or(condition) != 0; }

/// Starts to copy a chunk into shared memory. Unless `is_read`, it is filled with zeros instead.
SPLITFUSE_DEVICE void copy_async(void* target, const void* source, bool is_read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(target))),
                 "l"(__cvta_generic_to_global(source)), "r"(is_read ? kChunkBytes : 0)
               : "memory");
}

/// For this thread's copies alone.
SPLITFUSE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Subnormal results are 0.
SPLITFUSE_DEVICE float fast_exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

/// Rounds two numbers to the nearest, into one word.
template <DType kElement>
SPLITFUSE_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kElement == DType::kBFloat16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | static_cast<uint32_t>(pair.y) << 16U;
  } else {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | static_cast<uint32_t>(pair.y) << 16U;
  }
}

template <DType kElement>
SPLITFUSE_DEVICE float widen(uint16_t bits) {
  return kElement == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits))
                                      : __half2float(__ushort_as_half(bits));
}

// All the lanes of a warp must call the rest together.

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

SPLITFUSE_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

/// The value of the lane whose index differs in these bits.
SPLITFUSE_DEVICE float shuffle_xor(float value, int bits) {
  return __shfl_xor_sync(kAllLanes, value, bits);
}

/// Loads four 8 x 8 matrices of 16-bit numbers. Lane l points to row l % 8 of matrix l / 8, and
/// gets the columns 2 (l % 4) and the next of row l / 4 of each.
SPLITFUSE_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

/// The same, with each matrix transposed.
SPLITFUSE_DEVICE void load_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
}

/// c [16, 8] += a [16, 16] b [16, 8]. With r = lane / 4, and p for 2 (lane % 4) and the next:
///
///     a[0] = (r, p)   a[1] = (r + 8, p)   a[2] = (r, p + 8)   a[3] = (r + 8, p + 8)
///     b0 = (p, r)     b1 = (p + 8, r)
///     c[0], c[1] = (r, p)                 c[2], c[3] = (r + 8, p)
template <DType kElement>
SPLITFUSE_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  if constexpr (kElement == DType::kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace splitfuse::detail::cuda
