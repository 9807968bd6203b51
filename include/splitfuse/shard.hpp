#pragma once

#include <algorithm>
#include <cstdint>

namespace splitfuse {

/// One rank's share of every request's keys. Positions are dealt to `count` shards in runs of
/// `interleave`, and a shard stores its keys densely and in order. The default holds every key.
///
///     count 3, interleave 2:   position  0 1 2 3 4 5 6 7 8 9
///                              owner     0 0 1 1 2 2 0 0 1 1
///                              local     0 1 0 1 0 1 2 3 2 3
struct Shard {
  int64_t index = 0;
  int64_t count = 1;
  int64_t interleave = 1;

  [[nodiscard]] constexpr int64_t owner(int64_t position) const {
    return position / interleave % count;
  }

  /// How many of the first `length` positions lie here. For a position that does: its local index.
  [[nodiscard]] constexpr int64_t local_length(int64_t length) const {
    if (count == 1) return length;
    const int64_t round = count * interleave;
    return length / round * interleave +
           std::clamp(length % round - index * interleave, int64_t{0}, interleave);
  }

  /// The position of the key at a local index.
  [[nodiscard]] constexpr int64_t position(int64_t local_index) const {
    if (count == 1) return local_index;
    return (local_index / interleave * count + index) * interleave + local_index % interleave;
  }

  friend bool operator==(const Shard&, const Shard&) = default;
};

}  // namespace splitfuse
