#include "splitfuse/grid.hpp"

#include "core/require.hpp"
#include "parallel/grid_position.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse {

using parallel::GridPosition;

namespace {

constexpr int64_t kMaxAxis = int64_t{1} << 15;  // So that a rank fits an int.

HeadRange q_heads_of(const GridPosition& place, int64_t num_q_heads, int64_t first, int64_t count) {
  require_range("num_q_heads", num_q_heads, 1, limits::kMaxHeads);
  require(num_q_heads % place.tp == 0, "num_q_heads ({}) must be a multiple of tp ({})",
          num_q_heads, place.tp);
  const int64_t per_rank = num_q_heads / place.tp;
  return {first * per_rank, (first + count) * per_rank};
}

}  // namespace

parallel::GridPosition::GridPosition(const Grid& grid, int64_t rank)
    : pcp(grid.pcp), dcp(grid.dcp) {
  const int64_t num_ranks = grid.num_ranks();
  require_range("rank", rank, 0, num_ranks - 1);
  tp = num_ranks / pcp;
  p = rank / tp;
  t = rank % tp;
  d = t % dcp;
  shard = {.index = p * dcp + d, .count = pcp * dcp, .interleave = grid.interleave};
}

int64_t Grid::num_ranks() const {
  require_range("pcp", pcp, 1, kMaxAxis);
  require_range("dcp", dcp, 1, kMaxAxis);
  require_range("tp", tp, 0, kMaxAxis);
  require_range("interleave", interleave, 1, limits::kMaxLength);
  require(tp % dcp == 0, "tp ({}) must be a multiple of dcp ({})", tp, dcp);
  return pcp * (tp == 0 ? dcp : tp);
}

Shard Grid::shard(int64_t rank) const { return GridPosition(*this, rank).shard; }

HeadRange Grid::q_heads(int64_t rank, int64_t num_q_heads) const {
  const GridPosition place(*this, rank);
  return q_heads_of(place, num_q_heads, place.t, 1);
}

HeadRange Grid::group_q_heads(int64_t rank, int64_t num_q_heads) const {
  const GridPosition place(*this, rank);
  return q_heads_of(place, num_q_heads, place.t - place.d, dcp);
}

HeadRange Grid::kv_heads(int64_t rank, int64_t num_kv_heads) const {
  const GridPosition place(*this, rank);
  const int64_t num_groups = place.tp / dcp;
  require_range("num_kv_heads", num_kv_heads, 1, limits::kMaxHeads);
  require(num_kv_heads % num_groups == 0 || num_groups % num_kv_heads == 0,
          "num_kv_heads ({}) must be a multiple or a divisor of tp / dcp ({})", num_kv_heads,
          num_groups);
  return parallel::share_of_heads(num_kv_heads, place.t / dcp, num_groups);
}

}  // namespace splitfuse
