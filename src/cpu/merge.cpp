#include <cstring>

#include "core/tasks.hpp"
#include "cpu/backend.hpp"
#include "cpu/merge_row.hpp"

namespace splitfuse::detail {

void CpuBackend::merge(std::span<const ConstView> outs, std::span<const ConstView> lses,
                       const View& out, const View& lse) const {
  const int64_t dim = last_size(out);
  int64_t num_rows = 1;
  for (int axis = 0; axis < out.rank - 1; ++axis) num_rows *= out.shape[axis];
  const Routines& code = routines();
  run_ranges(num_rows, std::ssize(outs) * dim * 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      View::Axes index{};
      for (int64_t axis = out.rank - 2, rest = row; axis >= 0; rest /= out.shape[axis--]) {
        index[axis] = rest % out.shape[axis];
      }
      const auto in = [&](const auto& view) { return row_of(view, index[0], index[1], index[2]); };
      const auto part = [&](int64_t number) {
        return PartialRow{
            in(outs[number]), outs[number].dtype, {load_float(in(lses[number]), DType::kFloat32)}};
      };
      const float merged = lse_of(merge_row(code, std::ssize(outs), part, dim, in(out), out.dtype));
      if (lse) std::memcpy(in(lse), &merged, sizeof(merged));
    }
  });
}

}  // namespace splitfuse::detail
