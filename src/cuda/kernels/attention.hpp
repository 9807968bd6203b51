#pragma once

// The attention kernel: a block walks an item's keys tile by tile, for one KV head.
//
// There is one tile of keys and one of values in shared memory. The values arrive while the warps
// score the keys, and the next keys while they add the values.

#include "cuda/kernels/finish.hpp"
#include "cuda/kernels/warp_rows.hpp"

namespace splitfuse::detail::cuda {

template <DType kElement, int kDim, Shape kShape>
class Attention {
  static constexpr int kRows = kItemRows<kShape>;
  /// The warps that share a row.
  static constexpr int kSharers = kWarps * kWarpRows / kRows;
  /// The widest rows' sums leave registers for only half as many scores.
  static constexpr int kTileKeys = kShape == kPrefill && kDim == 256 ? 32 : 64;
  static constexpr int kWarpKeys = kTileKeys / kSharers;
  /// The rows that a block copies with one instruction.
  static constexpr int kPassRows = kThreads / 8;
  using Warp = WarpRows<kElement, kDim, kWarpKeys>;

 public:
  using Arguments = AttentionArguments;

  /// Left to itself, ptxas spills some of these kernels' registers to fit one more block.
  static constexpr int kResidentBlocks = kShape == kPrefill ? 2 : kDim == 64 ? 4 : 0;

  struct Tiles {
    SharedRow<kDim> queries[kRows], keys[kTileKeys], values[kTileKeys];
  };
  union Shared {
    Tiles tiles;
    SharedPartial<kDim> partials[kWarps * kWarpRows];  ///< After the last tile.
  };

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    if (!step_fits(call)) return;
    const Step& step = *call.step;
    for (int64_t number = block_index(); number < step.num_items[kShape] * call.num_kv_heads;
         number += num_blocks()) {
      const Attention block(call, step.items[kShape][number / call.num_kv_heads],
                            static_cast<int>(number % call.num_kv_heads));
      block.attend();
      sync_block();  // The partial results are here.
      block.store_rows();
      sync_block();  // They are no longer read.
    }
  }

 private:
  /// Tiles of sinks come first, with negative numbers. Only the first key split has them.
  SPLITFUSE_DEVICE Attention(const Arguments& call, const Item& item, int kv_head)
      : call_(call),
        item_(item),
        pages_(call.step->pages + item.first_page),
        kv_head_(kv_head),
        first_tile_(item.split == 0 ? -tiles_for(call.num_sinks) : 0) {}

  static SPLITFUSE_DEVICE Shared& shared() { return *static_cast<Shared*>(shared_memory()); }
  static SPLITFUSE_DEVICE int own_row(int pass) { return pass * kPassRows + thread_index() / 8; }
  static SPLITFUSE_DEVICE int tiles_for(int keys) { return (keys + kTileKeys - 1) / kTileKeys; }

  /// Among the sinks, or among the item's keys.
  [[nodiscard]] SPLITFUSE_DEVICE int first_key_of(int tile) const {
    return (tile < 0 ? tile - first_tile_ : tile) * kTileKeys;
  }

  /// Rows past the item's last repeat that one.
  [[nodiscard]] SPLITFUSE_DEVICE QueryRow query_row(int row) const {
    const int member = item_.first_member + (row < item_.num_rows ? row : item_.num_rows - 1);
    return {item_.first_index + member / call_.group,
            kv_head_ * call_.group + member % call_.group};
  }

  /// Calls visit(pass, row, chunk) for this thread's part of some rows. Eight threads take a row,
  /// and so read 128 bytes in one piece.
  template <int kCount, class Visit>
  static SPLITFUSE_DEVICE void for_own_chunks(const Visit& visit) {
    SPLITFUSE_UNROLLED
    for (int pass = 0; pass < kCount / kPassRows; ++pass) {
      SPLITFUSE_UNROLLED
      for (int chunk = 0; chunk < kDim / kChunkNumbers; chunk += 8) {
        visit(pass, own_row(pass), chunk + thread_index() % 8);
      }
    }
  }

  /// Starts to copy source_of(row) to the first `count` rows, and zeros to the rest.
  template <int kCount, class SourceOf>
  static SPLITFUSE_DEVICE void load_rows(SharedRow<kDim> (&rows)[kCount], int count,
                                         const SourceOf& source_of) {
    // The look-ups come first, so that their latencies overlap.
    const Chunk* sources[kCount / kPassRows];
    SPLITFUSE_UNROLLED
    for (int pass = 0; pass < kCount / kPassRows; ++pass) {
      const int row = own_row(pass) < count ? own_row(pass) : count - 1;
      sources[pass] = reinterpret_cast<const Chunk*>(source_of(row));
    }
    for_own_chunks<kCount>([&](int pass, int row, int chunk) {
      copy_async(&rows[row][chunk], sources[pass] + chunk, row < count);
    });
  }

  /// Of one of the item's keys, counted from its first.
  [[nodiscard]] SPLITFUSE_DEVICE const std::byte* cached_row(const Rows& cached, int key) const {
    const uint32_t slot = item_.first_slot + key;
    return row_at(cached, pages_[slot / call_.page_size], slot % call_.page_size, kv_head_);
  }

  /// Nothing outside the item's keys is read, not even an entry of the page table.
  SPLITFUSE_DEVICE void load_tile(SharedRow<kDim> (&rows)[kTileKeys], int tile, const Rows& cached,
                                  const Rows& sinks) const {
    const int first = first_key_of(tile);
    if (tile < 0) {
      return load_rows(rows, call_.num_sinks - first,
                       [&](int row) { return row_at(sinks, 0, first + row, kv_head_); });
    }
    load_rows(rows, item_.keys.hi - item_.keys.lo - first,
              [&](int row) { return cached_row(cached, first + row); });
  }

  /// In the chunks that this thread has copied, if the tile has keys that only some rows see.
  /// Returns whether it cleared any number.
  SPLITFUSE_DEVICE bool clear_non_finite_values(int tile) const {
    const int first = item_.keys.lo + tile * kTileKeys;
    const int end = first + kTileKeys < item_.keys.hi ? first + kTileKeys : item_.keys.hi;
    if (tile < 0 || (item_.seen_by_all.lo <= first && end <= item_.seen_by_all.hi)) return false;
    bool cleared = false;
    for_own_chunks<kTileKeys>([&](int /*pass*/, int row, int chunk) {
      cleared |= clear_non_finite<kElement>(shared().tiles.values[row][chunk]);
    });
    return cleared;
  }

  /// With keys and positions that count from the item's first key.
  [[nodiscard]] SPLITFUSE_DEVICE RowRules rules_of(int row) const {
    const QueryRow query = query_row(row);
    const Token token = call_.step->tokens[item_.request.first_token + query.index];
    const Keys keys = item_.keys;
    const Rows& slopes = call_.alibi_slopes;
    return {
        {token.visible.lo - keys.lo,
         (token.visible.hi < keys.hi ? token.visible.hi : keys.hi) - keys.lo},
        token.position - keys.lo,
        slopes.data == nullptr ? 0 : load_number(row_at(slopes, 0, 0, query.head), slopes.dtype)};
  }

  /// The same for the warp's keys of one tile, which start at `first_key` within it.
  [[nodiscard]] SPLITFUSE_DEVICE RowRules in_tile(RowRules rules, int tile, int first_key) const {
    if (tile < 0) rules.visible = {0, call_.num_sinks};
    const int first = first_key_of(tile) + first_key;
    return {
        {rules.visible.lo - first, rules.visible.hi - first}, rules.position - first, rules.slope};
  }

  /// Leaves each warp's partial results in shared memory.
  SPLITFUSE_DEVICE void attend() const {
    Tiles& tiles = shared().tiles;
    const int end_tile = tiles_for(item_.keys.hi - item_.keys.lo);
    load_rows(tiles.queries, kRows,
              [&](int row) { return row_at(call_.q, call_, item_.request, query_row(row)); });
    if (first_tile_ < end_tile) load_tile(tiles.keys, first_tile_, call_.keys, call_.sink_keys);

    const int first_row = warp_index() / kSharers * kWarpRows;
    const int first_key = warp_index() % kSharers * kWarpKeys;
    const RowRules of_item[] = {rules_of(first_row + Warp::lane_row()),
                                rules_of(first_row + Warp::lane_row() + 8)};
    Warp warp;
    for (int tile = first_tile_; tile < end_tile; ++tile) {
      const RowRules rules[] = {in_tile(of_item[0], tile, first_key),
                                in_tile(of_item[1], tile, first_key)};
      const auto sees_some = [](Keys keys) { return keys.lo < kWarpKeys && keys.hi > 0; };
      const bool is_seen = first_row < item_.num_rows &&
                           any_lane(sees_some(rules[0].visible) || sees_some(rules[1].visible));

      wait_for_copies();
      sync_block();  // The keys are here, and the last values are no longer read.
      load_tile(tiles.values, tile, call_.values, call_.sink_values);
      typename Warp::Scores scores = {};
      if (is_seen) Warp::score(tiles.queries + first_row, tiles.keys + first_key, scores);

      wait_for_copies();
      // After this barrier the values are here, and the keys are no longer read.
      const bool has_non_finite = any_thread(clear_non_finite_values(tile));
      if (tile + 1 < end_tile) load_tile(tiles.keys, tile + 1, call_.keys, call_.sink_keys);
      if (!is_seen) continue;
      const auto sees_all = [](Keys keys) { return keys.lo <= 0 && keys.hi >= kWarpKeys; };
      const bool hides_keys = any_lane(!sees_all(rules[0].visible) || !sees_all(rules[1].visible));
      Warp::apply(call_, rules, tile >= 0 && call_.alibi_slopes.data != nullptr, hides_keys,
                  scores);
      warp.accumulate(scores, tiles.values + first_key);
      if (!has_non_finite) continue;
      warp.add_non_finite(rules, [&](int key) {
        return cached_row(call_.values, first_key_of(tile) + first_key + key);
      });
    }
    wait_for_copies();  // An item may have no tile.
    sync_block();       // The tiles are no longer read.
    warp.store(shared().partials + warp_index() * kWarpRows);
  }

  /// A warp takes a row: it merges what its sharers left, and the sink logit as one more part.
  SPLITFUSE_DEVICE void store_rows() const {
    constexpr int kCount = kDim / kLanes;
    const int lane = lane_index();
    const Rows& logits = call_.sink_logits;
    for (int row = warp_index(); row < item_.num_rows; row += kWarps) {
      const QueryRow query = query_row(row);
      const Weight logit{item_.split == 0 && logits.data != nullptr
                             ? load_number(row_at(logits, 0, 0, query.head), logits.dtype)
                             : -kInfinity,
                         1};
      const auto part_at = [&](int part) { return shared().partials[part * kWarpRows + row]; };
      const Partial<kCount> whole = merge_parts<kCount>(
          kSharers + 1,
          [&](int part) {
            return part == kSharers ? logit : Weight{part_at(part)[kDim], part_at(part)[kDim + 1]};
          },
          [&](int part, int index) {
            return part == kSharers ? 0 : part_at(part)[lane + index * kLanes];
          });
      if (item_.request.num_splits == 1) {
        store_result(call_, item_.request, query, lane, whole);
        continue;
      }
      float* partial = partial_at(call_, item_.request, query, item_.split);
      SPLITFUSE_UNROLLED
      for (int index = 0; index < kCount; ++index)
        partial[lane + index * kLanes] = whole.sums[index];
      if (lane == 0) {
        partial[kDim] = whole.weight.largest;
        partial[kDim + 1] = whole.weight.sum;
      }
    }
  }

  const Arguments& call_;
  const Item& item_;
  const int32_t* pages_;
  int kv_head_;
  int first_tile_;
};

}  // namespace splitfuse::detail::cuda
