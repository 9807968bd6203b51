#pragma once

#include <algorithm>
#include <cstdint>

#include "splitfuse/shard.hpp"

namespace splitfuse::detail::parallel {

/// Positions, rows or local indices [begin, end), with begin <= end.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return begin == end; }
  [[nodiscard]] bool contains(int64_t index) const { return begin <= index && index < end; }
};

inline Interval overlap(Interval a, Interval b) {
  const Interval both{std::max(a.begin, b.begin), std::min(a.end, b.end)};
  return both.begin < both.end ? both : Interval{};
}

/// The smallest interval around both.
inline Interval hull(Interval a, Interval b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

/// Where a shard keeps those of `positions` that it owns.
inline Interval local_indices(const Shard& shard, Interval positions) {
  return {shard.local_length(std::max<int64_t>(positions.begin, 0)),
          shard.local_length(std::max<int64_t>(positions.end, 0))};
}

}  // namespace splitfuse::detail::parallel
