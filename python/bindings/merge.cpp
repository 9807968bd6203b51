#include "splitfuse/merge.hpp"

#include <vector>

#include "arrays.hpp"
#include "lists.hpp"

namespace splitfuse::python {
namespace {

using PartsArg =
    Annotated<"collections.abc.Sequence[splitfuse._types.ArrayT] | splitfuse._types.ArrayT">;

/// A list of arrays, or one array whose first axis counts the parts.
struct Parts {
  Parts(const char* name, nb::handle parts) {
    if (!is_list(parts)) {
      fail<TypeError>("{} is of type {}, but must be a list of arrays", name, nb::inst_name(parts));
    }
    for (const nb::handle part : parts) {
      if (part.is_none()) fail<TypeError>("{} has None where it must have an array", name);
      views.push_back(arrays.emplace_back(Array::input(name, part)).view());
    }
    if (arrays.empty()) fail("{} is empty, but must have at least one part", name);
  }

  std::vector<Array> arrays;
  std::vector<ConstView> views;
};

nb::typed<nb::tuple, SameArray, SameArray> merge_parts(const PartsArg& outs, const PartsArg& lses,
                                                       const SameArray& out, const SameArray& lse,
                                                       const DTypeArg& out_dtype) {
  const Operation operation("splitfuse.merge");
  const Parts out_parts("outs", outs);
  const Parts lse_parts("lses", lses);
  const ConstView& first = out_parts.views.front();
  const Results results(out_parts.arrays.front(), first.shape[first.rank - 1], out, lse, out_dtype,
                        true);
  {
    const OnCurrentStream stream(first.device);
    const WithoutGil unlocked;
    merge(out_parts.views, lse_parts.views, results.out.writable_view(),
          results.lse.writable_view());
  }
  return nb::make_tuple(results.out.object(), results.lse.object());
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge", &merge_parts, "outs"_a, "lses"_a, nb::kw_only(), "out"_a = nb::none(),
             "lse"_a = nb::none(), "out_dtype"_a = nb::none(),
             "Joins partial results over disjoint keys into the (output, LSE) over all of them.\n\n"
             "A part whose LSE is -inf is empty, and its output is never read.");
}

}  // namespace splitfuse::python
