#pragma once

#include <concepts>
#include <span>

#include "cpu/attention/item_rows.hpp"
#include "cpu/attention/prefetcher.hpp"

SPLITFUSE_TARGET_BEGIN

/// A kernel supplies the two products, QK and PV, and the layout of a block's queries and sums.
/// To keep results invariant, each choice that changes a bit must follow from the call and the
/// span.
template <class K, class S = Shape<kLanes>>
concept Kernel = requires(K kernel, const Call& call, const Span& span, const Workspace& work,
                          const ItemRows& rows, Block& block, KeyTile& tile, KeyRange keys,
                          Prefetcher& prefetcher, const Ahead& ahead, int num_rows) {
  K::kName;             // For `stats()`.
  K::kIsAvailable;      // Whether this target has its instructions.
  K::kReadsValuesLate;  // Whether a tile's values may still be on their way during its scores.
  K::serves(call, span);
  K::scratch_words(work);   // What it needs at `work.of_kernel`.
  K(call, work, num_rows);  // With the rows of the whole span.

  kernel.tile_keys();          // A power of two, from 16 to `kMaxTileKeys`.
  kernel.max_width();          // A block's rows: a power of two, from 4 to two vectors.
  kernel.width_for(num_rows);  // Those of a smaller block, padded.
  K::with_shape(block, [](auto /*Shape<block.width>*/) {});
  K::template kKeyStep<S>;  // `keys` below are multiples of this, which divides `kKeyPadding`.

  kernel.query_words();  // Of a row at `block.queries`: see `kQueryForms`.
  kernel.load_queries(rows, block);
  kernel.begin_tile(tile, num_rows, prefetcher, ahead);
  kernel.template score<S>(block, tile, keys);       // Scaled and in base 2.
  kernel.scores();                                   // Where they now are.
  kernel.template accumulate<S>(block, tile, keys);  // `softmax`, then weights times values.
  kernel.catch_up();    // Until this, `accumulate` may put off its work.
  kernel.row_stride();  // Both are those of `block.outputs`.
  kernel.channel_stride(block);
  { kernel.outputs_by_row(block) } -> std::same_as<const float*>;  // [row][work.value_words]
};

/// A kernel may also take the first cached keys of an item as one run, without tiles or rules. It
/// must then serve only spans whose rules `are_plain`, with one block to a head, and hide the keys
/// past the end of a row's range itself. The blocks' sums are 0 before a run.
template <class K>
concept TakesPlainRuns = requires(K kernel, std::span<Block> blocks, const Region& keys,
                                  const KeyList& list) {
  kernel.attend_plain(blocks, keys, list.stands_for);
};

SPLITFUSE_TARGET_END
