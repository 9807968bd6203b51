#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/stats.hpp"
#include "kernel/call.hpp"
#include "kernel/convolution_row.hpp"
#include "kernel/scratch.hpp"
#include "kernel/work.hpp"
#include "splitfuse/dtype.hpp"

namespace splitfuse {

struct Probes;

/// The code that is compiled once per instruction set. None of it throws or allocates.
struct Kernels {
  std::string_view isa;

  /// Attends one work item, into the output or its partials.
  void (*attend)(const Call& call, const WorkItem& item, const ScratchLayout& layout,
                 std::byte* scratch);
  /// The kernel that `attend` picks for a span.
  Path (*path_of)(const Call& call, const Span& span);

  /// Conversions between floats and a row of any float type or int8. Narrowing rounds to even.
  void (*widen_row)(const std::byte* source, DType dtype, int64_t dim, float* target);
  void (*narrow_row)(const float* source, int64_t dim, std::byte* target, DType dtype);
  /// sum += weight * row
  void (*add_row)(const std::byte* row, DType dtype, int64_t dim, float weight, float* sum);
  /// Divides the row by the scale that makes it fill int8, and returns that scale.
  float (*normalize_row)(float* row, int64_t dim);

  void (*convolve_row)(const ConvolutionRow& row);
  const Probes* probes;  ///< For measuring the ceilings of the machine.
};

/// Those of the instruction set in use.
const Kernels& kernels();

}  // namespace splitfuse
