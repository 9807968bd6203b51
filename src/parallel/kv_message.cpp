#include "parallel/kv_message.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// Of one row of a part. A cache that is only read may have scales of their own for values that lie
/// in its keys.
int64_t bytes_in_message(const KeySource& arrays, KeySource::Part part) {
  const bool is_apart =
      part == &KeySource::value_scale && arrays.value_scale.data != arrays.key_scale.data;
  return is_apart ? arrays.value_scale.row_bytes : arrays.own_bytes(part);
}

/// One end of a copy: a cache, or a message as one endless page.
struct End {
  const KeySource& arrays;
  const Sketch& sketch;
  std::span<const int64_t> slots;  ///< Empty for 0, 1, 2, ...
  int64_t page_size = INT64_MAX;

  [[nodiscard]] int64_t slot(int64_t index) const { return slots.empty() ? index : slots[index]; }
  template <class Paged>
  [[nodiscard]] std::byte* at(const Paged& paged, int64_t slot, int64_t head) const {
    return const_cast<std::byte*>(paged.at(slot / page_size, head, slot % page_size));
  }
};

End end_in(const KVCache& cache, std::span<const int64_t> slots) {
  const CacheStorage& storage = storage_of(cache);
  return {storage.arrays, storage.sketch, slots, storage.geometry.page_size};
}

void copy_tokens(const CacheStorage& format, const End& from, const End& to) {
  const int64_t count = std::max(std::ssize(from.slots), std::ssize(to.slots));
  const int64_t num_heads = format.geometry.num_kv_heads;
  run_ranges(count, num_heads * format.arrays.bytes_per_key(), [&](int64_t begin, int64_t end) {
    for (const auto part : KeySource::kParts) {
      const int64_t width = bytes_in_message(format.arrays, part);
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
    for (int64_t index = begin; index < end && to.sketch; ++index) {
      for (int64_t head = 0; head < num_heads; ++head) {
        to.sketch.copy(from.at(from.sketch, from.slot(index), head),
                       to.at(to.sketch, to.slot(index), head));
      }
    }
  });
}

KVCache cache_without_keys() {
  const View none(nullptr, DType::kFloat32, {1, 0, 1});
  return KVCache::wrap(none, none);
}

}  // namespace

KvMessage::KvMessage(Purpose purpose) : purpose_(purpose), cache_(cache_without_keys()) {}

CacheGeometry KvMessage::geometry_for(const CacheGeometry& of_cache, int64_t num_heads) {
  return {1, limits::kMaxPages, num_heads, of_cache.head_dim, of_cache.value_dim, true};
}

/// Wrapping anew would allocate. No one else holds this cache, so it is pointed at other rows.
CacheStorage& KvMessage::own_storage() const {
  return const_cast<CacheStorage&>(storage_of(cache_));
}

/// Lays out one head from `first` on, and returns its bytes.
int64_t KvMessage::lay_out(int64_t num_rows, const std::byte* first) {
  const KeySource& model = like_->arrays;
  arrays_ = model;
  sketch_ = purpose_ == kToStore ? like_->sketch : Sketch();
  int64_t size = 0;
  const auto place = [&](PagedRows& paged, int64_t count, int64_t width) {
    paged.data = first == nullptr ? nullptr : first + size;
    paged.row_stride = width;
    size += round_up(checked_product("a message of keys", {count, width}), kCacheLine);
  };
  place(arrays_.keys, num_rows, model.keys.row_bytes + model.rope.row_bytes);
  arrays_.rope.data = first == nullptr ? nullptr : first + model.keys.row_bytes;
  arrays_.rope.row_stride = arrays_.keys.row_stride;
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    place(arrays_.*part, num_rows, bytes_in_message(model, part));
  }
  place(sketch_.rows, round_up(num_rows, Sketch::kBlockKeys), sketch_.rows.row_bytes);
  if (model.values_in_keys) {
    arrays_.values = arrays_.keys;
    if (model.value_scale.data == model.key_scale.data) arrays_.value_scale = arrays_.key_scale;
  }
  for (const auto part : KeySource::kParts) (arrays_.*part).head_stride = size;
  sketch_.rows.head_stride = size;
  return size;
}

void KvMessage::reserve(const CacheStorage& like, int64_t num_rows,
                        std::optional<HeadRange> heads) {
  like_ = &like;
  heads_ = heads.value_or(HeadRange{0, like.geometry.num_kv_heads});
  buffer_.reserve(
      checked_product("a message of keys", {heads_.size(), lay_out(num_rows, nullptr)}));
  head_bytes_ = lay_out(num_rows, buffer_.data());
  if (purpose_ != kToStore) return;
  own_storage().key_channels = like.key_channels;  // For `write`.
  own_storage().value_channels = like.value_channels;
}

std::span<std::byte> KvMessage::bytes(HeadRange heads) const {
  return {buffer_.data() + (heads.begin - heads_.begin) * head_bytes_,
          static_cast<size_t>(heads.size() * head_bytes_)};
}

void KvMessage::write(const ConstView& k, const ConstView& v, std::span<const int64_t> rows) {
  const CacheStorage& storage = storage_of(as_cache(heads_));
  storage.backend->write(storage, Indices("rows", rows, "tokens", {k.shape[0]}), k, {}, v);
}

void KvMessage::pack(const KVCache& cache, std::span<const int64_t> slots) {
  copy_tokens(*like_, end_in(cache, slots), {arrays_, sketch_, {}});
}

void KvMessage::pack(const KvMessage& other, std::span<const int64_t> rows) {
  copy_tokens(*like_, {other.arrays_, other.sketch_, rows}, {arrays_, sketch_, {}});
}

void KvMessage::unpack(std::span<const int64_t> rows, KVCache& cache,
                       std::span<const int64_t> slots) const {
  copy_tokens(*like_, {arrays_, sketch_, rows}, end_in(cache, slots));
}

/// The arrays of `like` from a head on, with their scales, but with the rows of this message.
KeySource KvMessage::moved_here(KeySource source, int64_t first_head) const {
  for (const auto part : KeySource::kParts) {
    PagedRows& paged = source.*part;
    if (paged.row_bytes == 0) {  // There is no such part, or it is one scale for each head.
      paged.data = paged.at(0, first_head, 0);
      continue;
    }
    paged.data = (arrays_.*part).at(0, first_head - heads_.begin, 0);
    paged.head_stride = head_bytes_;
    paged.row_stride = (arrays_.*part).row_stride;
    if (paged.channel_scale == nullptr) continue;
    paged.channel_scale += first_head * paged.channel_stride;
    paged.channel_bias += first_head * paged.channel_stride;
  }
  source.keys.row_bytes += source.rope.row_bytes;
  source.keys.dim += source.rope.dim;
  source.rope = {};
  return source;
}

const KVCache& KvMessage::as_cache(HeadRange heads) {
  CacheStorage& storage = own_storage();
  storage.geometry = geometry_for(like_->geometry, heads.size());
  storage.arrays = moved_here(like_->arrays, heads.begin);
  storage.attended = moved_here(like_->attended, heads.begin);
  storage.basis = like_->basis;
  storage.basis.center = RowBasis::of_keys(like_->basis, heads.begin).center;
  storage.sketch = heads == heads_ ? sketch_ : Sketch();
  return cache_;
}

CacheStorage plain_rows(const CacheStorage& cache, DType dtype) {
  const Format& format = find_format("rows", to_string(dtype));
  CacheStorage rows;
  rows.geometry = cache.geometry;
  rows.arrays.keys = {ConstView(nullptr, dtype, {1, 1, 1, cache.geometry.head_dim}), format};
  rows.arrays.values = {ConstView(nullptr, dtype, {1, 1, 1, cache.geometry.value_dim}), format};
  rows.attended = rows.arrays;
  return rows;
}

Digest format_of(const KVCache& cache) {
  const CacheStorage& storage = storage_of(cache);
  Digest digest;
  digest.add(storage.arrays.keys.format->name).add(storage.arrays.values.format->name);
  digest.add(storage.basis.rotates ? 1 : 0).add(storage.sketch ? 1 : 0);
  for (const auto part : {&KeySource::values, &KeySource::key_scale, &KeySource::value_scale}) {
    digest.add(bytes_in_message(storage.arrays, part));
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
