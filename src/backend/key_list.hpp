#pragma once

#include <algorithm>
#include <cstdint>

#include "batch/visibility.hpp"

namespace splitfuse::detail {

/// The scattered keys that a work item attends to, wherever the choice came from. The item's
/// `keys`, its tiles and the ranges of its rows all count the list's entries. The default list
/// has every key: its entry j is key j.
struct KeyList {
  static constexpr int kTokensPerWord = 32;
  /// A row of `wanted_by` may be read this far past its last entry.
  static constexpr int kPadding = 32;

  const int32_t* keys = nullptr;  ///< Local indices, ascending, each visible to some token.
  int32_t size = 0;
  /// Null if each token wants all the entries that it can see. Otherwise, token t of the span wants
  /// entry j if bit t % 32 of wanted_by[t / 32 * wanted_stride + j] is set.
  const int32_t* wanted_by = nullptr;
  int64_t wanted_stride = 0;
  /// Null, or for each row the weight that every entry takes over from the keys that were left out,
  /// as a score in base 2. So those get the mean of the listed values.
  const float* stands_for = nullptr;

  [[nodiscard]] int32_t key_at(int32_t entry) const {
    return keys != nullptr ? keys[entry] : entry;
  }

  /// The entries whose keys lie below `key`.
  [[nodiscard]] int32_t count_below(int32_t key) const {
    if (keys == nullptr) return key;
    if (size == 0 || key <= keys[0]) return 0;
    if (key > keys[size - 1]) return size;
    return static_cast<int32_t>(std::lower_bound(keys, keys + size, key) - keys);
  }

  [[nodiscard]] KeyRange entries_of(KeyRange range) const {
    return {count_below(range.lo), count_below(range.hi)};
  }

  /// Whether these entries, at least one, are consecutive keys.
  [[nodiscard]] bool is_run(KeyRange entries) const {
    return key_at(entries.hi - 1) - key_at(entries.lo) == entries.hi - 1 - entries.lo;
  }
};

}  // namespace splitfuse::detail
