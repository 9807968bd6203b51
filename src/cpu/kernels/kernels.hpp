#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/attention/kernel.hpp"
#include "cpu/kernels/amx_matrix.hpp"
#include "cpu/kernels/int16_matrix.hpp"
#include "cpu/kernels/int16_streaming.hpp"
#include "cpu/kernels/int8_matrix.hpp"
#include "cpu/kernels/pipelined.hpp"

SPLITFUSE_TARGET_BEGIN

template <Kernel... All>
struct FirstThatServes {
  /// Calls use(std::type_identity<K>()) with the kernel for a span. The last one serves any.
  template <class Use>
  SPLITFUSE_INLINE static void with(const Call& call, const Span& span, const Use& use) {
    const auto serve = [&]<class K>(std::type_identity<K> kernel) {
      if constexpr (K::kIsAvailable) return K::serves(call, span) && (use(kernel), true);
      return false;
    };
    (serve(std::type_identity<All>()) || ...);
  }

  static int64_t scratch_words(const Workspace& work) {
    return std::max({(All::kIsAvailable ? All::scratch_words(work) : 0)...});
  }
};

using Kernels = FirstThatServes<Int8MatrixKernel<AmxKernel>, Int8MatrixKernel<MatrixKernel>,
                                AmxKernel, Int16StreamingKernel, Int16MatrixKernel, PipelinedKernel,
                                StreamingKernel, MatrixKernel>;

SPLITFUSE_TARGET_END
