// Which tensors and metadata stand for a cache. docs/cache-files.md lists them.

#include "cache/file.hpp"

#include <set>

#include "cache/storage.hpp"
#include "core/arithmetic.hpp"
#include "file/disk.hpp"
#include "file/tensor_file.hpp"

namespace splitfuse {
namespace {

constexpr FileKind kCacheFile{"splitfuse.KVCache", 1};
constexpr std::string_view kRotated = "hadamard";
constexpr std::string_view kUnrotated = "none";

std::string tensor_type_of(const Format& format) {
  constexpr std::pair<std::string_view, const char*> kTypes[] = {
      {"float32", "F32"}, {"bfloat16", "BF16"},         {"float16", "F16"},
      {"int8", "I8"},     {"float8_e4m3fn", "F8_E4M3"}, {"float8_e5m2", "F8_E5M2"}};
  for (const auto& [name, type] : kTypes) {
    if (format.name == name) return type;
  }
  return "U8";
}

// ---- Saving ----

/// Lists the tensors of a cache. They read its pages in place, when they are written.
class TensorList {
 public:
  TensorList(const CacheGeometry& geometry, const ConstView& pages)
      : num_pages_(geometry.num_pages), geometry_(geometry) {
    if (!pages) return;
    const Indices listed("pages", pages, "pages", {kAnySize});
    require(!geometry.packed, "pages is given, but a packed cache has none to choose from");
    require_range("the length of pages", listed.size(), 1, limits::kMaxPages);
    geometry_.num_pages = listed.size();
    for (int64_t index = 0; index < listed.size(); ++index) {
      listed_.push_back(listed.checked(index, 0, geometry.num_pages - 1));
    }
  }

  /// `view` is [pages, heads, page_size] and an optional last axis. Scales may be broadcast.
  void add_rows(const char* name, const ConstView& view, const PagedRows& rows) {
    if (!view) return;
    std::vector shape(view.shape.begin(), view.shape.begin() + view.rank);
    if (view.rank == 4 || shape[0] == num_pages_) shape[0] = geometry_.num_pages;
    const auto emit = [this, shape, &rows](const Append& append) {
      const int64_t run = rows.row_stride == rows.row_bytes ? shape[2] : 1;
      for (int64_t index = 0; index < shape[0] && shape[2] > 0; ++index) {
        const int64_t page = listed_.empty() ? index : listed_[index];
        for (int64_t head = 0; head < shape[1]; ++head) {
          for (int64_t row = 0; row < shape[2]; row += run) {
            append(Bytes(rows.at(page, head, row), run * rows.row_bytes));
          }
        }
      }
    };
    tensors_.push_back({{name, tensor_type_of(*rows.format), shape}, emit});
  }

  /// `numbers` is empty, or starts with [heads, dim].
  void add_channels(const char* name, std::span<const float> numbers, int64_t dim) {
    if (numbers.empty()) return;
    const Bytes bytes = std::as_bytes(numbers.first(geometry_.num_kv_heads * dim));
    tensors_.push_back({{name, "F32", {geometry_.num_kv_heads, dim}},
                        [bytes](const Append& append) { append(bytes); }});
  }

  /// That of the saved pages.
  [[nodiscard]] const CacheGeometry& geometry() const { return geometry_; }
  [[nodiscard]] const std::vector<OutgoingTensor>& tensors() const { return tensors_; }

 private:
  int64_t num_pages_;  ///< Of the whole cache.
  CacheGeometry geometry_;
  std::vector<int64_t> listed_;
  std::vector<OutgoingTensor> tensors_;
};

Metadata metadata_of(const KVCache& cache, const CacheGeometry& geometry) {
  return {{"num_pages", std::to_string(geometry.num_pages)},
          {"page_size", std::to_string(geometry.page_size)},
          {"num_kv_heads", std::to_string(geometry.num_kv_heads)},
          {"head_dim", std::to_string(geometry.head_dim)},
          {"value_dim", std::to_string(geometry.value_dim)},
          {"packed", geometry.packed ? "1" : "0"},
          {"dtype", std::string(cache.key_format())},
          {"value_dtype", std::string(cache.value_format())},
          {"rotation", std::string(cache.is_rotated() ? kRotated : kUnrotated)}};
}

// ---- Loading ----

CacheGeometry geometry_in(const TensorReader& file) {
  require_range("packed", file.number("packed"), 0, 1);
  const CacheGeometry geometry{file.number("num_pages"),    file.number("page_size"),
                               file.number("num_kv_heads"), file.number("head_dim"),
                               file.number("value_dim"),    file.number("packed") == 1};
  check_geometry(geometry);
  return geometry;
}

/// Hands out the tensors of a file by name.
class TensorViews {
 public:
  TensorViews(const Header& header, std::span<const std::shared_ptr<std::byte>> memory)
      : tensors_(header.tensors), memory_(memory) {}

  /// An absent view if there is no such tensor.
  View take(std::string_view name, const Format& format = kFloat32Format) {
    const auto tensor = std::ranges::find(tensors_, name, &TensorInfo::name);
    if (tensor == tensors_.end()) return {};
    taken_.insert(name);
    const std::vector<int64_t>& shape = tensor->shape;
    require(tensor->dtype == tensor_type_of(format), "{} is {}, but must be {}", name,
            tensor->dtype, tensor_type_of(format));
    require(shape.size() >= 2 && shape.size() <= View::kMaxRank,
            "{} has shape {}, but must have 2 to 4 axes", name, list_to_json(shape));
    return dense_view(memory_[tensor - tensors_.begin()].get(), format.element, shape);
  }

  /// The same for [pages, heads, page_size, elements].
  View take_rows(std::string_view name, const Format& format, const CacheGeometry& geometry) {
    const View view = take(name, format);
    if (!view) return view;
    require_shape(name, view, "pages, heads, page_size, elements",
                  {geometry.num_pages, geometry.num_kv_heads, geometry.page_size, kAnySize});
    return geometry.packed ? without_page_axis(view) : view;
  }

  /// A tensor that nobody knows may change what the others mean.
  void require_all_taken() const {
    for (const TensorInfo& tensor : tensors_) {
      require(taken_.contains(tensor.name), "it has the unknown tensor '{}'", tensor.name);
    }
  }

 private:
  const std::vector<TensorInfo>& tensors_;
  std::span<const std::shared_ptr<std::byte>> memory_;
  std::set<std::string_view> taken_;
};

KVCache cache_in(const TensorReader& file) {
  // First, so that damage is called damage, whatever else it looks like.
  const auto memory =
      std::make_shared<std::vector<std::shared_ptr<std::byte>>>(file.read_tensors());
  const CacheGeometry geometry = geometry_in(file);
  const Format& key_format = find_format("dtype", file.text("dtype"));
  const Format& value_format = find_format("value_dtype", file.text("value_dtype"));
  const std::string& rotation = file.text("rotation");
  require(rotation == kRotated || rotation == kUnrotated,
          "its rotation is '{}', but must be {} or {}", rotation, kRotated, kUnrotated);

  TensorViews views(file.header(), *memory);
  const View keys = views.take_rows("keys", key_format, geometry);
  require(static_cast<bool>(keys), "it has no tensor 'keys'");
  View values = views.take_rows("values", value_format, geometry);
  if (!values) {
    require(&value_format == &key_format, "it has no tensor 'values'");
    values = keys.slice(keys.rank - 1, 0, key_format.elements_of(geometry.value_dim));
  }
  WrapOptions options;
  options.key_rope = views.take_rows("key_rope", key_format, geometry);
  options.key_quantization = {views.take("key_scale"), views.take("key_offset")};
  options.value_quantization = {views.take("value_scale"), views.take("value_offset")};
  options.key_center = views.take("key_center");
  options.sketch = views.take("sketch", kInt8Format);
  options.rotate = rotation == kRotated;
  options.dtype = key_format.name;
  options.value_dtype = value_format.name;
  options.owner = memory;
  views.require_all_taken();

  KVCache cache = KVCache::wrap(keys, values, options);
  require(cache.geometry() == geometry,
          "its tensors hold keys of size {} and values of size {}, but its metadata says {} and {}",
          cache.geometry().head_dim, cache.geometry().value_dim, geometry.head_dim,
          geometry.value_dim);
  return cache;
}

}  // namespace

View detail::dense_view(std::byte* data, DType dtype, std::span<const int64_t> shape) {
  View view(data, dtype, {});
  view.rank = static_cast<int>(shape.size());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
    stride = checked_product("the cache", {stride, shape[axis]});
  }
  return view;
}

View detail::without_page_axis(const View& view) {
  return {view.data,
          view.dtype,
          {view.shape[1], view.shape[2], view.shape[3]},
          {view.strides[1], view.strides[2], view.strides[3]}};
}

void detail::write_cache(const KVCache& cache, const ConstView& pages, Sink& sink) {
  const CacheStorage& storage = storage_of(cache);
  const KeySource& arrays = storage.arrays;
  const CacheGeometry& sizes = storage.geometry;
  TensorList list(sizes, pages);
  list.add_rows("keys", storage.keys, arrays.keys);
  list.add_rows("key_rope", storage.rope, arrays.rope);
  if (!arrays.values_in_keys) list.add_rows("values", storage.values, arrays.values);
  list.add_rows("key_scale", storage.key_scale, arrays.key_scale);
  if (!arrays.values_in_keys || storage.value_scale.data != storage.key_scale.data) {
    list.add_rows("value_scale", storage.value_scale, arrays.value_scale);
  }
  list.add_rows("sketch", storage.sketch_array, storage.sketch.rows);
  list.add_channels("key_scale", storage.key_channels.scale, sizes.head_dim);
  list.add_channels("key_offset", storage.key_channels.offset, sizes.head_dim);
  list.add_channels("value_scale", storage.value_channels.scale, sizes.value_dim);
  list.add_channels("value_offset", storage.value_channels.offset, sizes.value_dim);
  list.add_channels("key_center", storage.key_center, sizes.head_dim);
  write_tensor_file(sink, kCacheFile, metadata_of(cache, list.geometry()), list.tensors());
}

KVCache detail::read_cache(const Source& source, std::string_view name) {
  return naming_the_file(name, [&] { return cache_in(TensorReader(source, kCacheFile)); });
}

void KVCache::save(const std::string& path, const ConstView& pages) const {
  ReplacementFile file(path);
  write_cache(*this, pages, file);
  file.commit();
}

KVCache KVCache::load(const std::string& path) { return read_cache(InputFile(path), path); }

}  // namespace splitfuse
