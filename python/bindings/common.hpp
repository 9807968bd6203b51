#pragma once

// What every file of the bindings needs: errors, and the types that signatures show.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/require.hpp"

namespace splitfuse::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

/// Throws with a message in the syntax of Python's `str.format`. Needs the GIL.
template <class Exception = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* pattern, const Args&... args) {
  throw Exception(nb::str(pattern).format(args...).c_str());
}

inline int64_t in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    fail("{} is {}, but must be from {} to {}", name, value, least, most);
  }
  return value;
}

/// `__eq__`, which takes any object.
template <class T>
bool equals(const T& self, nb::handle other) {
  return nb::isinstance<T>(other) && self == nb::cast<T>(other);
}

template <size_t Size>
struct TypeName {
  constexpr TypeName(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size]{};
};

/// Python caches lookups only by interned names, and making a name anew costs more than the lookup.
/// Never released, as modules are not.
template <TypeName kName>
nb::handle interned() {
  static const nb::handle kInterned = PyUnicode_InternFromString(kName.text);
  return kInterned;
}

/// Both are for what every call needs.
template <TypeName kName>
nb::object attribute(nb::handle object) {
  return nb::getattr(object, interned<kName>());
}
/// `kUse` tells apart methods of one name.
template <TypeName kName, TypeName kUse = "">
nb::object call_method(nb::handle object) {
  // Python's way to a method costs more than the method, so the first one in C is kept.
  static nb::handle type;
  static PyCFunction function = nullptr;
  if (!object.type().is(type)) {
    const nb::object method = object.attr(interned<kName>());
    if (type || !PyCFunction_Check(method.ptr()) ||
        PyCFunction_GetFlags(method.ptr()) != METH_NOARGS ||
        PyCFunction_GetSelf(method.ptr()) != object.ptr())
      return method();
    function = PyCFunction_GetFunction(method.ptr());
    type = object.type().inc_ref();
  }
  PyObject* result = function(object.ptr(), nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Any object, shown as `kName` in signatures and the stub. The function checks it itself, which
/// lets the error name the argument.
template <TypeName kName>
class Annotated : public nb::object {
 public:
  using nb::object::object;
  Annotated() = default;
  Annotated(nb::object value) : nb::object(std::move(value)) {}

  // What nanobind looks for.
  static constexpr auto Name = nb::detail::const_name(kName.text);
  static bool check_(nb::handle /*value*/) { return true; }
};

using ArrayArg = Annotated<"splitfuse._types.Array">;
/// An argument, or a result, that sets or follows the kind of a function's results.
using SameArray = Annotated<"splitfuse._types.ArrayT">;
using IndicesArg = Annotated<"splitfuse._types.Indices">;
using TableArg = Annotated<"splitfuse._types.Table">;
using NumbersArg = Annotated<"splitfuse._types.Numbers">;
using DeviceArg = Annotated<"splitfuse._types.Device">;
using DTypeArg = Annotated<"splitfuse._types.DType">;

}  // namespace splitfuse::python
