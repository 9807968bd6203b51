#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "cache/storage.hpp"
#include "core/buffer.hpp"
#include "parallel/link.hpp"
#include "splitfuse/grid.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse::detail::parallel {

/// Keys and values on their way between ranks, in the very bytes of the cache that they belong to.
/// So 16-bit and int8 caches send less, and a key has the same value on every rank.
///
///     head 0: | keys | values | key scales | value scales |   head 1: | keys | ...
class KvMessage {
 public:
  /// Makes room for `num_rows` tokens with some of the heads of `like`, by default all. Messages of
  /// one `capacity` look alike to a plan.
  void reserve(const KVCache& like, int64_t num_rows, int64_t capacity,
               std::optional<HeadRange> heads = {});

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes(heads_); }
  [[nodiscard]] std::span<std::byte> bytes(HeadRange heads) const;

  /// Converts or quantises as `KVCache::write` does.
  void write(const ConstView& k, const ConstView& v, std::span<const int64_t> rows);
  /// Row i gets slots[i] of a cache, or rows[i] of a message. -1 gives zeros.
  void pack(const KVCache& cache, std::span<const int64_t> slots);
  void pack(const KvMessage& other, std::span<const int64_t> rows);
  /// Copies rows[i] to slots[i] of a cache that may be written.
  void unpack(std::span<const int64_t> rows, KVCache& cache, std::span<const int64_t> slots) const;

  /// A packed cache of `capacity` rows. Those past `num_rows` hold anything.
  [[nodiscard]] KVCache as_cache(HeadRange heads) const { return wrap(heads, capacity_, true); }

 private:
  [[nodiscard]] KVCache wrap(HeadRange heads, int64_t num_rows, bool read_only) const;

  const CacheStorage* like_ = nullptr;
  HeadRange heads_;
  int64_t num_rows_ = 0;
  int64_t capacity_ = 0;
  int64_t head_bytes_ = 0;
  KeySource arrays_;
  Buffer buffer_;
};

/// Messages carry none.
void require_no_sketch(const KVCache& cache);
/// All that decides the layout of a message.
Digest format_of(const KVCache& cache);
/// The static scales, offsets and key centre, which give a message's numbers their meaning.
Digest scales_of(const KVCache& cache);

}  // namespace splitfuse::detail::parallel
