#pragma once

// PyTorch cannot see what the library does to a tensor's memory. Its autograd, tracers and profiler
// are told here, or the call is refused. All of this needs the GIL.

#include "common.hpp"

namespace splitfuse::python {

/// Refuses a tensor whose gradient, backward or forward, would be lost.
void require_no_gradient(const char* name, nb::handle tensor);

/// Raises a tensor's version counter, so that autograd knows its saved values are gone.
void mark_written(nb::handle tensor);

/// Stands for one call that computes. It is refused while PyTorch records a graph, which would miss
/// it, and has `label` in PyTorch's profiler until the end of the scope.
class Operation {
 public:
  explicit Operation(const char* label);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

 private:
  nb::object profiled_;
};

}  // namespace splitfuse::python
