#include "splitfuse/runtime.hpp"

#include <nanobind/stl/vector.h>

#include <set>
#include <string>

#include "common.hpp"
#include "core/cpu_quota.hpp"
#include "core/stats.hpp"
#include "core/tasks.hpp"
#include "splitfuse/cuda.hpp"
#include "splitfuse/stats.hpp"

namespace splitfuse::python {
namespace {

Annotated<"dict[str, splitfuse._types.KernelStats]"> stats_by_kernel() {
  const nb::dict all;
  for (const auto& [kernel, each] : stats()) {
    const nb::dict slow_paths;
    for (const auto& [reason, calls] : each.slow_paths) slow_paths[reason.c_str()] = calls;
    all[kernel.c_str()] = all.type()("calls"_a = each.calls, "tokens"_a = each.tokens,
                                     "bytes_read"_a = each.bytes_read, "seconds"_a = each.seconds,
                                     "slow_paths"_a = slow_paths);
  }
  return nb::object(all);
}

void count_fallback(std::string_view reason, int64_t tokens, int64_t nanoseconds) {
  // The counters point to their texts, and the exit log reads them after static objects are gone.
  static auto* const reasons = new std::set<std::string>;
  CallStats call;
  call.add({"pytorch", reasons->emplace(reason).first->c_str()}, tokens, 0, 1);
  call.record(std::chrono::nanoseconds(nanoseconds));
}

}  // namespace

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
  module.def("has_cuda", &has_cuda, "Whether this build has the CUDA back end. It starts nothing.");
  module.def("stats", &stats_by_kernel,
             "What each attention kernel has done in this process, by the kernel's name.");
  module.def("reset_stats", &reset_stats, "Starts `stats()` from zero.");
  module.def("count_fallback", &count_fallback, "reason"_a, "tokens"_a, "nanoseconds"_a,
             "For `splitfuse.torch`: adds a call that was left to PyTorch to `stats()`.");
  module.def("log_stats", &log_stats,
             "For a process that ends without its exit handlers: the summary of SPLITFUSE_LOG.");
  module.def("bound_cpus", &bound_cpus,
             "For the launcher of ranks: the CPUs of OpenMP's places, if it binds its threads.");
  module.def(
      "cpu_quota", [] { return cpu_quota(); },
      "For the launcher of ranks: the CPUs' worth of time that its control group allows.");
}

}  // namespace splitfuse::python
