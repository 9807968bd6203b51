#include "arrays.hpp"

#include "lists.hpp"

namespace splitfuse::python {
namespace {

Array array_or(nb::object (*from_list)(const char*, nb::handle), const char* name,
               nb::handle object) {
  if (object.is_none() || framework_of(object)) return Array::input(name, object);
  return Array::input(name, from_list(name, object));
}

}  // namespace

Array::Array(nb::handle array, Framework framework, const Memory& memory)
    : object_(nb::borrow(array)), framework_(framework), memory_(memory) {}

Array Array::given(const char* name, nb::handle array) {
  const std::optional<Framework> framework = framework_of(array);
  if (!framework) {
    fail<TypeError>("{} is of type {}, but must be a NumPy array or a torch tensor", name,
                    nb::inst_name(array));
  }
  Array result(array, *framework, memory_of(name, array, *framework));
  if (!result) fail("{} has no axes, but must have 1 to 4", name);
  return result;
}

Array Array::output(const char* name, nb::handle array) {
  Array result = input(name, array);
  if (!result.writable()) fail("{} is read-only, but must be writable", name);
  if (result.framework() == Framework::kTorch) mark_written(array);
  return result;
}

Array Array::indices(const char* name, nb::handle array_or_list) {
  return array_or(indices_from_list, name, array_or_list);
}

Array Array::table(const char* name, nb::handle array_or_lists) {
  return array_or(table_from_lists, name, array_or_lists);
}

Array Array::flags(const char* name, nb::handle array_or_list) {
  return array_or(flags_from_list, name, array_or_list);
}

Array Array::numbers(const char* name, nb::handle array_or_lists) {
  if (!array_or_lists.is_none() && framework_of(array_or_lists) && !is_list(array_or_lists)) {
    return input(name, array_or_lists.attr("reshape")(1));
  }
  return array_or(numbers_from_lists, name, array_or_lists);
}

Array Array::empty(Framework framework, DType dtype, std::span<const int64_t> shape,
                   Device device) {
  const nb::object array = allocate(framework, dtype, shape, device);
  return {array, framework, memory_of_new(array, framework, dtype, shape, device)};
}

Array Array::empty_like(const Array& like, DType dtype, std::span<const int64_t> shape) {
  const ConstView view = like.view();
  const bool is_alike =
      dtype == view.dtype && std::ranges::equal(shape, std::span(view.shape.data(), view.rank));
  const nb::object array = is_alike ? allocate_like(like.object(), view) : nb::object();
  if (!array) return empty(like.framework(), dtype, shape, like.device());
  return {array, like.framework(),
          memory_of_new(array, like.framework(), dtype, shape, like.device())};
}

Results::Results(const Array& like, int64_t width, nb::handle given_out, nb::handle given_lse,
                 nb::handle out_dtype, bool wants_lse)
    : out(Array::output("out", given_out)), lse(Array::output("lse", given_lse)) {
  ConstView model = like.view();
  model.shape[model.rank - 1] = width;
  const std::span<const int64_t> shape(model.shape.data(), model.rank);

  const DType dtype = out_dtype.is_none() ? model.dtype : to_dtype("out_dtype", out_dtype);
  if (!out) {
    out = Array::empty_like(like, dtype, shape);
  } else if (!out_dtype.is_none() && out.view().dtype != dtype) {
    fail<TypeError>("out_dtype is {}, but must be left out or be the type of out, {}",
                    to_string(dtype), to_string(out.view().dtype));
  }
  if (!lse && wants_lse) {
    lse = Array::empty_like(like, DType::kFloat32, shape.first(shape.size() - 1));
  }
}

}  // namespace splitfuse::python
