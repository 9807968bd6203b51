#pragma once

// The algorithm: for each tile of keys and each block of rows, score, apply the rules, accumulate.
// A kernel supplies the two products and the layout that they want.

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "backend/item_queue.hpp"
#include "cpu/attention/converted_rows.hpp"
#include "cpu/attention/kernel.hpp"
#include "cpu/attention/long_sums.hpp"
#include "cpu/attention/non_finite_values.hpp"
#include "cpu/attention/results.hpp"
#include "cpu/attention/score_rules.hpp"
#include "cpu/attention/slices.hpp"
#include "cpu/attention/tile_walk.hpp"

SPLITFUSE_TARGET_BEGIN

template <Kernel K>
class Attention {
 public:
  Attention(const Call& call, const WorkItem& item, const KeyList& list, const Workspace& work,
            int64_t span_rows)
      : call_(call),
        item_(item),
        list_(list),
        work_(work),
        kernel_(call, work, span_rows),
        rows_(call, item, list),
        rules_(call, item, list, rows_),
        long_sums_(call, item, work, stretch_keys()),
        converted_(call, work),
        blocks_per_head_(static_cast<int>(ceil_div(item.num_rows, kernel_.max_width()))),
        blocks_(work.blocks, item.num_heads * blocks_per_head_) {}

  /// With a queue, the end of this item fetches the start of the worker's next.
  void run(ItemQueue* queue) {
    TileWalk walk(call_, item_, list_, kernel_.tile_keys());
    if constexpr (TakesPlainRuns<K>) {
      start_blocks();
      attend_plain_run(walk);
      prefetch_opening(walk);
    } else {
      // This arrives as the queries load.
      if (queue == nullptr || !queue->was_foreseen()) prefetch_opening(walk);
      start_blocks();
    }
    walk.narrow_to(seen_by_any_);
    attend_tiles(walk, queue);
    finish_blocks();
  }

 private:
  [[nodiscard]] int stretch_keys() const {
    return TakesPlainRuns<K> ? Slices::kMaxKeys : LongSums::kTilesPerStretch * kernel_.tile_keys();
  }

  /// Prefetching is spread over all blocks, so with several the first would wait for its values.
  [[nodiscard]] bool reads_values_late() const {
    return K::kReadsValuesLate && blocks_per_head_ == 1;
  }

  void prefetch_opening(const TileWalk& walk) {
    if (!walk.first().keys.empty())
      prefetcher_.start(walk.opening(reads_values_late()), 1).advance(1);
  }

  void attend_tiles(const TileWalk& walk, ItemQueue* queue) {
    std::optional<TileWalk> next_walk;
    const auto following = [&]() -> const TileWalk* {
      const WorkItem* next = queue != nullptr ? queue->foresee() : nullptr;
      if (next == nullptr) return nullptr;
      return &next_walk.emplace(call_, *next, KeyList(), kernel_.tile_keys());
    };
    KeyTile tile;
    for (Region current = walk.first(); !current.keys.empty();) {
      const Region next = walk.after(current);
      if (is_seen(current)) {
        tile.locate(current);
        if (call_.basis && &tile.source() != &call_.cache) converted_.convert(tile);
        attend_tile(tile, walk.ahead_of(current, next, reads_values_late(), following));
      }
      current = next;
    }
  }

  /// Takes the keys that all rows see out of the walk, with the few after them that causality hides
  /// from some, and attends them a stretch at a time.
  void attend_plain_run(TileWalk& walk) {
    Region left = walk.take_cached(std::min(seen_by_any_.hi, seen_by_all_.hi + Slice::kKeyStep));
    while (!left.keys.empty()) {
      Region part = left;
      left.keys.lo = part.keys.hi = std::min(left.keys.lo + stretch_keys(), left.keys.hi);
      if (long_sums_.is_needed())
        for (Block& block : blocks_) enter_stretch(block, long_sums_.stretch_of(part));
      kernel_.attend_plain(blocks_, part, list_.stands_for);
    }
  }

  void finish_blocks() {
    const Results results(call_, item_, rows_);
    if (kernel_.row_stride() == 1 && !long_sums_.is_needed() && results.can_write_columns()) {
      for (const Block& block : blocks_) results.write_columns(block);
      return;
    }
    for (Block& block : blocks_) {
      const float* outputs = kernel_.outputs_by_row(block);
      if (long_sums_.is_needed()) outputs = long_sums_.finish(block, outputs);
      results.write_rows(block, outputs, work_.value_words);
    }
  }

  void start_blocks() {
    Block* block = work_.blocks;
    float* free = work_.rows;
    for (int head = item_.first_head; head < item_.first_head + item_.num_heads; ++head) {
      for (int row = 0; row < item_.num_rows; row += kernel_.max_width(), ++block) {
        block->head = head;
        block->first_row = item_.first_row + row;
        block->num_rows = std::min(item_.num_rows - row, kernel_.max_width());
        block->width = kernel_.width_for(block->num_rows);
        block->queries = free;
        block->outputs = block->queries + block->width * kernel_.query_words();
        free = block->outputs + block->width * work_.value_words;
      }
    }
    for (Block& each : blocks_) {
      if (&each != &blocks_.back()) rows_.prefetch(*(&each + 1), call_.q);
      rows_.start(each);
      if (long_sums_.is_needed()) long_sums_.start(each);
      std::fill_n(each.outputs, each.width * work_.value_words, 0.0F);
      kernel_.load_queries(rows_, each);
      seen_by_any_ = seen_by_any_ | each.seen_by_any;
      seen_by_all_ = seen_by_all_ & each.seen_by_all;
    }
  }

  [[nodiscard]] std::span<Block> blocks_of(const Region& tile) const {
    return blocks_.subspan((tile.head - item_.first_head) * blocks_per_head_, blocks_per_head_);
  }

  /// Classifies the tile for each block.
  SPLITFUSE_INLINE bool is_seen(const Region& tile) {
    bool by_any = false;
    is_masked_ = false;
    for (Block& block : blocks_of(tile)) {
      rules_.classify(block, tile);
      by_any |= block.seen != Seen::kHidden;
      is_masked_ |= block.is_masked;
    }
    return by_any;
  }

  void attend_tile(KeyTile& tile, const Ahead& ahead) {
    non_finite_.clear();
    if (!tile.segment->is_sinks) {
      const KeyRange safe = is_masked_ ? KeyRange{} : seen_by_all_;
      if (!safe.contains(tile.keys)) non_finite_.take_from(tile, safe);
    }
    rules_.prepare(tile);
    kernel_.begin_tile(tile, item_.num_rows, prefetcher_, ahead);

    for (Block& block : blocks_of(tile)) {
      if (block.seen == Seen::kHidden) continue;
      if (long_sums_.is_needed()) enter_stretch(block, long_sums_.stretch_of(tile));
      // Its last products hide the wait for the place of its results.
      if (tile.keys.hi >= block.seen_by_any.hi) rows_.prefetch(block, call_.out);
      K::with_shape(block, [&](auto shape) { attend_block<decltype(shape)>(block, tile); });
    }
    kernel_.catch_up();
  }

  void enter_stretch(Block& block, int32_t stretch) {
    if (std::exchange(block.stretch, stretch) == stretch) return;
    long_sums_.take_from(block, kernel_.outputs_by_row(block));
  }

  template <class S>
  SPLITFUSE_INLINE void attend_block(Block& block, const KeyTile& tile) {
    const KeyRange range = tile.segment->is_sinks ? tile.keys : tile.keys & block.seen_by_any;
    constexpr int kStep = K::template kKeyStep<S>;
    const KeyRange keys{static_cast<int32_t>(round_down(range.lo - tile.keys.lo, kStep)),
                        static_cast<int32_t>(round_up(range.hi - tile.keys.lo, kStep))};
    kernel_.template score<S>(block, tile, keys);
    if (rules_.apply<S>(block, tile, keys, kernel_.scores())) block.knows_tile_max = false;
    kernel_.template accumulate<S>(block, tile, keys);
    if (!non_finite_.empty()) {
      kernel_.catch_up();
      non_finite_.add_to(block, tile, keys, kernel_.scores(), kernel_.row_stride(),
                         kernel_.channel_stride(block));
    }
  }

  const Call& call_;
  const WorkItem& item_;
  const KeyList& list_;
  const Workspace& work_;
  K kernel_;
  ItemRows rows_;
  ScoreRules rules_;
  LongSums long_sums_;
  ConvertedRows converted_;
  NonFiniteValues non_finite_;
  Prefetcher prefetcher_;
  int blocks_per_head_;
  std::span<Block> blocks_;
  bool is_masked_ = false;  ///< For any block, in this tile.
  KeyRange seen_by_any_;
  KeyRange seen_by_all_{0, INT32_MAX};
};

SPLITFUSE_TARGET_END
