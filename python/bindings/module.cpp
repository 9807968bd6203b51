#include <exception>

#include "common.hpp"

namespace splitfuse::python {

void bind_runtime(nb::module_& module);
void bind_probes(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_files(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_select_keys(nb::module_& module);
void bind_step(nb::module_& module);
void bind_sequences(nb::module_& module);
void bind_replay(nb::module_& module);
void bind_convolution(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_parallel_plan(nb::module_& module);

namespace {

/// Any other `Error` is a std::invalid_argument, which nanobind raises as ValueError.
void translate_type_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nb::register_exception_translator(translate_type_error);
  // A daemon thread may still hold a cache when the interpreter ends.
  nb::set_leak_warnings(false);

  // In this order, so that signatures can name the classes before them.
  for (const auto bind : {bind_runtime, bind_probes, bind_batch, bind_kv_cache, bind_files,
                          bind_plan, bind_merge, bind_select_keys, bind_step, bind_sequences,
                          bind_replay, bind_convolution, bind_communicator, bind_parallel_plan}) {
    bind(module);
  }
}

}  // namespace splitfuse::python
