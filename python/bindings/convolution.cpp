#include "splitfuse/convolution.hpp"

#include <span>

#include "batch.hpp"

namespace splitfuse::python {
namespace {

using StepArg = Annotated<"splitfuse._core.Step | splitfuse._core.Batch">;

SameArray convolve_arrays(const SameArray& x, const ArrayArg& weight, const StepArg& step,
                          const ArrayArg& state, const TableArg& reads, const IndicesArg& writes,
                          bool residual, bool zero_start, const SameArray& out) {
  const Operation operation("splitfuse.convolve");
  const bool is_step = nb::isinstance<Step>(step);
  if (!is_step && !nb::isinstance<PyBatch>(step)) {
    fail<TypeError>("step is of type {}, but must be a Step or a Batch", nb::inst_name(step));
  }
  if (is_step && !(reads.is_none() && writes.is_none())) {
    fail("reads and writes go with a Batch: a Step has its own");
  }
  const Array inputs = Array::input("x", x);
  const Array taps = Array::input("weight", weight);
  const Array rows = Array::output("state", state);
  const Array read_rows = Array::table("reads", reads);
  const Array written_rows = Array::indices("writes", writes);
  const ConstView view = inputs.view();
  const Array result = out.is_none() ? Array::empty(inputs.framework(), view.dtype,
                                                    std::span(view.shape).first(view.rank))
                                     : Array::output("out", out);

  const ConvolutionOptions options{.residual = residual, .zero_start = zero_start};
  if (is_step) {
    const Step& assigned = nb::cast<const Step&>(step);
    const WithoutGil unlocked;
    convolve(view, taps.view(), assigned, rows.writable_view(), result.writable_view(), options);
  } else {
    const Batch batch = nb::cast<const PyBatch&>(step).view();
    const WithoutGil unlocked;
    convolve(view, taps.view(), batch,
             {rows.writable_view(), read_rows.view(), written_rows.view()}, result.writable_view(),
             options);
  }
  return result.object();
}

}  // namespace

void bind_convolution(nb::module_& module) {
  module.def("convolve", &convolve_arrays, "x"_a, "weight"_a, "step"_a, "state"_a = nb::none(),
             nb::kw_only(), "reads"_a = nb::none(), "writes"_a = nb::none(), "residual"_a = false,
             "zero_start"_a = false, "out"_a = nb::none(),
             "The depthwise causal convolution of x [tokens, channels] with weight [width, "
             "channels].\n\n"
             "The last tap multiplies the current token. `state` [rows, channels] holds earlier\n"
             "inputs, in the rows that a `Step` names. With a `Batch` instead, `reads`\n"
             "[requests, width - 1] and `writes` [tokens] name them. `residual` adds x, and\n"
             "`zero_start` makes the sum 0 at a sequence's first width - 1 positions.");
}

}  // namespace splitfuse::python
