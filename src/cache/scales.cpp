// What gives a cache's stored rows their meaning: scales, offsets, rotation and centre.

#include <algorithm>
#include <cmath>
#include <string>

#include "cache/storage.hpp"
#include "core/float_mode.hpp"

namespace splitfuse::detail {
namespace {

constexpr int64_t kVectorPadding = 32;

/// Broadcasts a static scale or offset to [heads, dim].
std::vector<float> spell_out(const std::string& name, const ConstView& view, int64_t heads,
                             int64_t dim) {
  require_valid(name, view);
  require_dtype(name, view, DType::kFloat32);
  const int64_t rows = view.rank == 2 ? view.shape[0] : 1;
  const int64_t columns = last_size(view);
  require(view.rank <= 2 && (rows == 1 || rows == heads) && (columns == 1 || columns == dim),
          "{} has shape {}, but a static one must broadcast to [heads, dim] = [{}, {}]", name, view,
          heads, dim);
  const int64_t head_stride = rows == 1 ? 0 : view.strides[0];
  const int64_t channel_stride = columns == 1 ? 0 : view.strides[view.rank - 1];
  std::vector<float> numbers(heads * dim + kVectorPadding);
  for (int64_t index = 0; index < heads * dim; ++index) {
    const int64_t offset = index / dim * head_stride + index % dim * channel_stride;
    numbers[index] = reinterpret_cast<const float*>(view.data)[offset];
    require(std::isfinite(numbers[index]), "{} holds {}, but must be finite", name, numbers[index]);
  }
  return numbers;
}

ChannelScales static_scales(const std::string& side, const Quantization& given, int64_t heads,
                            int64_t dim) {
  const DefaultFloatMode mode;
  ChannelScales channels;
  channels.scale = spell_out(side + "_scale", given.scale, heads, dim);
  channels.offset = given.offset ? spell_out(side + "_offset", given.offset, heads, dim)
                                 : std::vector<float>(channels.scale.size());
  channels.bias.resize(channels.scale.size());
  for (int64_t index = 0; index < heads * dim; ++index) {
    const float scale = channels.scale[index];
    channels.bias[index] = channels.offset[index] * scale;
    require(scale > 0 && std::isfinite(std::abs(channels.bias[index]) + 128 * scale),
            "{}_scale holds {}, but must be positive, and small enough for finite numbers", side,
            scale);
  }
  return channels;
}

void use_channels(const ChannelScales& channels, int64_t first, int64_t stride, PagedRows& paged) {
  if (channels.scale.empty()) return;
  paged.channel_scale = channels.scale.data() + first;
  paged.channel_bias = channels.bias.data() + first;
  paged.channel_stride = stride;
}

/// Sets either `channels` or `dynamic` for the keys or the values of a cache, if either.
void read_quantization(const std::string& side, const Quantization& given, const Format& format,
                       const CacheGeometry& geometry, int64_t dim, ChannelScales& channels,
                       ConstView& dynamic) {
  if (!format.has_static_scales && !format.has_row_scales) {
    require(!given.scale && !given.offset,
            "{}_{} is given, but the cache is {}, not int8, fp8 or int4", side,
            given.scale ? "scale" : "offset", format.name);
    return;
  }
  if (!given.scale) {
    require(!format.has_row_scales, "{}_scale is required for an {} cache", side, format.name);
    require(!given.offset, "{}_offset is given, but goes only with a {}_scale", side, side);
    return;
  }
  const bool is_dynamic = given.scale.rank == 3;
  require(is_dynamic ? format.has_row_scales : format.has_static_scales,
          "{}_scale has shape {}, but {} takes only {}", side, given.scale, format.name,
          is_dynamic ? "static scales" : "a scale for each token and head, which `write` fills");
  if (!is_dynamic) {
    channels = static_scales(side, given, geometry.num_kv_heads, dim);
    return;
  }
  dynamic = given.scale;
  const std::string name = side + "_scale";
  require_valid(name, dynamic);
  require_dtype(name, dynamic, DType::kFloat32);
  const auto fits = [&](int axis, int64_t size) {
    return dynamic.shape[axis] == size || dynamic.shape[axis] == 1;
  };
  require(
      fits(0, geometry.num_pages) && fits(1, geometry.num_kv_heads) && fits(2, geometry.page_size),
      "{} has shape {}, but a dynamic one must be [pages, heads, page_size] = [{}, {}, {}]", name,
      dynamic, geometry.num_pages, geometry.num_kv_heads, geometry.page_size);
  require(!given.offset, "{}_offset is given, but goes only with a static {}", side, name);
}

/// Where a head of fp8 has one scale, as in vLLM, it applies to scores and weights like a dynamic
/// one. The stored numbers then enter the products as they are.
void hoist_scales(int64_t heads, std::initializer_list<PagedRows*> parts, PagedRows& row_scale) {
  const PagedRows main = **parts.begin();
  if (main.channel_scale == nullptr || main.format == &kInt8Format) return;
  bool is_one = true;
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t first = head * main.channel_stride;
    is_one = is_one && main.channel_scale[first] == 1;
    for (const PagedRows* part : parts) {
      for (int64_t at = first; at < first + part->dim; ++at) {
        if (part->channel_scale[at] != main.channel_scale[first] || part->channel_bias[at] != 0)
          return;
      }
    }
  }
  for (PagedRows* part : parts) part->channel_scale = part->channel_bias = nullptr;
  if (is_one) return;
  row_scale = {
      ConstView(main.channel_scale, DType::kFloat32, {1, heads, 1}, {0, main.channel_stride, 0}),
      kFloat32Format};
  row_scale.row_bytes = 0;  // No key has bytes of its own here.
}

}  // namespace

void attach_scales(const WrapOptions& options, CacheStorage& cache) {
  const CacheGeometry& geometry = cache.geometry;
  KeySource& arrays = cache.arrays;
  read_quantization("key", options.key_quantization, *arrays.keys.format, geometry,
                    geometry.head_dim, cache.key_channels, cache.key_scale);
  use_channels(cache.key_channels, 0, geometry.head_dim, arrays.keys);
  use_channels(cache.key_channels, arrays.keys.dim, geometry.head_dim, arrays.rope);
  const Quantization& values = options.value_quantization;
  if (cache.arrays.values_in_keys && !values.scale && !values.offset) {
    cache.value_scale = cache.key_scale;
    use_channels(cache.key_channels, 0, geometry.head_dim, arrays.values);
  } else {
    read_quantization("value", values, *arrays.values.format, geometry, geometry.value_dim,
                      cache.value_channels, cache.value_scale);
    use_channels(cache.value_channels, 0, geometry.value_dim, arrays.values);
  }
  if (cache.key_scale) arrays.key_scale = {cache.key_scale, kFloat32Format};
  if (cache.value_scale) arrays.value_scale = {cache.value_scale, kFloat32Format};

  KeySource& attended = cache.attended = arrays;
  hoist_scales(geometry.num_kv_heads, {&attended.keys, &attended.rope}, attended.key_scale);
  hoist_scales(geometry.num_kv_heads, {&attended.values}, attended.value_scale);
}

void attach_basis(const WrapOptions& options, CacheStorage& cache) {
  const auto& [pages, page_size, heads, head_dim, value_dim, packed] = cache.geometry;
  if (options.key_center) {
    require_shape("key_center", options.key_center, "kv_heads, head_dim", {heads, head_dim});
    cache.key_center = spell_out("key_center", options.key_center, heads, head_dim);
    cache.key_center.resize(heads * head_dim);
  }
  cache.basis = {.rotates = options.rotate,
                 .center = options.key_center ? cache.key_center.data() : nullptr,
                 .head_dim = static_cast<int32_t>(head_dim),
                 .shared_dim = static_cast<int32_t>(cache.arrays.values_in_keys ? value_dim : 0)};
}

}  // namespace splitfuse::detail
