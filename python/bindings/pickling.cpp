#include "pickling.hpp"

#include <cstring>
#include <memory>

#include "cache/storage.hpp"
#include "core/arithmetic.hpp"
#include "core/buffer.hpp"

namespace splitfuse::python {
namespace {

/// (shape, row-major bytes) of [pages, heads, page_size] and an optional last axis, or None.
nb::object state_of_rows(const ConstView& view) {
  if (!view) return nb::none();
  const int64_t element = size_of(view.dtype);
  const int64_t row_bytes = (view.rank == 4 ? view.shape[3] : 1) * element;
  const auto [pages, heads, page_size, unused] = view.shape;
  const nb::object bytes = nb::steal(PyBytes_FromStringAndSize(
      nullptr, checked_product("the cache", {pages, heads, page_size, row_bytes})));
  if (!bytes.is_valid()) throw nb::python_error();
  char* target = PyBytes_AsString(bytes.ptr());
  for (int64_t row = 0; row < pages * heads * page_size; ++row, target += row_bytes) {
    const int64_t offset = row / page_size / heads * view.strides[0] +
                           row / page_size % heads * view.strides[1] +
                           row % page_size * view.strides[2];
    std::memcpy(target, view.data + offset * element, row_bytes);
  }
  return nb::make_tuple(std::vector(view.shape.begin(), view.shape.begin() + view.rank), bytes);
}

/// The same of [heads, dim].
nb::object state_of_numbers(const std::vector<float>& numbers, int64_t heads, int64_t dim) {
  if (numbers.empty()) return nb::none();
  return nb::make_tuple(std::vector{heads, dim},
                        nb::bytes(numbers.data(), heads * dim * sizeof(float)));
}

/// (scale, offset) of the keys or the values.
nb::tuple state_of_scales(const ConstView& dynamic, const ChannelScales& channels, int64_t heads,
                          int64_t dim) {
  if (channels.scale.empty()) return nb::make_tuple(state_of_rows(dynamic), nb::none());
  return nb::make_tuple(state_of_numbers(channels.scale, heads, dim),
                        state_of_numbers(channels.offset, heads, dim));
}

/// The memory of a restored cache.
class Arrays {
 public:
  View restore(nb::handle state, DType dtype) {
    if (state.is_none()) return {};
    const auto shape = nb::cast<std::vector<int64_t>>(state[0]);
    const auto bytes = nb::cast<nb::bytes>(state[1]);
    View view(nullptr, dtype, {});
    view.rank = static_cast<int>(in_range("the rank of an array", std::ssize(shape), 2, 4));
    int64_t size = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = size;
      size = checked_product("the cache", {size, shape[axis]});
    }
    if (size * size_of(dtype) != static_cast<int64_t>(bytes.size())) {
      fail("the pickled cache is damaged: {} bytes are not {} elements", bytes.size(), size);
    }
    view.data = blocks_.emplace_back(map_zeroed(size * size_of(dtype))).get();
    std::memcpy(view.data, bytes.data(), bytes.size());
    return view;
  }

  Quantization restore_scales(nb::handle state) {
    return {restore(state[0], DType::kFloat32), restore(state[1], DType::kFloat32)};
  }

 private:
  std::vector<std::shared_ptr<std::byte>> blocks_;
};

View without_page_axis(View view) {
  if (!view) return view;
  return {view.data,
          view.dtype,
          {view.shape[1], view.shape[2], view.shape[3]},
          {view.strides[1], view.strides[2], view.strides[3]}};
}

}  // namespace

nb::tuple state_of_cache(PyCache& cache) {
  const CacheStorage& pages = storage_of(cache.checked());
  const auto& sizes = pages.geometry;
  const bool shares_scale =
      pages.arrays.values_in_keys && pages.value_scale.data == pages.key_scale.data;
  return nb::make_tuple(
      kStateVersion, cache.dtype(), cache.value_dtype(), cache.framework() == Framework::kTorch,
      sizes.packed, sizes.value_dim, state_of_rows(pages.keys), state_of_rows(pages.rope),
      state_of_rows(pages.arrays.values_in_keys ? ConstView() : pages.values),
      state_of_scales(pages.key_scale, pages.key_channels, sizes.num_kv_heads, sizes.head_dim),
      state_of_scales(shares_scale ? ConstView() : pages.value_scale, pages.value_channels,
                      sizes.num_kv_heads, sizes.value_dim),
      pages.basis.rotates, state_of_numbers(pages.key_center, sizes.num_kv_heads, sizes.head_dim));
}

void restore_cache(PyCache* self, const nb::tuple& state) {
  require_known_version(state);
  using Object = nb::object;
  constexpr size_t kFirstSize = 11;  // Before there was a rotation and a centre.
  const nb::tuple whole =
      state.size() == kFirstSize ? nb::tuple(state + nb::make_tuple(false, nb::none())) : state;
  const auto [version, type, value_type, gives_tensors, packed, value_dim, keys, rope, values,
              key_scales, value_scales, rotate, center] =
      nb::cast<std::tuple<int, std::string_view, std::string_view, bool, bool, int64_t, Object,
                          Object, Object, Object, Object, bool, Object>>(whole);
  if (gives_tensors) nb::module_::import_("torch");
  const auto arrays = std::make_shared<Arrays>();
  const Format& format = find_format("dtype", type);
  const auto rows = [&, is_packed = packed](nb::handle array, DType element) {
    const View view = arrays->restore(array, element);
    return is_packed ? without_page_axis(view) : view;
  };
  const View key_rows = rows(keys, format.element);
  KVCache cache = KVCache::wrap(
      key_rows,
      values.is_none() ? key_rows.slice(key_rows.rank - 1, 0, format.elements_of(value_dim))
                       : rows(values, find_format("value_dtype", value_type).element),
      {.key_rope = rows(rope, format.element),
       .key_quantization = arrays->restore_scales(key_scales),
       .value_quantization = arrays->restore_scales(value_scales),
       .owner = arrays,
       .dtype = type,
       .value_dtype = value_type,
       .rotate = rotate,
       .key_center = arrays->restore(center, DType::kFloat32)});
  new (self) PyCache(std::move(cache), {}, gives_tensors ? Framework::kTorch : Framework::kNumPy);
}

}  // namespace splitfuse::python
