#pragma once

#include <optional>
#include <utility>

#include "cpu/kernels/matrix.hpp"

SPLITFUSE_TARGET_BEGIN

/// For a kernel that rounds some tiles to integers, and leaves the others to a matrix kernel.
/// Each form of a tile is made when a block first wants it.
template <class Exact>
class RoundingMatrixKernel : public Exact {
 protected:
  using Exact::ahead_;
  using Exact::Exact;
  using Exact::tile_keys_;

  void begin_unpacked(Prefetcher::Cursor ahead) {
    ahead_ = ahead;
    tile_fits_.reset();
    forget_packing();
  }
  void forget_packing() { has_exact_keys_ = has_exact_values_ = false; }

  /// Whether the block takes the rounded tile, which round() makes unless it returns false.
  /// Every key of a tile has a say in its rounding, so the block must see them all. A short tile
  /// may end where the work item's rows do, which depends on the rest of the batch.
  template <class Round>
  bool rounds_once(const Block& block, const KeyTile& tile, const Round& round) {
    if (tile.size() != tile_keys_ || block.seen != Seen::kPlain) return false;
    if (!tile_fits_) tile_fits_ = round();
    return *tile_fits_;
  }

  template <class S>
  void score_exactly(Block& block, const KeyTile& tile, KeyRange keys) {
    if (!std::exchange(has_exact_keys_, true)) {
      Prefetcher::Cursor again = ahead_;  // The rounds allow for one form of the keys.
      Exact::pack_tile_keys(tile, again);
    }
    Exact::template score<S>(block, tile, keys);
  }

  template <class S>
  void accumulate_exactly(Block& block, const KeyTile& tile, KeyRange keys) {
    if (!std::exchange(has_exact_values_, true)) Exact::pack_tile_values(tile);
    Exact::template accumulate<S>(block, tile, keys);
    Exact::catch_up();  // The next block may round the tile, in the same memory.
  }

 private:
  std::optional<bool> tile_fits_;
  bool has_exact_keys_ = false;
  bool has_exact_values_ = false;
};

SPLITFUSE_TARGET_END
