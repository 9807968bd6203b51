#pragma once

// The keywords that planning and running take, for every function that does either.

#include <optional>

#include "arrays.hpp"
#include "plan/run_arrays.hpp"

namespace splitfuse::python {

using CausalArg = Annotated<"splitfuse._types.Causal">;
using WindowArg = Annotated<"splitfuse._types.Window">;

/// One bool, or one for each request.
class CausalFlags {
 public:
  explicit CausalFlags(nb::handle causal);
  [[nodiscard]] Causal view() const { return each_ ? Causal(each_.view()) : Causal(all_); }

 private:
  bool all_ = true;
  Array each_;
};

/// None, a size, or (left, right) with None for an open side.
Window to_window(nb::handle window);

/// What `def_with_run_keywords` hands to its function.
struct RunKeywords {
  std::optional<float> scale;
  std::optional<float> softcap;
  std::array<Array, kRunArrays.size()> arrays;
  int64_t selected_block;
  float skip_mass;
  Products products;
  nb::handle out;
  nb::handle lse;
  nb::handle out_dtype;
  bool return_lse;

  /// Calls attend(out, options) without the GIL, and returns what the caller asked for.
  template <class Attend>
  nb::object run(const Array& q, int64_t value_dim, const Attend& attend) const {
    const Results results(q, value_dim, out, lse, out_dtype, return_lse);
    {
      const OnCurrentStream stream(q.device());
      const WithoutGil unlocked;
      attend(results.out.writable_view(), options(results.lse.writable_view()));
    }
    if (return_lse) return nb::make_tuple(results.out.object(), results.lse.object());
    return results.out.object();
  }

  [[nodiscard]] RunOptions options(const View& lse_view) const;
};

/// Numbers for each head may be a list.
template <size_t kIndex>
using RunArrayArg =
    std::conditional_t<kRunArrays[kIndex].axes == RunArray::kPerHead, NumbersArg, ArrayArg>;
inline Array to_array(const char* name, const NumbersArg& given) {
  return Array::numbers(name, given);
}
inline Array to_array(const char* name, const ArrayArg& given) { return Array::input(name, given); }

template <size_t... kIndex, class Scope, class... Leading, class... Annotations>
void def_with_run_arrays(std::index_sequence<kIndex...> /*arrays*/, Scope& scope, const char* name,
                         nb::object (*function)(const RunKeywords&, Leading...),
                         const Annotations&... annotations) {
  scope.def(
      name,
      [function](Leading... leading, std::optional<float> scale, std::optional<float> softcap,
                 const RunArrayArg<kIndex>&... arrays, int64_t selected_block, float skip_mass,
                 std::string_view products, const SameArray& out, const SameArray& lse,
                 const DTypeArg& out_dtype, bool return_lse) -> SameArray {
        return function({scale,
                         softcap,
                         {to_array(kRunArrays[kIndex].name, arrays)...},
                         selected_block,
                         skip_mass,
                         parse_products(products),
                         out,
                         lse,
                         out_dtype,
                         return_lse},
                        leading...);
      },
      annotations..., "scale"_a = nb::none(), "softcap"_a = nb::none(),
      (nb::arg(kRunArrays[kIndex].name) = nb::none())..., "selected_block"_a = 1,
      "skip_mass"_a = 0.0, "products"_a = "exact", "out"_a = nb::none(), "lse"_a = nb::none(),
      "out_dtype"_a = nb::none(), "return_lse"_a = false);
}

/// Takes (scope, name, function, annotations...), and binds function(keywords, leading...). In
/// Python the keywords of `Plan.run` follow the leading arguments, which `annotations` name; they
/// must include `nb::kw_only`. The stub gets one overload for each value of `return_lse`.
template <class... Arguments>
void def_with_run_keywords(Arguments&&... arguments) {
  def_with_run_arrays(std::make_index_sequence<kRunArrays.size()>(), arguments...);
}

}  // namespace splitfuse::python
