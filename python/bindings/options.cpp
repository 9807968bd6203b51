#include "options.hpp"

#include "lists.hpp"

namespace splitfuse::python {

CausalFlags::CausalFlags(nb::handle causal) {
  if (is_list(causal)) {
    each_ = Array::flags("causal", causal);
  } else {
    all_ = to_flag("causal", causal);
  }
}

Window to_window(nb::handle window) {
  if (window.is_none()) return {};
  if (!is_list(window)) return to_integer("window", window);
  const nb::tuple sides(window);
  if (sides.size() != 2) fail("window is {!r:.60}, but must be a size or (left, right)", window);
  const auto reach = [](nb::handle side) {
    return side.is_none() ? std::nullopt : std::optional(to_integer("window", side));
  };
  return {reach(sides[0]), reach(sides[1])};
}

RunOptions RunKeywords::options(const View& lse_view) const {
  RunOptions all{.scale = scale,
                 .softcap = softcap,
                 .lse = lse_view,
                 .selected_block = selected_block,
                 .skip_mass = skip_mass,
                 .products = products};
  for (size_t index = 0; index < arrays.size(); ++index)
    all.*kRunArrays[index].member = arrays[index].view();
  return all;
}

}  // namespace splitfuse::python
