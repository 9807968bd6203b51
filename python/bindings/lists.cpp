#include "lists.hpp"

#include <array>
#include <vector>

#include "frameworks.hpp"

namespace splitfuse::python {
namespace {

/// A snapshot, since converting an item may run code that changes the list.
nb::tuple items_of(const char* name, nb::handle list) {
  if (!is_list(list)) {
    fail<TypeError>("{} has {!r:.60} where it must have a list or an array", name, list);
  }
  return nb::tuple(list);
}

float to_number(const char* name, nb::handle value) {
  float number = 0;
  if (!nb::try_cast(value, number)) {
    fail<TypeError>("{} has {!r:.60} where it must have a number", name, value);
  }
  return number;
}

template <Element T>
T* data_of(nb::handle array) {
  return reinterpret_cast<T*>(memory_of("a list", array, Framework::kNumPy).view.data);
}

template <Element T>
using Convert = T (*)(const char* name, nb::handle value);

template <Element T>
nb::object from_items(const char* name, const nb::tuple& items, Convert<T> convert) {
  nb::object array =
      allocate(Framework::kNumPy, kDTypeOf<T>, std::array{static_cast<int64_t>(items.size())});
  T* next = data_of<T>(array);
  for (const nb::handle item : items) *next++ = convert(name, item);
  return array;
}

/// Without `padding`, rows must have one length.
template <Element T>
nb::object from_rows(const char* name, const nb::tuple& lists, Convert<T> convert,
                     std::optional<T> padding) {
  std::vector<nb::tuple> rows;
  size_t width = 0;
  for (const nb::handle list : lists) {
    width = std::max(width, rows.emplace_back(items_of(name, list)).size());
  }
  nb::object array =
      allocate(Framework::kNumPy, kDTypeOf<T>,
               std::array{static_cast<int64_t>(rows.size()), static_cast<int64_t>(width)});
  T* next = data_of<T>(array);
  for (const nb::tuple& row : rows) {
    if (!padding && row.size() != width) {
      fail("{} has rows of {} and {} items, but must have one length", name, row.size(), width);
    }
    for (const nb::handle item : row) *next++ = convert(name, item);
    next = std::fill_n(next, width - row.size(), padding.value_or(T{}));
  }
  return array;
}

}  // namespace

int64_t to_integer(const char* name, nb::handle value) {
  const nb::object integer = nb::steal(PyNumber_Index(value.ptr()));
  if (!integer || PyBool_Check(value.ptr())) {
    PyErr_Clear();
    fail<TypeError>("{} has {!r:.60} where it must have an integer", name, value);
  }
  int64_t result = 0;
  if (!nb::try_cast(integer, result)) fail("{} has {}, which does not fit 64 bits", name, integer);
  return result;
}

bool to_flag(const char* name, nb::handle value) {
  if (!is_list(value)) {
    if (value.equal(nb::bool_(true))) return true;
    if (value.equal(nb::bool_(false))) return false;
  }
  fail<TypeError>("{} has {!r:.60} where it must have a bool", name, value);
}

bool is_list(nb::handle object) {
  PyObject* pointer = object.ptr();
  if (PyList_Check(pointer) || PyTuple_Check(pointer)) return true;
  if (framework_of(object)) return nb::cast<int>(object.attr("ndim")) > 0;
  return PySequence_Check(pointer) != 0 && !PyUnicode_Check(pointer) && !PyBytes_Check(pointer);
}

nb::object indices_from_list(const char* name, nb::handle list) {
  return from_items<int64_t>(name, items_of(name, list), to_integer);
}

nb::object table_from_lists(const char* name, nb::handle rows) {
  return from_rows<int64_t>(name, items_of(name, rows), to_integer, -1);
}

nb::object flags_from_list(const char* name, nb::handle list) {
  return from_items<bool>(name, items_of(name, list), to_flag);
}

nb::object numbers_from_lists(const char* name, nb::handle numbers) {
  const nb::tuple items = is_list(numbers) ? nb::tuple(numbers) : nb::make_tuple(numbers);
  if (items.empty() || !is_list(items[0])) return from_items<float>(name, items, to_number);
  return from_rows<float>(name, items, to_number, std::nullopt);
}

}  // namespace splitfuse::python
