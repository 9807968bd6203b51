#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "splitfuse/dtype.hpp"

namespace splitfuse {

/// One token's output of the convolution: channel by channel, a sum of products of rows.
struct ConvolutionRow {
  struct Term {
    const std::byte* input;
    const std::byte* weight;
  };

  std::span<const Term> terms;
  const std::byte* residual;  ///< May be null.
  std::byte* out;
  int64_t channels;
  DType dtype;
  DType weight_dtype;
};

}  // namespace splitfuse
