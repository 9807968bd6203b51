#pragma once

// The kernel for few rows. It multiplies values, and most keys, where they lie: it pads hardly any
// rows, and has no packing to repay.

#include <algorithm>
#include <bit>
#include <optional>
#include <tuple>
#include <type_traits>

#include "cpu/attention/softmax.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/products.hpp"
#include "cpu/kernels/streaming_scores.hpp"
#include "cpu/kernels/streaming_values.hpp"

SPLITFUSE_TARGET_BEGIN

/// A block's sums are [row][channel].
class StreamingKernel {
 public:
  static constexpr const char* kName = "streaming";
  static constexpr bool kIsAvailable = true;
  /// A tile's values are first read after its scores, so they can be prefetched during those. Ice
  /// Lake does better with the whole next tile, in longer streams: by up to a tenth for int8.
  static constexpr bool kReadsValuesLate = !Target::kFetchesWholeTiles;
  template <class S>
  static constexpr int kKeyStep = kAccumulators;

  /// The matrix kernel needs rows enough to repay its packing, and to outweigh their padding to
  /// whole vectors. On narrow vectors it pays sooner, most of all in int16. Where keys are
  /// converted in passing, it pays later, except for small heads.
  static bool serves(const Call& call, const Span& span) {
    const int64_t num_rows = call.rows_of(span);
    if (call.value_dim % kLanes != 0) return false;
    const int64_t padding = round_up(num_rows, kLanes) - num_rows;
    if (Target::kPacksEarly) {
      if (!Target::kInt16Matrix || may_round(call)) return num_rows <= kLanes + kLanes / 2;
      return num_rows <= 2 * kLanes || padding > num_rows / 12;
    }
    const bool pads_much = padding > num_rows / 16;
    return num_rows < (reads_in_place(call) && call.head_dim > 80 ? 14 : 4) * kLanes || pads_much;
  }
  static int64_t scratch_words(const Workspace& work) { return kMaxTileKeys * work.key_words; }

  StreamingKernel(const Call& call, const Workspace& work, int64_t num_rows, bool may_pair = true)
      : call_(call),
        work_(work),
        may_pair_(may_pair),
        by_channels_(scores_by_channels(call, num_rows)),
        staggers_(num_rows <= 4),
        words_(call, may_pair && keys_in_pairs(call)),
        unzips_keys_(may_unzip_keys(call)),
        tile_keys_(tile_keys_for(call.cache.keys.row_bytes, num_rows)) {}

  [[nodiscard]] int tile_keys() const { return tile_keys_; }
  [[nodiscard]] int query_words() const { return words_.stride; }
  [[nodiscard]] float* scores() const { return work_.scores; }
  static void catch_up() {}
  [[nodiscard]] int64_t row_stride() const { return work_.value_words; }
  [[nodiscard]] static int64_t channel_stride(const Block& /*block*/) { return 1; }
  [[nodiscard]] static const float* outputs_by_row(const Block& block) { return block.outputs; }

  [[nodiscard]] int max_width() const { return by_channels_ ? 4 : kLanes; }
  [[nodiscard]] int width_for(int num_rows) const {
    const int least = is_by_channels(num_rows) ? 1 : 4;
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(num_rows, least))));
  }

  template <class Use>
  SPLITFUSE_INLINE static void with_shape(const Block& block, const Use& use) {
    if (block.width == 1) return use(Shape<1>());
    if (block.width == 2) return use(Shape<2>());
    if (block.width == 4) return use(Shape<4>());
    if (block.width == 8) return use(Shape<std::min(8, kLanes)>());
    use(Shape<kLanes>());
  }

  void load_queries(const ItemRows& rows, const Block& block) const {
    rows.load_queries(block, words_, work_.staging);
    if (is_by_channels(block.width)) {
      return arrange_channels(work_.staging, block.width, block.num_rows, words_.stride,
                              unzips_keys_, block.queries);
    }
    arrange_quads(work_.staging, block.width, used_vectors(block), words_.stride, block.queries);
  }

  void begin_tile(KeyTile& tile, int num_rows, Prefetcher& prefetcher, const Ahead& ahead) {
    ahead_.between_loops(2 * kRoundsPerPause);
    if (&tile.source() != planned_.source || tile.padded_size() != planned_.size)
      plan_tiles_like(tile, num_rows);
    if (kReadsValuesLate && num_rows <= max_width()) {
      std::tie(ahead_, ahead_of_values_) = prefetcher.start(ahead, score_rounds_, value_rounds_);
    } else {
      ahead_ = prefetcher.start(ahead, score_rounds_ + value_rounds_);
    }
    if (!packs_keys_) return;
    pack_keys(tile, words_, work_.of_kernel, ahead_);
    for (int key = 0; key < tile.padded_size(); key += kPanel) {
      const float* panel = work_.of_kernel + key_offset(words_, key, 0);
      Stride(kCacheLine)
          .list(reinterpret_cast<const std::byte*>(panel), kPanel, tile.key_rows + key);
    }
  }

  template <class S>
  SPLITFUSE_INLINE void score(const Block& block, const KeyTile& tile, KeyRange keys) {
    if constexpr (S::kWidth <= 4) {
      if (ends_lightly_) ahead_ = {};
      if (is_by_channels(S::kWidth)) {
        return with_rows<S>(block, [&](auto rows) {
          with_key_decoder(tile, [&](auto pairs, auto decode) {
            score_by_channels<S, rows, pairs>(decode, block.queries, words_.num_words, tile, keys,
                                              writer_for(tile), ahead_);
          });
        });
      }
    }
    if constexpr (S::kWidth >= 4) {
      if (S::kWidth == kLanes && used_vectors(block) == 3) {
        return score_quads<S, std::min(3, S::kWidth / kQuads)>(block, tile, keys);
      }
      score_quads<S, S::kWidth / kQuads>(block, tile, keys);
    }
  }

  template <class S>
  SPLITFUSE_INLINE void accumulate(Block& block, const KeyTile& tile, KeyRange keys) {
    weigh<S>(block, tile, keys);
    add_weighted<S>(block, tile, keys);
  }

 protected:
  template <class S>
  static constexpr bool kMayPair = Target::kBf16Dot && (S::kWidth > 1);

  [[nodiscard]] ScoreWriter writer_for(const KeyTile& tile) const {
    return {work_.scores, tile.dynamic_key_scales(), call_.scale * kLog2E};
  }

  /// Of a block by quads, which has up to four vectors of rows.
  static int used_vectors(const Block& block) {
    return block.width == kLanes && block.num_rows <= 3 * kQuads ? 3 : block.width / kQuads;
  }

  template <class S, int Vectors>
  SPLITFUSE_INLINE void score_quads(const Block& block, const KeyTile& tile, KeyRange keys) {
    if constexpr (Target::kConvertsInPassing && S::kWidth > 4) {
      if (converts_keys_) return score_converted<S, Vectors>(block, tile, keys);
    }
    const auto multiply = words_.pairs ? score_by_quads<S, Target::kBf16Dot, Vectors>
                                       : score_by_quads<S, false, Vectors>;
    multiply(block.queries, words_, tile, packs_keys_ ? kPanel * kCacheLine : kCacheLine, keys,
             writer_for(tile), ahead_);
  }

  template <class S, int Vectors>
  SPLITFUSE_INLINE void score_converted(const Block& block, const KeyTile& tile, KeyRange keys) {
    const int64_t dim = call_.head_dim;
    with_decoder(tile.source().keys, tile.head, [&](auto decode) {
      if constexpr (Target::kShufflesKeys) {
        decode_and_score<S, Vectors>(decode, block.queries, dim, tile, keys, writer_for(tile),
                                     ahead_);
      } else {
        constexpr int kMostChannels = 192;  // A slice of the queries stays in the L1 cache.
        const int64_t slice = round_up(dim / ceil_div(dim, kMostChannels), kLanes);
        for (int64_t begin = 0; begin < dim; begin += slice) {
          convert_and_score<S, Vectors>(decode, block.queries, begin, std::min(begin + slice, dim),
                                        tile, keys, work_.of_kernel, writer_for(tile), ahead_);
        }
      }
    });
  }

  template <class S>
  SPLITFUSE_INLINE void weigh(Block& block, const KeyTile& tile, KeyRange keys) {
    const auto fold =
        value_pairs_ ? softmax<S, kMayPair<S>, kKeyStep<S>> : softmax<S, false, kKeyStep<S>>;
    ahead_.between_loops(kRoundsPerPause);
    fold(block, tile.dynamic_value_scales(), keys, work_);
    if (ahead_of_values_) ahead_ = *ahead_of_values_;
    ahead_.between_loops(kRoundsPerPause);
  }

  template <class S>
  SPLITFUSE_INLINE void add_weighted(const Block& block, const KeyTile& tile, KeyRange keys) {
    with_value_decoder<kMayPair<S>>(tile, [&](auto pairs, auto decode) {
      add_values<pairs>(decode, {block, work_.weights, tile, keys, staggers_}, ahead_);
    });
  }

  /// Calls use(rows) with the number of rows that a round takes, as a constant.
  template <class S, class Use>
  SPLITFUSE_INLINE static void with_rows(const Block& block, const Use& use) {
    if constexpr (S::kWidth == 4) {
      if (block.num_rows == 3) return use(std::integral_constant<int, 3>());
    }
    use(std::integral_constant<int, std::min(S::kWidth, 4)>());
  }

  template <class Use>
  SPLITFUSE_INLINE void with_key_decoder(const KeyTile& tile, const Use& use) const {
    if constexpr (kUnzips) {
      if (unzips_keys_) return with_unzipping_decoder(tile.source().keys, use);
    }
    if constexpr (WideE4m3Decoder::kIsAvailable) {
      if (WideE4m3Decoder::reads(tile.source().keys))
        return use(std::false_type(), WideE4m3Decoder());
    }
    with_keys(tile.source().keys, tile.head, words_.pairs, use);
  }

  template <bool MayPair, class Use>
  SPLITFUSE_INLINE void with_value_decoder(const KeyTile& tile, const Use& use) const {
    if constexpr (kUnzips) {
      if (may_unzip(tile.source().values)) return with_unzipping_decoder(tile.source().values, use);
    }
    if constexpr (WideE4m3Decoder::kIsAvailable) {
      if (WideE4m3Decoder::reads(tile.source().values))
        return use(std::false_type(), WideE4m3Decoder());
    }
    with_values<MayPair>(tile, value_pairs_, use);
  }

  /// Where conversions compete with the products.
  static constexpr bool kUnzips = Target::kSplitsBf16;
  /// The prefetcher also steps around the softmax and between tiles, where its queue would run dry.
  /// That is worth 2 to 5% of a decode on Zen 5.
  static constexpr int kRoundsPerPause = 3;

  static bool may_unzip(const PagedRows& paged) {
    return kUnzips &&
           (!paged || UnzippingDecoder::reads(paged) || UnzippingFloat8Table::reads(paged));
  }

  static bool may_unzip_keys(const Call& call) {
    return may_unzip(call.cache.keys) && may_unzip(call.sinks.keys) &&
           may_unzip(call.new_kv.keys) && !call.converts_rows();
  }

  template <class Use>
  SPLITFUSE_INLINE static void with_unzipping_decoder(const PagedRows& paged, const Use& use) {
    if constexpr (Target::kByteTables) {
      if (is_float8(paged)) return use(std::false_type(), UnzippingFloat8Table::of(paged, 0));
    }
    use(std::false_type(), UnzippingDecoder());
  }

  static bool has_whole_vectors(const Call& call) {
    return !call.cache.rope && call.head_dim % kLanes == 0;
  }

  /// Whether blocks of any size do without packed keys. On Ice Lake and Zen 5, converting them for
  /// each block is faster.
  static bool reads_in_place(const Call& call) {
    return Target::kConvertsInPassing && has_whole_vectors(call) && !keys_in_pairs(call);
  }

  /// Of a block with so many rows.
  [[nodiscard]] bool is_by_channels(int num_rows) const {
    return by_channels_ || (num_rows <= 4 && reads_in_place(call_));
  }

  /// Converting or padding keys for each of two blocks is still a tenth faster than packing them
  /// once.
  static bool scores_by_channels(const Call& call, int64_t num_rows) {
    const bool packs = !is_whole_lines(call.cache, KeyWords(call, keys_in_pairs(call)));
    return num_rows <= (packs ? 8 : 4) && has_whole_vectors(call);
  }

  /// A tile costs some 600 cycles whatever its length, but should leave room in the L1 cache. With
  /// many rows it matters more that their sums are loaded and stored less often. Narrow vectors
  /// gain nothing from the longest tiles.
  static int tile_keys_for(int64_t key_bytes, int64_t num_rows) {
    if (!Target::kLongTiles) {
      if (key_bytes > 512) return num_rows > 8 ? 32 : 16;
      return key_bytes <= Target::kLongTileKeyBytes || num_rows > 8 ? 64 : 32;
    }
    if (key_bytes > 512) return num_rows > 8 ? 64 : 32;
    return key_bytes <= (num_rows > 4 ? 384 : Target::kLongTileKeyBytes) ? 128 : 64;
  }

  static bool is_whole_lines(const KeySource& source, const KeyWords& words) {
    return source.keys.format == (words.pairs ? &kBFloat16Format : &kFloat32Format) &&
           source.keys.row_bytes == words.stride * 4 && !source.rope;
  }

  [[gnu::noinline]] void plan_tiles_like(const KeyTile& tile, int num_rows) {
    planned_ = {&tile.source(), tile.padded_size()};
    value_pairs_ = may_pair_ && values_in_pairs(call_, tile.source());
    const bool is_ready = by_channels_ || is_whole_lines(tile.source(), words_);
    converts_keys_ = !is_ready && reads_in_place(call_);
    packs_keys_ = !is_ready && !converts_keys_;
    score_rounds_ = packs_keys_ ? packing_rounds(tile, words_) : 0;
    value_rounds_ = 2 * kRoundsPerPause;
    add_rounds(num_rows / max_width(), max_width());
    ends_lightly_ = Target::kConvertsInPassing && num_rows > kLanes && (num_rows - 1) % kLanes < 4;
    if (num_rows % max_width() != 0 && !ends_lightly_) add_rounds(1, num_rows % max_width());
  }

  /// The most that some blocks take for a tile.
  void add_rounds(int num_blocks, int num_rows) {
    const int keys = planned_.size;
    const int width = width_for(num_rows);
    const int64_t for_scores =
        is_by_channels(width)
            ? keys * ceil_div(words_.num_words, kLanes) / std::min(kLanes / width, 4)
            : keys * width * words_.stride / (kAccumulators * kLanes);
    // Passes of eight rows take no more than two of four.
    const int per_step = num_rows / 4 * value_rounds(4, call_.value_dim) +
                         (num_rows % 4 == 0 ? 0 : value_rounds(num_rows % 4, call_.value_dim));
    const int steps = value_pairs_ && width > 1 ? keys / 2 : keys;
    score_rounds_ += num_blocks * (for_scores + kRoundsPerPause);
    value_rounds_ += num_blocks * (steps * per_step + kRoundsPerPause);
  }

  const Call& call_;
  Workspace work_;
  bool may_pair_;
  bool by_channels_;  ///< For all blocks.
  bool staggers_;     ///< Not where more rows read a value again, and the CPU's prefetcher helps.
  KeyWords words_;
  bool unzips_keys_;
  int tile_keys_;
  // What follows from a tile's source and size, which seldom change.
  struct {
    const KeySource* source = nullptr;
    int size = 0;
  } planned_;
  bool value_pairs_ = false;
  bool converts_keys_ = false;
  bool packs_keys_ = false;
  /// With a block of few rows, which leaves prefetching to the others.
  bool ends_lightly_ = false;
  uint32_t score_rounds_ = 0;
  uint32_t value_rounds_ = 0;

  Prefetcher::Cursor ahead_;
  /// A lone block takes this one for its second product, so that the values come during the first.
  std::optional<Prefetcher::Cursor> ahead_of_values_;
};

SPLITFUSE_TARGET_END
