#include <array>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/routines.hpp"

namespace splitfuse::detail {

void CpuBackend::convolve(const ConvolutionInputs& inputs, const ConstView& weight, const View& out,
                          const ConvolutionOptions& options) const {
  const Routines& code = routines();
  const int64_t width = weight.shape[0];
  const int64_t channels = out.shape[1];
  run_ranges(out.shape[0], 2 * channels * size_of(out.dtype), [&](int64_t begin, int64_t end) {
    std::array<ConvolutionRow::Term, limits::kMaxConvWidth> terms;
    for (int64_t token = begin; token < end; ++token) {
      // Pad rows, whether past the batch or left of position 0, sum nothing.
      const int64_t position = token < inputs.num_tokens ? inputs.links[token].position : -1;
      int64_t count = std::clamp<int64_t>(position + 1, 0, width);
      if (options.zero_start && count < width) count = 0;
      for (int64_t back = 0, link = token; back < count; ++back) {
        terms[back] = {inputs.links[link].data, row_of(weight, width - 1 - back)};
        link = inputs.links[link].previous;
      }
      code.convolve_row(
          {.terms = {terms.data(), static_cast<size_t>(count)},
           .residual = options.residual && position >= 0 ? inputs.links[token].data : nullptr,
           .out = row_of(out, token),
           .channels = channels,
           .dtype = out.dtype,
           .weight_dtype = weight.dtype});
    }
  });

  // Threads divide the channels and not the tokens, so that of two writes to a row the last stays.
  const int64_t row_bytes = channels * size_of(out.dtype);
  constexpr int64_t kBlock = 1024;
  const int64_t block_bytes = kBlock * std::ssize(inputs.saves);
  run_ranges(ceil_div(row_bytes, kBlock), block_bytes, [&](int64_t begin, int64_t end) {
    const int64_t offset = begin * kBlock;
    const int64_t count = std::min(end * kBlock, row_bytes) - offset;
    for (const auto [source, target] : inputs.saves) {
      std::memcpy(target + offset, source + offset, count);
    }
  });
}

}  // namespace splitfuse::detail
