#pragma once

// What the functions that take a path share.

#include <string>
#include <system_error>

#include "common.hpp"

namespace splitfuse::python {

using PathArg = Annotated<"splitfuse._types.Path">;

/// Calls `use` with the bytes of `path`. Raises the OSError that `open` would, and copes with a
/// message whose path is no UTF-8.
template <class Use>
auto with_path(nb::handle path, const Use& use) {
  const nb::module_ os = nb::module_::import_("os");
  const nb::object name = os.attr("fspath")(path);
  const auto encoded = nb::cast<nb::bytes>(os.attr("fsencode")(name));
  try {
    return use(std::string(encoded.c_str(), encoded.size()));
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, name.ptr());
  } catch (const TypeError&) {
    throw;
  } catch (const Error& error) {
    PyErr_SetObject(PyExc_ValueError, os.attr("fsdecode")(nb::bytes(error.what())).ptr());
  }
  throw nb::python_error();
}

}  // namespace splitfuse::python
