#pragma once

#include <cstdint>

#include "splitfuse/batch.hpp"
#include "splitfuse/step.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// The inputs that a layer's convolution remembers between steps, a token to a row. `Sequences`
/// assigns the rows; any other scheme will do, since all reads come before the first write.
struct ConvolutionState {
  /// [rows, channels], of the type of `x`.
  View rows{};
  /// [requests, width - 1]: the rows with the inputs just before each request's first token,
  /// oldest first. Entries for positions below 0, and of requests without tokens, are ignored.
  ConstView reads{};
  /// [tokens]: the row that receives each token's input, or -1. May be left out.
  ConstView writes{};
};

struct ConvolutionOptions {
  /// Adds x to the result.
  bool residual = false;
  /// The first width - 1 positions of a sequence give 0, before the residual, instead of the sum
  /// over the inputs that exist.
  bool zero_start = false;
};

/// The depthwise causal convolution over tokens, summed in float32:
///
///     out[t] = weight[0] * x[t - width + 1] + ... + weight[width - 1] * x[t]
///
/// x and out are [tokens, channels], of one float type; weight is [width, channels], of any.
/// `batch` gives the lengths, `q_starts` and `parents`. Rows beyond its tokens get 0. The state may
/// be left out if every request starts at position 0.
void convolve(const ConstView& x, const ConstView& weight, const Batch& batch,
              const ConvolutionState& state, const View& out,
              const ConvolutionOptions& options = {});

/// The same with the batch, reads and writes of a step.
void convolve(const ConstView& x, const ConstView& weight, const Step& step, const View& state_rows,
              const View& out, const ConvolutionOptions& options = {});

}  // namespace splitfuse
