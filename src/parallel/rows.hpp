#pragma once

// Arrays of rows in a plan's own memory, and copies between them and the caller's.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/buffer.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail::parallel {

/// Copies between arrays of one shape and type, at any strides.
void copy_array(const ConstView& from, const View& to);

/// Copies row sources[i] of `from` to row targets[i] of `to`. An empty list stands for 0, 1, 2, ...
/// and no target comes twice.
void copy_rows(const ConstView& from, std::span<const int64_t> sources, const View& to,
               std::span<const int64_t> targets);

/// Sets every byte of a two-axis array with contiguous rows to 0.
void zero_rows(const View& rows);

/// A dense array in `buffer`, of `num_rows` rows like those of `model`. The buffer gets room for
/// `most_rows`, if that is more.
View reserve_rows(Buffer& buffer, int64_t num_rows, const ConstView& model, int64_t most_rows = 0);

/// The bytes of a dense array.
std::span<std::byte> bytes_of(const View& dense);

/// A partial result.
struct Partial {
  View out;  ///< [rows, heads, dim]
  View lse;  ///< [rows, heads]. The caller's may be left out.

  /// A float32 partial whose `bytes` are one message.
  static Partial reserve(Buffer& buffer, int64_t num_rows, int64_t num_heads, int64_t dim);
  /// Only for what `reserve` returns.
  [[nodiscard]] std::span<std::byte> bytes() const;

  [[nodiscard]] Partial rows(int64_t first, int64_t count) const {
    return {out.slice(0, first, first + count), lse ? lse.slice(0, first, first + count) : lse};
  }
  [[nodiscard]] Partial heads(int64_t first, int64_t count) const {
    return {out.slice(1, first, first + count), lse.slice(1, first, first + count)};
  }

  /// Makes it the empty partial, whose output is never read.
  void clear() const;
  /// The same in the caller's arrays, where the output must be 0.
  void clear_with_output() const;
  void copy_from(const Partial& other) const;
};

/// Collects the parts of a merge, in memory that is reused.
class Merger {
 public:
  explicit Merger(int64_t most_parts);

  void add(const Partial& part);
  /// Merges the parts added since the last call. `target` may be one of them.
  void merge_into(const Partial& target);

 private:
  std::vector<ConstView> outs_;
  std::vector<ConstView> lses_;
};

}  // namespace splitfuse::detail::parallel
