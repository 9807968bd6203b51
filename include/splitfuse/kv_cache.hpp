#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "splitfuse/dtype.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

enum class Layout : uint8_t {
  kHND,  ///< [pages, heads, page_size, dim]
  kNHD,  ///< [pages, page_size, heads, dim]
};

/// All that a plan needs to know about a cache.
struct CacheGeometry {
  int64_t num_pages = 0;
  int64_t page_size = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;  ///< A whole key, with its rotary part.
  int64_t value_dim = 0;
  bool packed = false;  ///< Wraps arrays without a page axis, which count as one page.

  friend bool operator==(const CacheGeometry&, const CacheGeometry&) = default;
};

/// How the keys, or values, of a cache stand for numbers: x = (stored + offset) * scale. Both
/// arrays are float32. int8 takes static or dynamic scales, fp8 only static ones, and int4 only
/// dynamic.
struct Quantization {
  /// Static, and copied: [1], [dim] or [heads or 1, dim or 1]; positive and finite.
  /// Dynamic, shared with the caller and filled by `write`: [pages, heads, page_size] in either
  /// layout. A cache that is only read may have 1 for any of these axes.
  ConstView scale{};
  /// Only with a static scale, and shaped like one.
  ConstView offset{};
};

struct CacheOptions {
  int64_t value_dim = 0;  ///< 0 means `head_dim`.
  /// Latent attention: a value is the first `value_dim` channels of its key, and takes no memory.
  bool values_in_keys = false;
  /// Static scales. Without them int8 keeps a scale per token and head, and fp8 has the scale 1.
  Quantization key_quantization{};
  Quantization value_quantization{};
  /// The values' format, by default that of the keys.
  std::string_view value_dtype{};
  /// Store rows after a fixed rotation, which spreads an outlier over all channels. Callers still
  /// give and get plain rows; only static scales and stored integers apply to the rotated ones.
  bool rotate = false;
  /// Float32 [kv_heads, head_dim], copied. Keys are stored less this, and it is added back.
  ConstView key_center{};
  /// Keep a 4-bit copy of the keys, for `skip_mass`. `head_dim` must be a multiple of 16.
  bool sketch = false;
  /// Where the pages lie.
  Device device{};
};

struct WrapOptions {
  Layout layout = Layout::kHND;
  /// The last channels of each key, where they are stored apart: like `keys` but for its width.
  ConstView key_rope{};
  /// Required for int8 and int4.
  Quantization key_quantization{};
  Quantization value_quantization{};
  /// Refuse every write. Set it unless all the wrapped arrays, scales included, may be written.
  bool read_only = false;
  /// Kept alive as long as any copy of the cache.
  std::shared_ptr<const void> owner{};
  /// For a format that is no `DType`: that of keys, or values, whose array is int8 with a row's
  /// bytes on its last axis. `value_dtype` defaults to `dtype`; without either, each array has its
  /// own type.
  std::string_view dtype{};
  std::string_view value_dtype{};
  /// As in `CacheOptions`. Wrap memory again only with those that it was written with.
  bool rotate = false;
  ConstView key_center{};
  /// Room for a sketch, which `write` fills: int8 [pages, heads, page_size, head_dim / 2 + 4] in
  /// either layout, with the page size rounded up to 16 and the last two axes contiguous.
  ConstView sketch{};
};

class KVCache;
namespace detail {
struct CacheStorage;
const CacheStorage& storage_on_any_device(const KVCache& cache);
}  // namespace detail

/// The keys and values of one layer, in pages. Slot s is row s % page_size of page s / page_size.
/// A cache is a handle: copies share the pages. Slots and pages are int32 or int64 arrays.
class KVCache {
 public:
  /// Allocates zeroed pages of float32, bfloat16, float16 or int8.
  KVCache(int64_t num_pages, int64_t page_size, int64_t num_kv_heads, int64_t head_dim, DType dtype,
          const CacheOptions& options = {});
  /// The same by the name of a format: one of those, "float8_e4m3fn", "float8_e5m2", "int4", or
  /// ggml's "q8_0" or "q4_0".
  KVCache(int64_t num_pages, int64_t page_size, int64_t num_kv_heads, int64_t head_dim,
          std::string_view dtype, const CacheOptions& options = {});

  /// Uses the caller's memory, at any strides with a contiguous last axis. Arrays without the page
  /// axis make a packed cache. `values` may be the first channels of `keys`.
  static KVCache wrap(const View& keys, const View& values, const WrapOptions& options = {});
  /// The same for memory that must not be written.
  static KVCache wrap_read_only(const ConstView& keys, const ConstView& values,
                                WrapOptions options = {});

  /// Converts or quantises k [tokens, kv_heads, head_dim] and v [tokens, kv_heads, value_dim] into
  /// `slots` [tokens]; int8 rows go into an int8 cache with static scales as they are. Slot -1 is
  /// skipped, and of tokens with the same slot the last stays. `k_rope` gives the last channels of
  /// the keys apart. Where the values lie in the keys, `v` is left out or is that part of `k`.
  void write(const ConstView& k, const ConstView& v, const ConstView& slots,
             const ConstView& k_rope = {});

  /// The inverse of `write`, into float arrays, or int8 ones for an int8 cache's stored integers.
  /// Slot -1 reads as zeros. Either of `k` and `v` may be left out.
  void read(const ConstView& slots, const View& k, const View& v) const;

  /// Copies whole pages, scales included, as if one pair after another.
  void copy_pages(const ConstView& sources, const ConstView& targets);
  /// Copies single tokens in the same way.
  void copy_slots(const ConstView& sources, const ConstView& targets);

  /// Writes one safetensors file with all pages, or with `pages` in their order. `path` changes in
  /// one step, or not at all. What the system refuses is thrown as a std::system_error.
  void save(const std::string& path, const ConstView& pages = {}) const;
  /// A cache that owns its pages, with the saved bits. A damaged or newer file is an `Error`.
  static KVCache load(const std::string& path);

  [[nodiscard]] const CacheGeometry& geometry() const;
  [[nodiscard]] Device device() const;
  /// The elements of the keys' arrays, and the name of their format.
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] std::string_view key_format() const;
  [[nodiscard]] std::string_view value_format() const;
  [[nodiscard]] bool is_rotated() const;
  [[nodiscard]] bool has_sketch() const;
  /// Absent without one. It lasts as long as the cache.
  [[nodiscard]] ConstView key_center() const;
  /// Bytes of keys, values, dynamic scales and the sketch.
  [[nodiscard]] int64_t num_bytes() const;

 private:
  explicit KVCache(std::shared_ptr<const detail::CacheStorage> storage);
  friend const detail::CacheStorage& detail::storage_on_any_device(const KVCache& cache);

  std::shared_ptr<const detail::CacheStorage> storage_;
};

}  // namespace splitfuse
