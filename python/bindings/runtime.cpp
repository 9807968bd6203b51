#include "splitfuse/runtime.hpp"

#include <nanobind/stl/vector.h>

#include "common.hpp"

namespace splitfuse::python {

void bind_runtime(nb::module_& module) {
  module.attr("__version__") = version();
  module.def("set_num_threads", &set_num_threads, "count"_a,
             "Sets the threads that a call may use. 0, the default, follows OpenMP and PyTorch.");
  module.def("num_threads", &num_threads, "The threads that a call from this thread may use.");
  module.def("supported_isas", &supported_isas,
             "The instruction sets that this CPU can run, fastest first.");
  module.def(
      "isa", &isa,
      "The instruction set in use: the fastest, unless `set_isa` or SPLITFUSE_ISA names one.");
  module.def("set_isa", &set_isa, "name"_a, "Uses one of `supported_isas()` from now on.");
}

}  // namespace splitfuse::python
