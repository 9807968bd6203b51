#include "splitfuse/merge.hpp"

#include <algorithm>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace splitfuse {
namespace {

/// `view` has the device and the first `rank` axes of `model`.
void require_axes(std::string_view name, const ConstView& view, const ConstView& model, int rank) {
  require_valid(name, view, model.device);
  require(view.rank == rank &&
              std::equal(view.shape.begin(), view.shape.begin() + rank, model.shape.begin()),
          "{} has shape {}, but must have {} of outs[0], {}", name, view,
          rank == model.rank ? "the shape" : "all axes but the last", model);
}

void check_out(std::string_view name, const ConstView& out, const ConstView& model) {
  require_axes(name, out, model, model.rank);
  require_float(name, out);
  require_rows(name, out);
}

void check_lse(std::string_view name, const ConstView& lse, const ConstView& model) {
  require_axes(name, lse, model, model.rank - 1);
  require_dtype(name, lse, DType::kFloat32);
}

/// A result is one of the parts, or lies apart from it.
void check_overlap(std::string_view name, const ConstView& result, std::string_view parts_name,
                   std::span<const ConstView> parts) {
  for (const ConstView& part : parts) {
    bool same = part.data == result.data && part.dtype == result.dtype && part.rank == result.rank;
    for (int axis = 0; same && axis < part.rank; ++axis) {
      same = part.shape[axis] == 1 || part.strides[axis] == result.strides[axis];
    }
    if (!same) require_apart(name, result, parts_name, part);
  }
}

}  // namespace

void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse) {
  require(!outs.empty() && outs.size() == lses.size(),
          "outs has {} parts and lses has {}, but they must have the same number, at least 1",
          outs.size(), lses.size());
  const ConstView& model = outs[0];
  require_valid("outs", model, model.device);
  require(model.rank >= 2, "outs has shape {}, but must be [..., dim] with a leading axis", model);
  const int64_t dim = last_size(model);
  require_range("the last axis of outs", dim, 1, limits::kMaxHeadDim);
  for (const ConstView& part : outs) check_out("outs", part, model);
  for (const ConstView& part : lses) check_lse("lses", part, model);
  check_out("out", out, model);
  if (lse) check_lse("lse", lse, model);
  for (const auto& [name, result] : {std::pair("out", out), std::pair("lse", lse)}) {
    require_writable(name, result);
    check_overlap(name, result, "outs", outs);
    check_overlap(name, result, "lses", lses);
  }
  require_apart("lse", lse, "out", out);
  const Backend& backend = out.device.is_cpu() ? CpuBackend::instance() : cuda_backend(out.device);
  if (!is_empty(out)) backend.merge(outs, lses, out, lse);
}

}  // namespace splitfuse
