// Allocating and wrapping pages.

#include "splitfuse/kv_cache.hpp"

#include <algorithm>
#include <utility>

#include "cache/storage.hpp"
#include "core/arithmetic.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace splitfuse {
namespace {

int64_t channels_of(const ConstView& rows, const Format& format) {
  return last_size(rows) * size_of(rows.dtype) / format.block_bytes * format.block_channels;
}

/// `other` is like `keys` but for its width.
void require_companion(std::string_view name, const ConstView& other, const ConstView& keys,
                       const Format& format) {
  require_valid(name, other, keys.device);
  require_dtype(name, other, format.element);
  require(
      other.rank == keys.rank &&
          std::equal(keys.shape.begin(), keys.shape.begin() + keys.rank - 1, other.shape.begin()),
      "{} has shape {}, but must match keys, {}, on all axes but the last", name, other, keys);
  require(last_size(other) >= 1, "{} has shape {}, but its last axis must not be empty", name,
          other);
  require_rows(name, other);
  require(last_size(other) * size_of(other.dtype) % format.block_bytes == 0,
          "{} has shape {}, but a row of {} is whole blocks of {} bytes", name, other, format.name,
          format.block_bytes);
}

/// [pages, heads, keys in whole blocks, bytes of a key]
View::Axes sketch_shape(const CacheGeometry& sizes) {
  require(sizes.head_dim % 16 == 0, "head_dim is {}, but must be a multiple of 16 for a sketch",
          sizes.head_dim);
  return {sizes.num_pages, sizes.num_kv_heads, round_up(sizes.page_size, Sketch::kBlockKeys),
          Sketch::bytes_of(sizes.head_dim)};
}

void attach_sketch(const ConstView& array, CacheStorage& cache) {
  const auto [pages, heads, rows, width] = sketch_shape(cache.geometry);
  require_shape("sketch", array, "pages, heads, page_size in multiples of 16, head_dim / 2 + 4",
                {pages, heads, rows, width});
  require_dtype("sketch", array, DType::kInt8);
  require(is_empty(array) || (array.strides[3] == 1 && array.strides[2] == width),
          "sketch must be contiguous along its last two axes");
  require_writable("sketch", array);
  cache.sketch_array = array;
  cache.sketch = {PagedRows(array, kInt8Format)};
}

/// A GPU refuses the caches that it cannot serve.
const Backend& backend_for(const CacheStorage& cache, const WrapOptions& options) {
  if (cache.keys.device.is_cpu()) return CpuBackend::instance();
  const DeviceBackend& backend = cuda_backend(cache.keys.device);
  backend.check_arrays(cache.arrays);
  backend.check_cache(cache.geometry, *cache.arrays.keys.format, *cache.arrays.values.format,
                      {.values_in_keys = cache.arrays.values_in_keys,
                       .key_quantization = options.key_quantization,
                       .value_quantization = options.value_quantization,
                       .rotate = options.rotate,
                       .key_center = options.key_center,
                       .sketch = static_cast<bool>(options.sketch)});
  return backend;
}

std::shared_ptr<const CacheStorage> wrap_storage(const ConstView& keys, const ConstView& values,
                                                 const WrapOptions& options) {
  require_valid("keys", keys, keys.device);
  const Format& format = options.dtype.empty() ? find_format("keys", to_string(keys.dtype))
                                               : find_format("dtype", options.dtype);
  const Format& of_values =
      !options.value_dtype.empty()      ? find_format("value_dtype", options.value_dtype)
      : options.dtype.empty() && values ? find_format("values", to_string(values.dtype))
                                        : format;
  require(keys.rank == 4 || keys.rank == 3,
          "keys has shape {}, but must have 4 axes, or 3 if it is packed", keys);
  require_companion("keys", keys, keys, format);
  require_companion("values", values, keys, of_values);
  require(options.layout == Layout::kHND || options.layout == Layout::kNHD,
          "layout is {}, but must be HND or NHD", static_cast<int>(options.layout));

  auto cache = std::make_shared<CacheStorage>();
  cache->keys = heads_first(keys, options.layout);
  cache->values = heads_first(values, options.layout);
  if (options.key_rope) {
    require_companion("key_rope", options.key_rope, keys, format);
    cache->rope = heads_first(options.key_rope, options.layout);
  }
  cache->geometry = {.num_pages = cache->keys.shape[0],
                     .page_size = cache->keys.shape[2],
                     .num_kv_heads = cache->keys.shape[1],
                     .head_dim = channels_of(keys, format) + channels_of(options.key_rope, format),
                     .value_dim = channels_of(values, of_values),
                     .packed = keys.rank == 3};
  check_geometry(cache->geometry);

  KeySource& arrays = cache->arrays;
  arrays.keys = {cache->keys, format};
  arrays.values = {cache->values, of_values};
  if (cache->rope) arrays.rope = {cache->rope, format};
  cache->arrays.values_in_keys = !is_empty(keys) && &of_values == &format &&
                                 values.data == keys.data && arrays.values.dim <= arrays.keys.dim &&
                                 arrays.values.page_stride == arrays.keys.page_stride &&
                                 arrays.values.head_stride == arrays.keys.head_stride &&
                                 arrays.values.row_stride == arrays.keys.row_stride;
  cache->backend = &backend_for(*cache, options);
  attach_scales(options, *cache);
  attach_basis(options, *cache);
  if (options.sketch) attach_sketch(options.sketch, *cache);
  cache->read_only = options.read_only;
  cache->owner = options.owner;
  return cache;
}

void require_whole_blocks(std::string_view name, int64_t dim, const Format& format) {
  require(dim % format.block_channels == 0, "{} is {}, but must be a multiple of {} for {}", name,
          dim, format.block_channels, format.name);
}

std::shared_ptr<const CacheStorage> allocate_storage(const CacheGeometry& geometry,
                                                     const Format& format,
                                                     const CacheOptions& options) {
  require_range("num_pages", geometry.num_pages, 1, limits::kMaxPages);
  require_range("page_size", geometry.page_size, 1, limits::kMaxLength);
  check_geometry(geometry);
  const auto [pages, page_size, heads, head_dim, value_dim, packed] = geometry;
  const bool shared = options.values_in_keys;
  const Format& value_format =
      options.value_dtype.empty() ? format : find_format("value_dtype", options.value_dtype);
  require(!shared || &value_format == &format,
          "value_dtype is {}, but with values_in_keys must be that of the keys, {}",
          value_format.name, format.name);
  require(!shared || value_dim <= head_dim,
          "value_dim is {}, but with values_in_keys must be at most head_dim, {}", value_dim,
          head_dim);
  const Device device = options.device;
  if (!device.is_cpu()) cuda_backend(device).check_cache(geometry, format, value_format, options);
  require_whole_blocks("head_dim", head_dim, format);
  require_whole_blocks("value_dim", value_dim, value_format);
  WrapOptions wrapping{.key_quantization = options.key_quantization,
                       .value_quantization = options.value_quantization,
                       .dtype = format.name,
                       .value_dtype = value_format.name,
                       .rotate = options.rotate,
                       .key_center = options.key_center};
  Quantization& of_keys = wrapping.key_quantization;
  Quantization& of_values = wrapping.value_quantization;
  require(of_keys.scale.rank != 3 && of_values.scale.rank != 3,
          "{}_scale has 3 axes, but a cache that owns its pages takes only static scales",
          of_keys.scale.rank == 3 ? "key" : "value");

  const auto bytes = [&](bool wanted, int64_t per_row) {
    if (!wanted) return int64_t{0};
    const int64_t size =
        checked_product("a cache of this num_pages and page_size",
                        {geometry.num_pages, geometry.num_kv_heads, geometry.page_size, per_row});
    return round_up(size, kCacheLine);
  };
  const bool dynamic_keys = format.has_row_scales && !of_keys.scale;
  const bool dynamic_values = value_format.has_row_scales && !of_values.scale && !shared;
  const int64_t values_at = bytes(true, format.bytes_of(head_dim));
  const int64_t key_scale_at = values_at + bytes(!shared, value_format.bytes_of(value_dim));
  const int64_t value_scale_at = key_scale_at + bytes(dynamic_keys, sizeof(float));
  const int64_t sketch_at = value_scale_at + bytes(dynamic_values, sizeof(float));
  const View::Axes sketch = options.sketch ? sketch_shape(geometry) : View::Axes();
  const int64_t num_bytes =
      sketch_at + checked_product("the sketch", {sketch[0], sketch[1], sketch[2], sketch[3]});
  const auto memory =
      device.is_cpu() ? map_zeroed(num_bytes) : cuda_backend(device).allocate(num_bytes);

  std::byte* base = memory.get();
  const ConstView keys(base, format.element,
                       {pages, heads, page_size, format.elements_of(head_dim)});
  const int64_t width = value_format.elements_of(value_dim);
  const ConstView values =
      shared ? keys.slice(3, 0, width)
             : ConstView(base + values_at, value_format.element, {pages, heads, page_size, width});
  if (dynamic_keys)
    of_keys.scale = {base + key_scale_at, DType::kFloat32, {pages, heads, page_size}};
  if (dynamic_values) {
    of_values.scale = {base + value_scale_at, DType::kFloat32, {pages, heads, page_size}};
  }
  if (options.sketch)
    wrapping.sketch = {
        base + sketch_at, DType::kInt8, {sketch[0], sketch[1], sketch[2], sketch[3]}};
  wrapping.owner = memory;
  return wrap_storage(keys.on(device), values.on(device), wrapping);
}

}  // namespace

void detail::require_apart(std::string_view name, const ConstView& output,
                           const CacheStorage& cache) {
  for (const ConstView* part : {&cache.keys, &cache.rope, &cache.values, &cache.key_scale,
                                &cache.value_scale, &cache.sketch_array}) {
    require_apart(name, output, "the cache", *part);
  }
}

const CacheStorage& detail::storage_on_any_device(const KVCache& cache) {
  require(cache.storage_ != nullptr, "cache has been moved from");
  return *cache.storage_;
}

const CacheStorage& detail::storage_of(const KVCache& cache) {
  const CacheStorage& storage = storage_on_any_device(cache);
  require<TypeError>(storage.keys.device.is_cpu(),
                     "cache is on {}, but must be on the CPU for this call", storage.keys.device);
  return storage;
}

KVCache::KVCache(std::shared_ptr<const CacheStorage> storage) : storage_(std::move(storage)) {}

KVCache::KVCache(int64_t num_pages, int64_t page_size, int64_t num_kv_heads, int64_t head_dim,
                 DType dtype, const CacheOptions& options)
    : KVCache(num_pages, page_size, num_kv_heads, head_dim, to_string(dtype), options) {}

KVCache::KVCache(int64_t num_pages, int64_t page_size, int64_t num_kv_heads, int64_t head_dim,
                 std::string_view dtype, const CacheOptions& options)
    : KVCache(allocate_storage({num_pages, page_size, num_kv_heads, head_dim,
                                options.value_dim == 0 ? head_dim : options.value_dim},
                               find_format("dtype", dtype), options)) {}

KVCache KVCache::wrap(const View& keys, const View& values, const WrapOptions& options) {
  return KVCache(wrap_storage(keys, values, options));
}

KVCache KVCache::wrap_read_only(const ConstView& keys, const ConstView& values,
                                WrapOptions options) {
  options.read_only = true;
  return KVCache(wrap_storage(keys, values, options));
}

const CacheGeometry& KVCache::geometry() const { return storage_on_any_device(*this).geometry; }

Device KVCache::device() const { return storage_on_any_device(*this).keys.device; }

DType KVCache::dtype() const { return storage_on_any_device(*this).keys.dtype; }

std::string_view KVCache::key_format() const {
  return storage_on_any_device(*this).arrays.keys.format->name;
}

std::string_view KVCache::value_format() const {
  return storage_on_any_device(*this).arrays.values.format->name;
}

bool KVCache::is_rotated() const { return storage_on_any_device(*this).basis.rotates; }

bool KVCache::has_sketch() const { return static_cast<bool>(storage_on_any_device(*this).sketch); }

ConstView KVCache::key_center() const {
  const CacheStorage& cache = storage_on_any_device(*this);
  if (cache.key_center.empty()) return {};
  return {cache.key_center.data(), {cache.geometry.num_kv_heads, cache.geometry.head_dim}};
}

int64_t KVCache::num_bytes() const {
  const CacheStorage& cache = storage_on_any_device(*this);
  const CacheGeometry& sizes = cache.geometry;
  const bool is_apart =
      cache.arrays.values_in_keys && cache.value_scale.data != cache.key_scale.data;
  const int64_t per_row =
      cache.arrays.bytes_per_key() + (is_apart ? cache.arrays.value_scale.row_bytes : 0);
  const View::Axes& sketch = cache.sketch_array.shape;
  return checked_product("the cache",
                         {sizes.num_pages, sizes.page_size, sizes.num_kv_heads, per_row}) +
         (cache.sketch ? sketch[0] * sketch[1] * sketch[2] * sketch[3] : 0);
}

}  // namespace splitfuse
