#pragma once

#include "cuda/kernels/arguments.hpp"

namespace splitfuse::detail::cuda {

/// Any number of blocks does the whole job, with the same bits.
template <class Arguments>
struct Kernel {
  static_assert(sizeof(Arguments) <= 4096, "a launch carries at most 4 KB");

  const void* entry;
  int shared_bytes;
};

inline constexpr DType kElementTypes[] = {DType::kBFloat16, DType::kFloat16};
inline constexpr int kHeadDims[] = {64, 128, 256};

Kernel<AttentionArguments> attention_kernel(DType element, int dim, Shape shape);
/// Runs after those: merges the split tokens, and clears the padding rows.
Kernel<AttentionArguments> finish_kernel();
Kernel<MergeArguments> merge_kernel();
Kernel<TransferArguments> write_kernel();
Kernel<TransferArguments> read_kernel();
Kernel<CopyArguments> copy_kernel();

}  // namespace splitfuse::detail::cuda
