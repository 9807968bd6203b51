#pragma once

#include <cstdint>

#include "splitfuse/grid.hpp"
#include "splitfuse/shard.hpp"

namespace splitfuse::detail::parallel {

/// Where one rank stands in a checked grid.
struct GridPosition {
  GridPosition() = default;
  GridPosition(const Grid& grid, int64_t rank);

  /// The rank of this one's group that has these indices.
  [[nodiscard]] int peer(int64_t pcp_index, int64_t dcp_index) const {
    return static_cast<int>(pcp_index * tp + t - d + dcp_index);
  }
  [[nodiscard]] int holder(int64_t shard_index) const {
    return peer(shard_index / dcp, shard_index % dcp);
  }

  int64_t pcp = 1;
  int64_t dcp = 1;
  int64_t tp = 1;
  int64_t p = 0;
  int64_t d = 0;
  int64_t t = 0;
  Shard shard;
};

/// Part `index` of `num_heads` heads among `count` holders, which share heads if they outnumber
/// them. One of the two numbers divides the other.
constexpr HeadRange share_of_heads(int64_t num_heads, int64_t index, int64_t count) {
  const int64_t begin = index * num_heads / count;
  return {begin, begin + (num_heads > count ? num_heads / count : 1)};
}

}  // namespace splitfuse::detail::parallel
