#include "parallel/kv_message.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// One end of a copy: a cache, or a message as one endless page.
struct End {
  const KeySource& arrays;
  std::span<const int64_t> slots;  ///< Empty for 0, 1, 2, ...
  int64_t page_size = INT64_MAX;

  [[nodiscard]] int64_t slot(int64_t index) const { return slots.empty() ? index : slots[index]; }
  [[nodiscard]] std::byte* at(const PagedRows& paged, int64_t slot, int64_t head) const {
    return const_cast<std::byte*>(paged.at(slot / page_size, head, slot % page_size));
  }
};

void copy_tokens(const CacheStorage& format, const End& from, const End& to) {
  const int64_t count = std::max(std::ssize(from.slots), std::ssize(to.slots));
  const int64_t num_heads = format.geometry.num_kv_heads;
  const int64_t key_bytes = num_heads * format.arrays.own_bytes(&KeySource::keys);
  run_ranges(count, 2 * key_bytes, [&](int64_t begin, int64_t end) {
    for (const auto part : KeySource::kParts) {
      const int64_t width = format.arrays.own_bytes(part);
      const PagedRows& source = from.arrays.*part;
      const PagedRows& target = to.arrays.*part;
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
                KeySource& arrays) {
  arrays = like.arrays;
  int64_t size = 0;
  const auto place = [&](PagedRows& paged, int64_t width) {
    paged.data = first == nullptr ? nullptr : first + size;
    paged.row_stride = width;
    size += round_up(checked_product("a message of keys", {num_rows, width}), kCacheLine);
  };
  const int64_t key_bytes = like.arrays.own_bytes(&KeySource::keys);
  place(arrays.keys, key_bytes + like.arrays.own_bytes(&KeySource::rope));
  arrays.rope.data = first == nullptr ? nullptr : first + key_bytes;
  arrays.rope.row_stride = arrays.keys.row_stride;
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    place(arrays.*part, like.arrays.own_bytes(part));
  }
  for (const auto part : KeySource::kParts) {
    (arrays.*part).page_stride = 0;
    (arrays.*part).head_stride = size;
  }
  return size;
}

}  // namespace

void KvMessage::reserve(const KVCache& like, int64_t num_rows, int64_t capacity,
                        std::optional<HeadRange> heads) {
  like_ = &storage_of(like);
  heads_ = heads.value_or(HeadRange{0, like_->geometry.num_kv_heads});
  num_rows_ = num_rows;
  capacity_ = std::max<int64_t>(capacity, 1);
  buffer_.reserve(checked_product("a message of keys",
                                  {heads_.size(), lay_out(*like_, capacity_, nullptr, arrays_)}));
  head_bytes_ = lay_out(*like_, num_rows, buffer_.data(), arrays_);
}

std::span<std::byte> KvMessage::bytes(HeadRange heads) const {
  return {buffer_.data() + (heads.begin - heads_.begin) * head_bytes_,
          static_cast<size_t>(heads.size() * head_bytes_)};
}

void KvMessage::write(const ConstView& k, const ConstView& v, std::span<const int64_t> rows) {
  wrap(heads_, num_rows_, false).write(k, v, rows);
}

void KvMessage::pack(const KVCache& cache, std::span<const int64_t> slots) {
  copy_tokens(*like_, {storage_of(cache).arrays, slots, cache.geometry().page_size}, {arrays_, {}});
}

void KvMessage::pack(const KvMessage& other, std::span<const int64_t> rows) {
  copy_tokens(*like_, {other.arrays_, rows}, {arrays_, {}});
}

void KvMessage::unpack(std::span<const int64_t> rows, KVCache& cache,
                       std::span<const int64_t> slots) const {
  copy_tokens(*like_, {arrays_, rows},
              {storage_of(cache).arrays, slots, cache.geometry().page_size});
}

KVCache KvMessage::wrap(HeadRange heads, int64_t num_rows, bool read_only) const {
  const CacheGeometry& geometry = like_->geometry;
  const auto first_of = [&](const PagedRows& paged) {
    return const_cast<std::byte*>(paged.at(0, heads.begin - heads_.begin, 0));
  };
  const auto rows_of = [&](const PagedRows& paged, int64_t dim) {
    const DType element = paged.format->element;
    const int64_t width = paged.format->elements_of(dim);
    return View(first_of(paged), element, {heads.size(), num_rows, width},
                {head_bytes_ / size_of(element), width, 1});
  };
  const auto quantization = [&](const PagedRows& dynamic, const ChannelScales& channels,
                                int64_t dim) {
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

  const View keys = rows_of(arrays_.keys, geometry.head_dim);
  WrapOptions options{
      .key_quantization = quantization(arrays_.key_scale, like_->key_channels, geometry.head_dim),
      .read_only = read_only,
      .dtype = arrays_.keys.format->name,
      .value_dtype = arrays_.values.format->name,
      .rotate = like_->basis.rotates};
  if (const float* center = RowBasis::of_keys(like_->basis, heads.begin).center)
    options.key_center = {center, {heads.size(), geometry.head_dim}};
  if (like_->arrays.values_in_keys)
    return KVCache::wrap(keys, keys.slice(2, 0, last_size(like_->values)), options);
  options.value_quantization =
      quantization(arrays_.value_scale, like_->value_channels, geometry.value_dim);
  return KVCache::wrap(keys, rows_of(arrays_.values, geometry.value_dim), options);
}

void require_no_sketch(const KVCache& cache) {
  require(!cache.has_sketch(), "cache has a sketch, which is not supported by a ParallelPlan");
}

Digest format_of(const KVCache& cache) {
  const CacheStorage& storage = storage_of(cache);
  Digest digest;
  digest.add(storage.arrays.keys.format->name).add(storage.arrays.values.format->name);
  digest.add(storage.basis.rotates ? 1 : 0);
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    digest.add(storage.arrays.own_bytes(part));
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
  for (const float number : storage.key_center) digest.add(std::bit_cast<int32_t>(number));
  return digest;
}

}  // namespace splitfuse::detail::parallel
