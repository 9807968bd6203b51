#include "kv_cache.hpp"

#include <array>
#include <cstring>

#include "arrays.hpp"
#include "files.hpp"
#include "format/float8.hpp"
#include "pickling.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::python {
namespace {

/// The scale and offset of keys, or of values.
struct QuantizationArrays {
  Array scale;
  Array offset;

  [[nodiscard]] Quantization view() const { return {scale.view(), offset.view()}; }
  [[nodiscard]] bool is_dynamic() const { return scale.view().rank == 3; }
};

QuantizationArrays of_keys(nb::handle scale, nb::handle offset) {
  return {Array::numbers("key_scale", scale), Array::numbers("key_offset", offset)};
}

QuantizationArrays of_values(nb::handle scale, nb::handle offset) {
  return {Array::numbers("value_scale", scale), Array::numbers("value_offset", offset)};
}

int64_t to_value_dim(std::optional<int64_t> value_dim, int64_t head_dim) {
  return value_dim ? in_range("value_dim", *value_dim, 1, limits::kMaxHeadDim) : head_dim;
}

/// The name of an fp8 type of PyTorch or ml_dtypes, or else none.
std::string_view float8_name(nb::handle dtype) {
  const nb::str text(nb::getattr(dtype, "__name__", dtype));
  for (const std::string_view name : {kE4m3Format.name, kE5m2Format.name}) {
    if (std::string_view(text.c_str()).ends_with(name)) return name;
  }
  return {};
}

/// The name of any format, or a dtype. None gives no name.
std::string_view to_format(const char* name, nb::handle dtype) {
  if (dtype.is_none()) return {};
  if (nb::isinstance<nb::str>(dtype)) return nb::cast<std::string_view>(dtype);
  const std::string_view float8 = float8_name(dtype);
  return float8.empty() ? to_string(to_dtype(name, dtype)) : float8;
}

/// An array of rows to wrap. The library takes fp8, and the uint8 of a named format, as int8.
struct Rows {
  Rows(const char* name, nb::handle given, std::string_view named)
      : array(nb::borrow(given)), format(named) {
    const std::optional<Framework> framework = framework_of(given);
    if (!framework) return;
    const nb::object dtype = given.attr("dtype");
    if (nb::cast<int>(dtype.attr("itemsize")) != 1) return;
    const std::string_view float8 = float8_name(dtype);
    if (!float8.empty()) {
      if (!named.empty() && named != float8)
        fail<TypeError>("{} is {}, but the format is given as {}", name, float8, named);
      format = float8;
    } else if (named.empty() || find_format("dtype", named).encode == nullptr ||
               !std::string_view(nb::str(dtype).c_str()).ends_with("uint8")) {
      return;
    }
    const char* library = framework == Framework::kTorch ? "torch" : "numpy";
    array = given.attr("view")(nb::module_::import_(library).attr("int8"));
  }

  nb::object array;
  std::string_view format;
};

Layout to_layout(std::string_view layout) {
  if (layout == "HND") return Layout::kHND;
  if (layout == "NHD") return Layout::kNHD;
  fail("layout is {!r}, but must be 'HND' or 'NHD'", layout);
}

void construct(PyCache* self, int64_t num_pages, int64_t page_size, int64_t num_kv_heads,
               int64_t head_dim, const DTypeArg& dtype, std::optional<int64_t> value_dim,
               bool values_in_keys, const NumbersArg& key_scale, const NumbersArg& value_scale,
               const NumbersArg& key_offset, const NumbersArg& value_offset,
               const DTypeArg& value_dtype, bool rotate, const NumbersArg& key_center, bool sketch,
               const DeviceArg& device) {
  const Device place = to_device(device);
  if (!place.is_cpu() && has_cuda()) nb::module_::import_("torch");  // For what `read` returns.
  const OnCurrentStream stream(place);
  const Array center = Array::numbers("key_center", key_center);
  const QuantizationArrays key_arrays = of_keys(key_scale, key_offset);
  const QuantizationArrays value_arrays = of_values(value_scale, value_offset);
  new (self)
      PyCache(KVCache(num_pages, page_size, num_kv_heads, head_dim, to_format("dtype", dtype),
                      {.value_dim = to_value_dim(value_dim, head_dim),
                       .values_in_keys = values_in_keys,
                       .key_quantization = key_arrays.view(),
                       .value_quantization = value_arrays.view(),
                       .value_dtype = to_format("value_dtype", value_dtype),
                       .rotate = rotate,
                       .key_center = center.view(),
                       .sketch = sketch,
                       .device = place}),
              {}, place.is_cpu() ? Framework::kNumPy : Framework::kTorch);
}

PyCache wrap(const ArrayArg& keys, const ArrayArg& values, std::string_view layout,
             const ArrayArg& key_rope, const NumbersArg& key_scale, const NumbersArg& value_scale,
             const NumbersArg& key_offset, const NumbersArg& value_offset, const DTypeArg& dtype,
             const DTypeArg& value_dtype, bool rotate, const NumbersArg& key_center,
             const ArrayArg& sketch) {
  std::vector<Anchor> anchors;
  bool read_only = false;
  const auto share = [&](const char* name, nb::handle object) {
    Array array = Array::input(name, object);
    if (array) anchors.push_back(array.anchor(name));
    read_only = read_only || !array.writable();
    return array;
  };

  const Rows key_rows("keys", keys, to_format("dtype", dtype));
  const Rows value_rows("values", values,
                        to_format("value_dtype", value_dtype.is_none() ? dtype : value_dtype));
  const Array key_array = share("keys", key_rows.array);
  const Array value_array = share("values", value_rows.array);
  const Array rope_array = share("key_rope", Rows("key_rope", key_rope, key_rows.format).array);
  const Array center = Array::numbers("key_center", key_center);
  const Array sketch_array = share("sketch", Rows("sketch", sketch, "int4").array);
  // An fp8 array names its own format, and not that of the other.
  const std::string_view value_format = value_rows.format.empty() && !key_rows.format.empty()
                                            ? to_string(value_array.view().dtype)
                                            : value_rows.format;
  const QuantizationArrays key_arrays = of_keys(key_scale, key_offset);
  const QuantizationArrays value_arrays = of_values(value_scale, value_offset);
  if (key_arrays.is_dynamic()) share("key_scale", key_scale);
  if (value_arrays.is_dynamic()) share("value_scale", value_scale);

  const OnCurrentStream stream(key_array.device());  // For the self-check.
  KVCache cache = KVCache::wrap(key_array.writable_view(), value_array.writable_view(),
                                {.layout = to_layout(layout),
                                 .key_rope = rope_array.view(),
                                 .key_quantization = key_arrays.view(),
                                 .value_quantization = value_arrays.view(),
                                 .read_only = read_only,
                                 .dtype = key_rows.format,
                                 .value_dtype = value_format,
                                 .rotate = rotate,
                                 .key_center = center.view(),
                                 .sketch = sketch_array.view()});
  return PyCache(std::move(cache), std::move(anchors), key_array.framework());
}

void write(PyCache& self, const ArrayArg& k, const ArrayArg& v, const IndicesArg& slots,
           const ArrayArg& k_rope) {
  const Operation operation("splitfuse.KVCache.write");
  const Array keys = Array::input("k", k);
  const Array values = Array::input("v", v);
  const Array targets = Array::indices("slots", slots);
  const Array rope = Array::input("k_rope", k_rope);
  KVCache& cache = self.written();
  const OnCurrentStream stream(cache.device());
  const WithoutGil unlocked;
  cache.write(keys.view(), values.view(), targets.view(), rope.view());
}

nb::typed<nb::tuple, ArrayArg, ArrayArg> read(PyCache& self, const IndicesArg& slots,
                                              const DTypeArg& dtype) {
  const Operation operation("splitfuse.KVCache.read");
  const Array sources = Array::indices("slots", slots);
  const Framework framework =
      sources.framework() == Framework::kTorch ? Framework::kTorch : self.framework();
  const CacheGeometry& geometry = self.geometry();
  const auto rows_of = [&, type = to_dtype("dtype", dtype)](int64_t width) {
    return Array::empty(framework, type,
                        std::array{sources.view().shape[0], geometry.num_kv_heads, width},
                        self.device());
  };
  const Array keys = rows_of(geometry.head_dim);
  const Array values = rows_of(geometry.value_dim);
  const KVCache& cache = self.checked();
  {
    const OnCurrentStream stream(cache.device());
    const WithoutGil unlocked;
    cache.read(sources.view(), keys.writable_view(), values.writable_view());
  }
  return nb::make_tuple(keys.object(), values.object());
}

template <void (KVCache::*kCopy)(const ConstView&, const ConstView&)>
void copy(PyCache& self, const IndicesArg& sources, const IndicesArg& targets) {
  const Operation operation("splitfuse.KVCache.copy");
  const Array from = Array::indices("sources", sources);
  const Array to = Array::indices("targets", targets);
  KVCache& cache = self.written();
  const OnCurrentStream stream(cache.device());
  const WithoutGil unlocked;
  (cache.*kCopy)(from.view(), to.view());
}

void save(PyCache& self, const PathArg& path, const IndicesArg& pages) {
  const Operation operation("splitfuse.KVCache.save");
  const Array listed = Array::indices("pages", pages);
  with_path(path, [&](const std::string& name) {
    const KVCache& cache = self.checked();
    const WithoutGil unlocked;
    cache.save(name, listed.view());
  });
}

PyCache load(const PathArg& path) {
  return with_path(path, [](const std::string& name) {
    const WithoutGil unlocked;
    return PyCache(KVCache::load(name));
  });
}

Annotated<"splitfuse._types.Array | None"> key_center_of(PyCache& self) {
  const ConstView center = self.checked().key_center();
  if (!center) return nb::none();
  const Array copy =
      Array::empty(self.framework(), DType::kFloat32, std::span(center.shape).first(2));
  std::memcpy(copy.writable_view().data, center.data,
              center.shape[0] * center.shape[1] * sizeof(float));
  return copy.object();
}

template <int64_t CacheGeometry::*kSize>
int64_t size(const PyCache& cache) {
  return cache.geometry().*kSize;
}

nb::str describe(const CacheGeometry& geometry) {
  return nb::str("num_pages={}, page_size={}, num_kv_heads={}, head_dim={}, value_dim={}")
      .format(geometry.num_pages, geometry.page_size, geometry.num_kv_heads, geometry.head_dim,
              geometry.value_dim);
}

void bind_geometry(nb::module_& module) {
  nb::class_<CacheGeometry> type(module, "CacheGeometry",
                                 "All that a plan needs to know about a cache.");
  def_pickle(type, [](CacheGeometry& self) {
    return std::tie(self.num_pages, self.page_size, self.num_kv_heads, self.head_dim,
                    self.value_dim, self.packed);
  });
  type.def(
          "__init__",
          [](CacheGeometry* self, int64_t num_pages, int64_t page_size, int64_t num_kv_heads,
             int64_t head_dim, std::optional<int64_t> value_dim, bool packed) {
            new (self) CacheGeometry{
                num_pages, page_size, num_kv_heads, head_dim, to_value_dim(value_dim, head_dim),
                packed};
          },
          "num_pages"_a, "page_size"_a, "num_kv_heads"_a, "head_dim"_a, "value_dim"_a = nb::none(),
          nb::kw_only(), "packed"_a = false)
      .def_ro("num_pages", &CacheGeometry::num_pages)
      .def_ro("page_size", &CacheGeometry::page_size)
      .def_ro("num_kv_heads", &CacheGeometry::num_kv_heads)
      .def_ro("head_dim", &CacheGeometry::head_dim)
      .def_ro("value_dim", &CacheGeometry::value_dim)
      .def_ro("packed", &CacheGeometry::packed,
              "Whether the cache wraps arrays without a page axis, which count as one page.")
      .def("__eq__", &equals<CacheGeometry>, "other"_a.none())
      .def("__hash__", [](const CacheGeometry& self) { return nb::hash(describe(self)); })
      .def("__repr__", [](const CacheGeometry& self) {
        return nb::str("CacheGeometry({}, packed={})").format(describe(self), self.packed);
      });
}

}  // namespace

void bind_kv_cache(nb::module_& module) {
  bind_geometry(module);
  module.def(
      "block_size",
      [](std::string_view dtype) {
        const Format& format = find_format("dtype", dtype);
        return std::tuple(format.block_channels, format.elements_of(format.block_channels));
      },
      "dtype"_a,
      "For `splitfuse.torch`: the channels of a format's block, and its elements in an array.");
  nb::class_<PyCache>(module, "KVCache",
                      "The keys and values of one layer, in pages.\n\n"
                      "Slot s is row s % page_size of page s // page_size.")
      .def("__init__", &construct, "num_pages"_a, "page_size"_a, "num_kv_heads"_a, "head_dim"_a,
           "dtype"_a, nb::kw_only(), "value_dim"_a = nb::none(), "values_in_keys"_a = false,
           "key_scale"_a = nb::none(), "value_scale"_a = nb::none(), "key_offset"_a = nb::none(),
           "value_offset"_a = nb::none(), "value_dtype"_a = nb::none(), "rotate"_a = false,
           "key_center"_a = nb::none(), "sketch"_a = false, "device"_a = "cpu",
           "Allocates zeroed pages of float32, bfloat16, float16, int8, int4, "
           "float8_e4m3fn,\nfloat8_e5m2, q8_0 or q4_0.\n\n"
           "Without static scales, an int8 cache keeps a scale per token and head.\n"
           "`rotate` and `key_center` [kv_heads, head_dim] protect a small format from outliers.\n"
           "`sketch` keeps a 4-bit copy of the keys, for `skip_mass`.")
      .def_static("wrap", &wrap, "keys"_a, "values"_a, "layout"_a = "HND", nb::kw_only(),
                  "key_rope"_a = nb::none(), "key_scale"_a = nb::none(),
                  "value_scale"_a = nb::none(), "key_offset"_a = nb::none(),
                  "value_offset"_a = nb::none(), "dtype"_a = nb::none(),
                  "value_dtype"_a = nb::none(), "rotate"_a = false, "key_center"_a = nb::none(),
                  "sketch"_a = nb::none(),
                  "Uses the caller's memory, and keeps it alive.\n\n"
                  "'HND' is [pages, heads, page_size, dim], and 'NHD' [pages, page_size, heads, "
                  "dim].\nArrays without the page axis make a packed cache.\n\nWith a `dtype` or "
                  "`value_dtype` such as int4 or q8_0, that array is int8 or uint8\nand holds each "
                  "row's bytes.")
      .def("write", &write, "k"_a, "v"_a.none(), "slots"_a, nb::kw_only(), "k_rope"_a = nb::none(),
           "Converts or quantises k and v [tokens, kv_heads, dim] into `slots`; -1 is skipped.")
      .def("read", &read, "slots"_a, nb::kw_only(), "dtype"_a = "float32",
           "The keys and values in `slots`: tensors if `slots` or the wrapped keys are.")
      .def("copy_pages", &copy<&KVCache::copy_pages>, "sources"_a, "targets"_a,
           "Copies whole pages, scales included, as if one pair after another.")
      .def("copy_slots", &copy<&KVCache::copy_slots>, "sources"_a, "targets"_a,
           "Copies single tokens, as if one pair after another.")
      .def("save", &save, "path"_a, "pages"_a = nb::none(),
           "Writes one safetensors file with all pages, or with `pages` in their order.\n\n"
           "`path` changes in one step, or not at all.")
      .def_static("load", &load, "path"_a,
                  "A cache that owns its pages, with the bits that `save` wrote.")
      .def_prop_ro("num_pages", &size<&CacheGeometry::num_pages>)
      .def_prop_ro("page_size", &size<&CacheGeometry::page_size>)
      .def_prop_ro("num_kv_heads", &size<&CacheGeometry::num_kv_heads>)
      .def_prop_ro("head_dim", &size<&CacheGeometry::head_dim>)
      .def_prop_ro("value_dim", &size<&CacheGeometry::value_dim>)
      .def_prop_ro("geometry", &PyCache::geometry, nb::rv_policy::copy)
      .def_prop_ro("device",
                   [](const PyCache& self) { return nb::str(to_string(self.device()).c_str()); })
      .def_prop_ro("dtype", [](const PyCache& self) { return self.dtype(); })
      .def_prop_ro("value_dtype", &PyCache::value_dtype)
      .def_prop_ro("rotate", [](PyCache& self) { return self.checked().is_rotated(); })
      .def_prop_ro("has_sketch", [](PyCache& self) { return self.checked().has_sketch(); })
      .def_prop_ro("key_center", &key_center_of, "A copy, or None.")
      .def_prop_ro("num_bytes", &PyCache::num_bytes,
                   "Bytes of keys, values, dynamic scales and the sketch.")
      .def("__getstate__", &state_of_cache)
      .def("__setstate__", &restore_cache, "state"_a)
      .def("__repr__", [](const PyCache& self) {
        const char* pattern = self.device().is_cpu() ? "KVCache({}, dtype={!r})"
                                                     : "KVCache({}, dtype={!r}, device={!r})";
        return nb::str(pattern).format(describe(self.geometry()), self.dtype(),
                                       to_string(self.device()).c_str());
      });
}

}  // namespace splitfuse::python
