#include "parallel/parcel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"

namespace splitfuse::parallel {
namespace {

constexpr std::array kParts{&KeySource::keys, &KeySource::rope, &KeySource::values,
                            &KeySource::key_scale, &KeySource::value_scale};

/// The bytes of one row of a part; 0 if the cache has none, or it lies within another.
int64_t width_of(const CacheStorage& cache, Plane KeySource::*part) {
  const bool is_shared =
      cache.values_in_keys && (part == &KeySource::values || part == &KeySource::value_scale);
  const Plane& plane = cache.planes.*part;
  return is_shared ? 0 : plane.dim * size_of(plane.dtype);
}

/// One end of a copy: a cache, or a parcel as one endless page.
struct End {
  const KeySource& planes;
  std::span<const int64_t> slots;  ///< Empty for 0, 1, 2, ...
  int64_t page_size = INT64_MAX;

  [[nodiscard]] int64_t slot(int64_t index) const { return slots.empty() ? index : slots[index]; }
  [[nodiscard]] std::byte* at(const Plane& plane, int64_t slot, int64_t head) const {
    return const_cast<std::byte*>(plane.at(slot / page_size, head, slot % page_size));
  }
};

void copy_tokens(const CacheStorage& format, const End& from, const End& to) {
  const int64_t count = std::max(std::ssize(from.slots), std::ssize(to.slots));
  const int64_t num_heads = format.geometry.num_kv_heads;
  const int64_t key_bytes = num_heads * width_of(format, &KeySource::keys);
  run_ranges(count, 2 * key_bytes, [&](int64_t begin, int64_t end) {
    for (const auto part : kParts) {
      const int64_t width = width_of(format, part);
      const Plane& source = from.planes.*part;
      const Plane& target = to.planes.*part;
      for (int64_t index = begin; index < end && width > 0; ++index) {
        const int64_t slot = from.slot(index);
        const std::byte* first = slot < 0 ? nullptr : from.at(source, slot, 0);
        std::byte* row = to.at(target, to.slot(index), 0);
        for (int64_t head = 0; head < num_heads; ++head) {
          if (first == nullptr) {
            std::memset(row + head * target.head_stride, 0, width);
          } else {
            std::memcpy(row + head * target.head_stride, first + head * source.head_stride, width);
          }
        }
      }
    }
  });
}

/// Lays out one head of `num_rows` tokens from `first` on, and returns its bytes.
int64_t lay_out(const CacheStorage& like, int64_t num_rows, const std::byte* first,
                KeySource& planes) {
  planes = like.planes;
  int64_t size = 0;
  const auto place = [&](Plane& plane, int64_t width) {
    plane.data = first == nullptr ? nullptr : first + size;
    plane.row_stride = width;
    size += round_up(checked_product("a parcel of keys", {num_rows, width}), kCacheLine);
  };
  const int64_t key_bytes = width_of(like, &KeySource::keys);
  place(planes.keys, key_bytes + width_of(like, &KeySource::rope));
  planes.rope.data = first == nullptr ? nullptr : first + key_bytes;
  planes.rope.row_stride = planes.keys.row_stride;
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    place(planes.*part, width_of(like, part));
  }
  for (const auto part : kParts) {
    (planes.*part).page_stride = 0;
    (planes.*part).head_stride = size;
  }
  return size;
}

}  // namespace

void Parcel::reserve(const KVCache& like, int64_t num_rows, int64_t capacity,
                     std::optional<HeadRange> heads) {
  like_ = &storage_of(like);
  heads_ = heads.value_or(HeadRange{0, like_->geometry.num_kv_heads});
  num_rows_ = num_rows;
  capacity_ = std::max<int64_t>(capacity, 1);
  buffer_.reserve(checked_product("a parcel of keys",
                                  {heads_.size(), lay_out(*like_, capacity_, nullptr, planes_)}));
  head_bytes_ = lay_out(*like_, num_rows, buffer_.data(), planes_);
}

std::span<std::byte> Parcel::bytes(HeadRange heads) const {
  return {buffer_.data() + (heads.begin - heads_.begin) * head_bytes_,
          static_cast<size_t>(heads.size() * head_bytes_)};
}

void Parcel::write(const ConstView& k, const ConstView& v, std::span<const int64_t> rows) {
  wrap(heads_, num_rows_, false).write(k, v, rows);
}

void Parcel::pack(const KVCache& cache, std::span<const int64_t> slots) {
  copy_tokens(*like_, {storage_of(cache).planes, slots, cache.geometry().page_size}, {planes_, {}});
}

void Parcel::pack(const Parcel& other, std::span<const int64_t> rows) {
  copy_tokens(*like_, {other.planes_, rows}, {planes_, {}});
}

void Parcel::unpack(std::span<const int64_t> rows, KVCache& cache,
                    std::span<const int64_t> slots) const {
  copy_tokens(*like_, {planes_, rows},
              {storage_of(cache).planes, slots, cache.geometry().page_size});
}

KVCache Parcel::wrap(HeadRange heads, int64_t num_rows, bool read_only) const {
  const CacheGeometry& geometry = like_->geometry;
  const auto first_of = [&](const Plane& plane) {
    return const_cast<std::byte*>(plane.at(0, heads.begin - heads_.begin, 0));
  };
  const auto rows_of = [&](const Plane& plane, int64_t dim) {
    return View(first_of(plane), plane.dtype, {heads.size(), num_rows, dim},
                {head_bytes_ / size_of(plane.dtype), dim, 1});
  };
  const auto quantization = [&](const Plane& dynamic, const ChannelScales& channels, int64_t dim) {
    if (dynamic) {
      return Quantization{.scale = {first_of(dynamic),
                                    DType::kFloat32,
                                    {1, heads.size(), num_rows},
                                    {0, head_bytes_ / size_of(DType::kFloat32), 1}}};
    }
    if (channels.scale.empty()) return Quantization{};
    return Quantization{.scale = {&channels.scale[heads.begin * dim], {heads.size(), dim}},
                        .offset = {&channels.offset[heads.begin * dim], {heads.size(), dim}}};
  };

  const View keys = rows_of(planes_.keys, geometry.head_dim);
  WrapOptions options{
      .key_quantization = quantization(planes_.key_scale, like_->key_channels, geometry.head_dim),
      .read_only = read_only};
  if (like_->values_in_keys)
    return KVCache::wrap(keys, keys.slice(2, 0, geometry.value_dim), options);
  options.value_quantization =
      quantization(planes_.value_scale, like_->value_channels, geometry.value_dim);
  return KVCache::wrap(keys, rows_of(planes_.values, geometry.value_dim), options);
}

int64_t bytes_per_key(const KVCache& cache) {
  int64_t bytes = 0;
  for (const auto part : kParts) bytes += width_of(storage_of(cache), part);
  return bytes;
}

Digest format_of(const KVCache& cache) {
  const CacheStorage& storage = storage_of(cache);
  Digest digest;
  digest.add(static_cast<int64_t>(cache.dtype()));
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    digest.add(width_of(storage, part));
  }
  return digest;
}

Digest scales_of(const KVCache& cache) {
  const CacheStorage& storage = storage_of(cache);
  Digest digest;
  for (const ChannelScales* channels : {&storage.key_channels, &storage.value_channels}) {
    for (const float number : channels->scale) digest.add(std::bit_cast<int32_t>(number));
    for (const float number : channels->offset) digest.add(std::bit_cast<int32_t>(number));
  }
  return digest;
}

}  // namespace splitfuse::parallel
