#include <string>

#include "capi/arguments.hpp"
#include "capi/handles.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::lasting_name, capi::read_struct, capi::required,
    capi::returning;

namespace {

std::string_view name_or_empty(const char* name) { return name != nullptr ? name : ""; }

template <class Options>
sf::Quantization key_quantization_of(const Options& options) {
  return {from_c("key_scale", &options.key_quantization.scale),
          from_c("key_offset", &options.key_quantization.offset)};
}

template <class Options>
sf::Quantization value_quantization_of(const Options& options) {
  return {from_c("value_scale", &options.value_quantization.scale),
          from_c("value_offset", &options.value_quantization.offset)};
}

sf::Layout layout_of(splitfuse_layout layout) {
  if (layout == SPLITFUSE_HND) return sf::Layout::kHND;
  if (layout == SPLITFUSE_NHD) return sf::Layout::kNHD;
  capi::refuse("layout",
               "is " + std::to_string(layout) + ", but must be SPLITFUSE_HND or SPLITFUSE_NHD");
}

}  // namespace

splitfuse_status splitfuse_kv_cache_create(int64_t num_pages, int64_t page_size,
                                           int64_t num_kv_heads, int64_t head_dim,
                                           const char* dtype,
                                           const splitfuse_cache_options* options,
                                           splitfuse_kv_cache** cache) {
  return returning("cache", cache, [&] {
    const auto given = read_struct("options", options);
    const sf::CacheOptions converted{.value_dim = given.value_dim,
                                     .values_in_keys = given.values_in_keys,
                                     .key_quantization = key_quantization_of(given),
                                     .value_quantization = value_quantization_of(given),
                                     .value_dtype = name_or_empty(given.value_dtype),
                                     .rotate = given.rotate,
                                     .key_center = from_c("key_center", &given.key_center),
                                     .sketch = given.sketch};
    const std::string_view format = &required("dtype", dtype);
    return new splitfuse_kv_cache{
        sf::KVCache(num_pages, page_size, num_kv_heads, head_dim, format, converted)};
  });
}

splitfuse_status splitfuse_kv_cache_wrap(const splitfuse_view* keys, const splitfuse_view* values,
                                         const splitfuse_wrap_options* options,
                                         splitfuse_kv_cache** cache) {
  return returning("cache", cache, [&] {
    const auto given = read_struct("options", options);
    const sf::WrapOptions converted{.layout = layout_of(given.layout),
                                    .key_rope = from_c("key_rope", &given.key_rope),
                                    .key_quantization = key_quantization_of(given),
                                    .value_quantization = value_quantization_of(given),
                                    .read_only = given.read_only,
                                    .dtype = name_or_empty(given.dtype),
                                    .value_dtype = name_or_empty(given.value_dtype),
                                    .rotate = given.rotate,
                                    .key_center = from_c("key_center", &given.key_center),
                                    .sketch = from_c("sketch", &given.sketch)};
    return new splitfuse_kv_cache{
        sf::KVCache::wrap(from_c("keys", keys), from_c("values", values), converted)};
  });
}

void splitfuse_kv_cache_destroy(splitfuse_kv_cache* cache) { delete cache; }

splitfuse_status splitfuse_kv_cache_write(splitfuse_kv_cache* cache, const splitfuse_view* k,
                                          const splitfuse_view* v, const splitfuse_view* slots,
                                          const splitfuse_view* k_rope) {
  return guarded([&] {
    required("cache", cache)
        .write(from_c("k", k), from_c("v", v), from_c("slots", slots), from_c("k_rope", k_rope));
  });
}

splitfuse_status splitfuse_kv_cache_read(const splitfuse_kv_cache* cache,
                                         const splitfuse_view* slots, const splitfuse_view* k,
                                         const splitfuse_view* v) {
  return guarded([&] {
    required("cache", cache).read(from_c("slots", slots), from_c("k", k), from_c("v", v));
  });
}

splitfuse_status splitfuse_kv_cache_copy_pages(splitfuse_kv_cache* cache,
                                               const splitfuse_view* sources,
                                               const splitfuse_view* targets) {
  return guarded([&] {
    required("cache", cache).copy_pages(from_c("sources", sources), from_c("targets", targets));
  });
}

splitfuse_status splitfuse_kv_cache_copy_slots(splitfuse_kv_cache* cache,
                                               const splitfuse_view* sources,
                                               const splitfuse_view* targets) {
  return guarded([&] {
    required("cache", cache).copy_slots(from_c("sources", sources), from_c("targets", targets));
  });
}

splitfuse_status splitfuse_kv_cache_save(const splitfuse_kv_cache* cache, const char* path,
                                         const splitfuse_view* pages) {
  return guarded(
      [&] { required("cache", cache).save(&required("path", path), from_c("pages", pages)); });
}

splitfuse_status splitfuse_kv_cache_load(const char* path, splitfuse_kv_cache** cache) {
  return returning("cache", cache, [&] {
    return new splitfuse_kv_cache{sf::KVCache::load(&required("path", path))};
  });
}

splitfuse_status splitfuse_kv_cache_geometry(const splitfuse_kv_cache* cache,
                                             splitfuse_cache_geometry* geometry) {
  return returning("geometry", geometry, [&] {
    const sf::CacheGeometry& sizes = required("cache", cache).geometry();
    return splitfuse_cache_geometry{sizes.num_pages, sizes.page_size, sizes.num_kv_heads,
                                    sizes.head_dim,  sizes.value_dim, sizes.packed};
  });
}

splitfuse_status splitfuse_kv_cache_key_format(const splitfuse_kv_cache* cache, const char** name) {
  return returning("name", name,
                   [&] { return lasting_name(required("cache", cache).key_format()); });
}

splitfuse_status splitfuse_kv_cache_value_format(const splitfuse_kv_cache* cache,
                                                 const char** name) {
  return returning("name", name,
                   [&] { return lasting_name(required("cache", cache).value_format()); });
}

splitfuse_status splitfuse_kv_cache_is_rotated(const splitfuse_kv_cache* cache, bool* is_rotated) {
  return returning("is_rotated", is_rotated, [&] { return required("cache", cache).is_rotated(); });
}

splitfuse_status splitfuse_kv_cache_has_sketch(const splitfuse_kv_cache* cache, bool* has_sketch) {
  return returning("has_sketch", has_sketch, [&] { return required("cache", cache).has_sketch(); });
}

splitfuse_status splitfuse_kv_cache_key_center(const splitfuse_kv_cache* cache,
                                               const float** center) {
  return returning("center", center, [&] {
    return reinterpret_cast<const float*>(required("cache", cache).key_center().data);
  });
}

splitfuse_status splitfuse_kv_cache_num_bytes(const splitfuse_kv_cache* cache, int64_t* num_bytes) {
  return returning("num_bytes", num_bytes, [&] { return required("cache", cache).num_bytes(); });
}
