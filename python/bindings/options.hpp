#pragma once

// The keywords that planning and running take, for every function that does either.

#include <optional>

#include "arrays.hpp"
#include "splitfuse/options.hpp"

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
  Array alibi_slopes;
  Array sink_keys;
  Array sink_values;
  Array sink_logits;
  Array mask;
  Array bias;
  Array q_rope;
  Array new_keys;
  Array new_values;
  nb::handle out;
  nb::handle lse;
  nb::handle out_dtype;
  bool return_lse;

  /// Calls attend(out, options) without the GIL, and returns what the caller asked for.
  template <class Attend>
  nb::object run(const Array& q, int64_t value_dim, const Attend& attend) const {
    const Results results(q, value_dim, out, lse, out_dtype, return_lse);
    {
      const WithoutGil unlocked;
      attend(results.out.writable_view(), options(results.lse.writable_view()));
    }
    if (return_lse) return nb::make_tuple(results.out.object(), results.lse.object());
    return results.out.object();
  }

  [[nodiscard]] RunOptions options(const View& lse_view) const;
};

/// Binds function(keywords, leading...). In Python the keywords of `Plan.run` follow the leading
/// arguments, which `annotations` name; they must include `nb::kw_only`.
/// The stub gets one overload for each value of `return_lse`.
template <class Scope, class... Leading, class... Annotations>
void def_with_run_keywords(Scope& scope, const char* name,
                           nb::object (*function)(const RunKeywords&, Leading...),
                           const Annotations&... annotations) {
  scope.def(
      name,
      [function](Leading... leading, std::optional<float> scale, std::optional<float> softcap,
                 const NumbersArg& alibi_slopes, const ArrayArg& sink_keys,
                 const ArrayArg& sink_values, const NumbersArg& sink_logits, const ArrayArg& mask,
                 const ArrayArg& bias, const ArrayArg& q_rope, const ArrayArg& new_keys,
                 const ArrayArg& new_values, const SameArray& out, const SameArray& lse,
                 const DTypeArg& out_dtype, bool return_lse) -> SameArray {
        return function({.scale = scale,
                         .softcap = softcap,
                         .alibi_slopes = Array::numbers("alibi_slopes", alibi_slopes),
                         .sink_keys = Array::input("sink_keys", sink_keys),
                         .sink_values = Array::input("sink_values", sink_values),
                         .sink_logits = Array::numbers("sink_logits", sink_logits),
                         .mask = Array::input("mask", mask),
                         .bias = Array::input("bias", bias),
                         .q_rope = Array::input("q_rope", q_rope),
                         .new_keys = Array::input("new_keys", new_keys),
                         .new_values = Array::input("new_values", new_values),
                         .out = out,
                         .lse = lse,
                         .out_dtype = out_dtype,
                         .return_lse = return_lse},
                        leading...);
      },
      annotations..., "scale"_a = nb::none(), "softcap"_a = nb::none(),
      "alibi_slopes"_a = nb::none(), "sink_keys"_a = nb::none(), "sink_values"_a = nb::none(),
      "sink_logits"_a = nb::none(), "mask"_a = nb::none(), "bias"_a = nb::none(),
      "q_rope"_a = nb::none(), "new_keys"_a = nb::none(), "new_values"_a = nb::none(),
      "out"_a = nb::none(), "lse"_a = nb::none(), "out_dtype"_a = nb::none(),
      "return_lse"_a = false);
}

}  // namespace splitfuse::python
