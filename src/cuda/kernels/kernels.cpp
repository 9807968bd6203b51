// The one file that nvcc compiles.

#include "cuda/kernels/kernels.hpp"

#include "cuda/kernels/attention.hpp"
#include "cuda/kernels/cache_rows.hpp"
#include "cuda/kernels/finish.hpp"
#include "cuda/kernels/merge.hpp"

namespace splitfuse::detail::cuda {
namespace {

template <class Body>
Kernel<typename Body::Arguments> kernel_of() {
  return {entry_of<Body, 0>(), 0};
}

template <DType kElement, int kDim, Shape kShape>
Kernel<AttentionArguments> attention_kernel() {
  using Body = Attention<kElement, kDim, kShape>;
  static_assert(sizeof(typename Body::Shared) <= kMaxSharedBytes);
  return {entry_of<Body, Body::kResidentBlocks>(), sizeof(typename Body::Shared)};
}

template <DType kElement, Shape kShape>
Kernel<AttentionArguments> attention_kernel(int dim) {
  return dim == 64    ? attention_kernel<kElement, 64, kShape>()
         : dim == 128 ? attention_kernel<kElement, 128, kShape>()
                      : attention_kernel<kElement, 256, kShape>();
}

template <Shape kShape>
Kernel<AttentionArguments> attention_kernel(DType element, int dim) {
  return element == DType::kBFloat16 ? attention_kernel<DType::kBFloat16, kShape>(dim)
                                     : attention_kernel<DType::kFloat16, kShape>(dim);
}

}  // namespace

Kernel<AttentionArguments> attention_kernel(DType element, int dim, Shape shape) {
  return shape == kDecode ? attention_kernel<kDecode>(element, dim)
                          : attention_kernel<kPrefill>(element, dim);
}

Kernel<AttentionArguments> finish_kernel() { return kernel_of<Finish>(); }
Kernel<MergeArguments> merge_kernel() { return kernel_of<Merge>(); }
Kernel<TransferArguments> write_kernel() { return kernel_of<WriteRows>(); }
Kernel<TransferArguments> read_kernel() { return kernel_of<ReadRows>(); }
Kernel<CopyArguments> copy_kernel() { return kernel_of<CopyRuns>(); }

}  // namespace splitfuse::detail::cuda
