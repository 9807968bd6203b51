#include "torch_modes.hpp"

#include "frameworks.hpp"

namespace splitfuse::python {
namespace {

/// A variable of a Python module. Reading one costs far less than asking PyTorch through a call.
class Flag {
 public:
  Flag() = default;
  Flag(const char* module, const char* name, const nb::object& off)
      : variables_(PyModule_GetDict(nb::module_::import_(module).ptr())),
        name_(PyUnicode_InternFromString(name)),
        off_(off.inc_ref()) {}

  /// Also if this release of PyTorch has no such variable.
  [[nodiscard]] bool may_be_on() const {
    return PyDict_GetItem(variables_.ptr(), name_.ptr()) != off_.ptr();
  }

 private:
  nb::handle variables_, name_, off_;
};

/// Looked up once and never released, as modules are not.
struct Modes {
  Flag profiler, forward_gradients, dispatch;
  nb::handle is_tracing;  ///< Null in a release without `torch.jit.trace`.
  nb::handle increment_version;
};

const Modes& modes() {
  static Modes found;  // Not a guarded initialiser: an import lets other threads in.
  if (!found.increment_version) {
    const nb::object native = nb::module_::import_("torch._C");
    const bool can_trace = nb::hasattr(nb::module_::import_("torch.jit"), "trace");
    const nb::bool_ no(false);
    found = {{"torch.autograd.profiler", "_is_profiler_enabled", no},
             {"torch.autograd.forward_ad", "_current_level", nb::int_(-1)},
             {"torch.utils._python_dispatch", "_is_in_torch_dispatch_mode", no},
             can_trace ? nb::getattr(native, "_is_tracing").release() : nb::handle(),
             nb::getattr(native, "_increment_version").release()};
  }
  return found;
}

nb::object function(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

bool is_recording_a_graph() {
  return (modes().is_tracing && modes().is_tracing().is(Py_True)) ||
         (modes().dispatch.may_be_on() &&
          !function("torch.fx.experimental.proxy_tensor", "get_proxy_mode")().is_none());
}

}  // namespace

void require_no_gradient(const char* name, nb::handle tensor) {
  if (nb::cast<bool>(attribute<"requires_grad">(tensor)) &&
      nb::cast<bool>(function("torch", "is_grad_enabled")())) {
    fail("{} requires grad, but splitfuse has no backward pass: detach it or use torch.no_grad()",
         name);
  }
  if (modes().forward_gradients.may_be_on() &&
      !function("torch.autograd.forward_ad", "unpack_dual")(tensor).attr("tangent").is_none()) {
    fail("{} has a tangent, but splitfuse has no forward-mode derivative: detach it", name);
  }
}

void mark_written(nb::handle tensor) { modes().increment_version(nb::make_tuple(tensor)); }

Operation::Operation(const char* label) {
  if (!is_torch_loaded()) return;
  if (is_recording_a_graph()) {
    fail(
        "{} cannot be traced, as the graph would miss it: import splitfuse.torch and use "
        "torch.ops.splitfuse",
        label);
  }
  if (!modes().profiler.may_be_on()) return;
  profiled_ = function("torch.profiler", "record_function")(label);
  profiled_.attr("__enter__")();
}

Operation::~Operation() {
  if (!profiled_.is_valid()) return;
  const nb::error_scope pending;
  Py_XDECREF(PyObject_CallMethod(profiled_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
}

}  // namespace splitfuse::python
