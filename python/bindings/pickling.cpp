#include "pickling.hpp"

#include <cstring>
#include <memory>

#include "cache/file.hpp"
#include "core/buffer.hpp"
#include "format/format.hpp"

namespace splitfuse::python {
namespace {

/// (version, whether it gives tensors, the bytes of a file)
constexpr int kFileStateVersion = 2;

class BytesSink final : public Sink {
 public:
  void reserve(int64_t num_bytes) override {
    bytes_ = nb::steal(PyBytes_FromStringAndSize(nullptr, num_bytes));
    if (!bytes_.is_valid()) throw nb::python_error();
  }
  void write(int64_t offset, Bytes bytes) override {
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(PyBytes_AsString(bytes_.ptr())) + offset);
  }
  [[nodiscard]] const nb::object& bytes() const { return bytes_; }

 private:
  nb::object bytes_;
};

/// The memory of a cache from a state of version 1, whose arrays are (shape, bytes) or None.
class Arrays {
 public:
  View restore(nb::handle state, DType dtype) {
    if (state.is_none()) return {};
    const auto shape = nb::cast<std::vector<int64_t>>(state[0]);
    const auto bytes = nb::cast<nb::bytes>(state[1]);
    in_range("the rank of an array", std::ssize(shape), 2, 4);
    const auto size = static_cast<int64_t>(bytes.size());
    const View view = dense_view(blocks_.emplace_back(map_zeroed(size)).get(), dtype, shape);
    if (const int64_t count = view.shape[0] * view.strides[0]; count * size_of(dtype) != size) {
      fail("the pickled cache is damaged: {} bytes are not {} elements", size, count);
    }
    std::memcpy(view.data, bytes.data(), size);
    return view;
  }

  Quantization restore_scales(nb::handle state) {
    return {restore(state[0], DType::kFloat32), restore(state[1], DType::kFloat32)};
  }

 private:
  std::vector<std::shared_ptr<std::byte>> blocks_;
};

/// The cache, and whether it gives tensors.
std::pair<KVCache, bool> from_first_version(const nb::tuple& state) {
  require_known_version(state);
  using Object = nb::object;
  const auto [version, type, value_type, gives_tensors, packed, value_dim, keys, rope, values,
              key_scales, value_scales] =
      nb::cast<std::tuple<int, std::string_view, std::string_view, bool, bool, int64_t, Object,
                          Object, Object, Object, Object>>(state);
  const auto arrays = std::make_shared<Arrays>();
  const Format& format = find_format("dtype", type);
  const auto rows = [&, is_packed = packed](nb::handle array, DType element) {
    const View view = arrays->restore(array, element);
    return view && is_packed ? without_page_axis(view) : view;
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
       .value_dtype = value_type});
  return {std::move(cache), gives_tensors};
}

std::pair<KVCache, bool> from_state(const nb::tuple& state) {
  if (state.empty() || !state[0].equal(nb::int_(kFileStateVersion))) {
    return from_first_version(state);
  }
  const auto [version, gives_tensors, file] = nb::cast<std::tuple<int, bool, nb::bytes>>(state);
  const MemorySource source({static_cast<const std::byte*>(file.data()), file.size()});
  return {read_cache(source, "the pickled cache"), gives_tensors};
}

}  // namespace

nb::tuple state_of_cache(PyCache& cache) {
  BytesSink file;
  write_cache(cache.checked(), {}, file);
  return nb::make_tuple(kFileStateVersion, cache.framework() == Framework::kTorch, file.bytes());
}

void restore_cache(PyCache* self, const nb::tuple& state) {
  auto [cache, gives_tensors] = from_state(state);
  if (gives_tensors) nb::module_::import_("torch");
  new (self) PyCache(std::move(cache), {}, gives_tensors ? Framework::kTorch : Framework::kNumPy);
}

}  // namespace splitfuse::python
