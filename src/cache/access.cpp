// Checks the calls that write, read and copy the rows of a cache.

#include <algorithm>

#include "cache/storage.hpp"

namespace splitfuse {
namespace {

bool same_scales(const PagedRows& a, const PagedRows& b, int64_t heads) {
  if (a.channel_scale == nullptr || b.channel_scale == nullptr) {
    return a.channel_scale == b.channel_scale;
  }
  for (int64_t head = 0; head < heads; ++head) {
    const auto equal = [&](const float* of_a, const float* of_b) {
      return std::equal(of_b + head * b.channel_stride, of_b + head * b.channel_stride + b.dim,
                        of_a + head * a.channel_stride);
    };
    if (!equal(a.channel_scale, b.channel_scale) || !equal(a.channel_bias, b.channel_bias)) {
      return false;
    }
  }
  return true;
}

/// Whether rows of int8 may go in as they are.
bool takes_integers(const PagedRows& rows) {
  return rows.format == &kInt8Format && rows.channel_scale != nullptr;
}

/// An array of rows that goes into one side of the cache, or comes out of it.
void check_rows(std::string_view name, const ConstView& view, int64_t tokens, int64_t heads,
                int64_t dim, bool may_be_int8, Device device) {
  require_shape(name, view, "tokens, kv_heads, dim", {tokens, heads, dim}, device);
  require_rows(name, view);
  if (!may_be_int8 || view.dtype != DType::kInt8) require_float(name, view);
}

/// Slots and pages lie on the CPU, or where the cache does.
Device home_of(const ConstView& indices, const CacheStorage& cache) {
  return indices.device.is_cpu() ? Device() : cache.keys.device;
}

/// Those on a device cannot be read here, so its kernels skip the ones that are out of range.
void check_indices(const Indices& indices, int64_t least, int64_t count) {
  if (!indices.view().device.is_cpu()) return;
  for (int64_t index = 0; index < indices.size(); ++index) {
    static_cast<void>(indices.checked(index, least, count - 1));
  }
}

void copy_runs(const CacheStorage& cache, const ConstView& from, const ConstView& to,
               int64_t length) {
  const Indices sources("sources", from, "copies", {kAnySize}, home_of(from, cache));
  const Indices targets("targets", to, "copies", {sources.size()}, home_of(to, cache));
  const int64_t count = length == 0 ? 0 : num_slots_of(cache) / length;
  check_writable(cache);
  check_indices(sources, 0, count);
  check_indices(targets, 0, count);
  if (sources.size() != 0) cache.backend->copy(cache, sources, targets, length);
}

}  // namespace

void detail::check_writable(const CacheStorage& cache) {
  require(!cache.read_only, "cache wraps read-only memory, and cannot be written");
  struct Part {
    std::string_view name;
    ConstView view;
  };
  const bool shared = cache.arrays.values_in_keys;
  const std::array<Part, 5> parts{{{"keys", cache.keys},
                                   {"key_rope", cache.rope},
                                   {"key_scale", cache.key_scale},
                                   {"values", shared ? ConstView() : cache.values},
                                   {"value_scale", shared ? ConstView() : cache.value_scale}}};
  for (const auto* part = parts.begin(); part != parts.end(); ++part) {
    if (!part->view) continue;
    require(std::equal(cache.keys.shape.begin(), cache.keys.shape.begin() + 3,
                       part->view.shape.begin()),
            "{} has the broadcast shape {}, so the cache cannot be written", part->name,
            part->view);
    require_writable(part->name, part->view);
    if (cache.sketch) require_apart("sketch", cache.sketch_array, part->name, part->view);
    for (const auto* other = parts.begin(); other != part; ++other) {
      require_apart(part->name, part->view, other->name, other->view);
    }
  }
  require(
      !shared || (cache.value_scale.data == cache.key_scale.data &&
                  same_scales(cache.arrays.keys, cache.arrays.values, cache.geometry.num_kv_heads)),
      "value_scale differs from key_scale although the values lie in the keys, so the cache "
      "cannot be written");
}

void detail::check_write(const CacheStorage& cache, const ConstView& k, const ConstView& v,
                         const ConstView& k_rope) {
  const auto& [num_pages, page_size, heads, head_dim, value_dim, packed] = cache.geometry;
  const KeySource& arrays = cache.arrays;
  const bool takes_int8 = takes_integers(arrays.keys);
  const Device device = cache.keys.device;
  check_writable(cache);
  require_valid("k", k, device);
  const int64_t tokens = k.shape[0];
  if (k_rope) {
    check_rows("k_rope", k_rope, tokens, heads, kAnySize, takes_int8, device);
    require_dtype("k_rope", k_rope, k.dtype);
    require_range("the width of k_rope", last_size(k_rope), 1, head_dim - 1);
  }
  check_rows("k", k, tokens, heads, head_dim - last_size(k_rope), takes_int8, device);
  if (!v && arrays.values_in_keys) return;
  check_rows("v", v, tokens, heads, value_dim, takes_integers(arrays.values), device);
  if (!arrays.values_in_keys || tokens == 0) return;
  require(v.data == k.data && v.dtype == k.dtype && v.shape[2] <= k.shape[2] &&
              row_of(v, tokens - 1) == row_of(k, tokens - 1) &&
              row_of(v, 0, heads - 1) == row_of(k, 0, heads - 1),
          "v must be left out, or be the first channels of k: this cache's values lie in its keys");
}

void KVCache::write(const ConstView& k, const ConstView& v, const ConstView& slots,
                    const ConstView& k_rope) {
  const CacheStorage& cache = storage_on_any_device(*this);
  check_write(cache, k, v, k_rope);
  const Indices targets("slots", slots, "tokens", {k.shape[0]}, home_of(slots, cache));
  check_indices(targets, -1, num_slots_of(cache));
  cache.backend->write(cache, targets, k, k_rope, v);
}

void KVCache::read(const ConstView& slots, const View& k, const View& v) const {
  const CacheStorage& cache = storage_on_any_device(*this);
  const Indices sources("slots", slots, "tokens", {kAnySize}, home_of(slots, cache));
  const auto check = [&](std::string_view name, const View& view, int64_t dim,
                         const PagedRows& rows) {
    if (!view) return;
    check_rows(name, view, sources.size(), cache.geometry.num_kv_heads, dim,
               rows.format == &kInt8Format, cache.keys.device);
    require_writable(name, view);
    require_apart(name, view, cache);
    require_apart(name, view, "slots", slots);
  };
  check("k", k, cache.geometry.head_dim, cache.arrays.keys);
  check("v", v, cache.geometry.value_dim, cache.arrays.values);
  require_apart("v", v, "k", k);
  check_indices(sources, -1, num_slots_of(cache));
  cache.backend->read(cache, sources, k, v);
}

void KVCache::copy_pages(const ConstView& sources, const ConstView& targets) {
  copy_runs(storage_on_any_device(*this), sources, targets, geometry().page_size);
}

void KVCache::copy_slots(const ConstView& sources, const ConstView& targets) {
  copy_runs(storage_on_any_device(*this), sources, targets, 1);
}

}  // namespace splitfuse
