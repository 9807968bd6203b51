#include "probes/measure.hpp"

#include <nanobind/ndarray.h>

#include "common.hpp"

namespace splitfuse::python {

void bind_probes(nb::module_& module) {
  using Memory = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  module.def("measure_peak", &measure_peak, nb::kw_only(), "pairs"_a,
             "For `splitfuse bench`: operations per second of FMA, or of 16-bit pair products.");
  module.def(
      "measure_bandwidth",
      [](const Memory& memory, int streams, int64_t prefetch_bytes, bool to_l1) {
        return measure_bandwidth(std::as_bytes(std::span(memory.data(), memory.size())), streams,
                                 prefetch_bytes, to_l1);
      },
      "memory"_a.noconvert(), "streams"_a, "prefetch_bytes"_a, "to_l1"_a = false,
      "For `splitfuse bench`: bytes per second of reading `memory` once.");
}

}  // namespace splitfuse::python
