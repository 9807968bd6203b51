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
/// So narrow formats send less, and a key has the same value on every rank.
///
///     head 0: | keys | values | key scales | value scales | sketch |   head 1: | keys | ...
class KvMessage {
 public:
  /// Only keys that the receiver may store need their sketch.
  enum Purpose : uint8_t { kToStore, kToAttend };

  explicit KvMessage(Purpose purpose = kToStore);

  /// That of every message with so many heads, so that one plan serves them all: an endless page.
  static CacheGeometry geometry_for(const CacheGeometry& of_cache, int64_t num_heads);

  /// Makes room for `num_rows` tokens with some of the heads of `like`, by default all. `like` must
  /// last as long as the message is in use.
  void reserve(const CacheStorage& like, int64_t num_rows, std::optional<HeadRange> heads = {});

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes(heads_); }
  [[nodiscard]] std::span<std::byte> bytes(HeadRange heads) const;

  /// Converts or quantises checked rows as `KVCache::write` does.
  void write(const ConstView& k, const ConstView& v, std::span<const int64_t> rows);
  /// Row i gets slots[i] of a cache, or rows[i] of a message. -1 gives zeros.
  void pack(const KVCache& cache, std::span<const int64_t> slots);
  void pack(const KvMessage& other, std::span<const int64_t> rows);
  /// Copies rows[i] to slots[i] of a cache that may be written.
  void unpack(std::span<const int64_t> rows, KVCache& cache, std::span<const int64_t> slots) const;

  /// A packed cache, good until the next call.
  const KVCache& as_cache(HeadRange heads);

 private:
  int64_t lay_out(int64_t num_rows, const std::byte* first);
  [[nodiscard]] KeySource moved_here(KeySource source, int64_t first_head) const;
  [[nodiscard]] CacheStorage& own_storage() const;

  Purpose purpose_;
  const CacheStorage* like_ = nullptr;
  HeadRange heads_;
  int64_t head_bytes_ = 0;
  KeySource arrays_;
  Sketch sketch_;
  Buffer buffer_;
  KVCache cache_;
};

/// Describes rows of a plain float type with the sizes of `cache`, as a message may be like.
CacheStorage plain_rows(const CacheStorage& cache, DType dtype);

/// All that decides the layout of a message.
Digest format_of(const KVCache& cache);
/// The static scales, offsets and key centre, which give a message's numbers their meaning.
Digest scales_of(const KVCache& cache);

}  // namespace splitfuse::detail::parallel
