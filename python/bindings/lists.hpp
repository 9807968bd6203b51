#pragma once

// Python lists as new NumPy arrays. Anything with a length and items counts as a list.

#include <cstdint>

#include "common.hpp"

namespace splitfuse::python {

/// An int or anything that stands for one, but neither a bool nor a float.
int64_t to_integer(const char* name, nb::handle value);
/// Anything that equals True or False.
bool to_flag(const char* name, nb::handle value);

bool is_list(nb::handle object);

/// int64 [items].
nb::object indices_from_list(const char* name, nb::handle list);
/// int64 [rows, longest row]. Short rows end in -1, which is no page.
nb::object table_from_lists(const char* name, nb::handle rows);
/// bool [items].
nb::object flags_from_list(const char* name, nb::handle list);
/// float32 [1] from a number, [items] from a list, or [rows, items] from lists of one length.
nb::object numbers_from_lists(const char* name, nb::handle numbers);

}  // namespace splitfuse::python
