#pragma once

// A mask or a bias, for one block and tile at a time.

#include <algorithm>

#include "cpu/attention/item_rows.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/attention/mask_rows.hpp"

SPLITFUSE_TARGET_BEGIN

class TileMasks {
 public:
  TileMasks(const Call& call, const ItemRows& rows, const KeyOrder& order, const KeyList& list)
      : call_(call), rows_(rows), order_(order), list_(list) {}

  /// By the mask and the bias alone.
  [[nodiscard, gnu::noinline]] Seen classify(const Block& block, KeyRange keys) const {
    if (!list_.is_run(keys)) return Seen::kMixed;  // The keys between them could be very many.
    const int64_t begin = position_of(keys.lo);
    const int64_t end = position_of(keys.hi - 1) + 1;
    const auto all_match = [&](const TokenInput& array, Pattern pattern) {
      const std::byte* last = nullptr;
      bool do_match = true;
      rows_.for_each(block, [&](int /*row*/, const Token& token, int head) {
        const std::byte* row = array.at(token.place, head);
        if (do_match && row != last)
          do_match = MaskRow(array, row).skip(pattern, begin, end) == end;
        last = row;
      });
      return do_match;
    };
    Seen seen = Seen::kPlain;
    for (const TokenInput* array : {&call_.mask, &call_.bias}) {
      if (!*array || all_match(*array, Pattern::plain(array->dtype))) continue;
      if (all_match(*array, Pattern::hidden(array->dtype))) return Seen::kHidden;
      seen = Seen::kMixed;
    }
    return seen;
  }

  /// `keys` are indices in the tile. Scores up to a vector of keys around them may change too.
  template <class S>
  [[gnu::noinline]] void apply(const Block& block, const KeyTile& tile, KeyRange keys,
                               float* scores) const {
    const Floats hidden = splat(-kInfinity);
    if (call_.bias) {
      for_each_vector<S>(
          call_.bias, block, tile, keys, scores, [&](Floats score, Floats bias, int vector) {
            return bias == hidden ? hidden : score + to_base_2(bias * block.bias_scale[vector]);
          });
    }
    if (call_.mask) {
      for_each_vector<S>(
          call_.mask, block, tile, keys, scores,
          [&](Floats score, Floats flag, int /*vector*/) { return flag == 0.0F ? hidden : score; });
    }
  }

 private:
  [[nodiscard]] int64_t position_of(int32_t entry) const {
    return order_.position(list_.key_at(entry));
  }

  SPLITFUSE_INLINE static Floats to_base_2(Floats x) {
    const Floats shift = as<Floats>((as<Bits>(x) & 0x80000000) | as<Bits>(splat(kShiftBeyond)));
    return abs(x) <= kLargestScaled ? x * kLog2E : x + shift;
  }

  /// Replaces each vector of scores by change(scores, their elements of `array`, vector of rows).
  template <class S, class Change>
  SPLITFUSE_INLINE void for_each_vector(const TokenInput& array, const Block& block,
                                        const KeyTile& tile, KeyRange keys, float* scores,
                                        const Change& change) const {
    constexpr int kRows = std::min(S::kWidth, kLanes);
    const std::byte* rows[S::kWidth];
    rows_.for_each(block, [&](int row, const Token& token, int head) {
      rows[row] = array.at(token.place, head);
    });
    std::fill(rows + block.num_rows, rows + S::kWidth, rows[block.num_rows - 1]);
    for (int key = keys.lo & -kLanes; key < keys.hi; key += kLanes) {
      for (int vector = 0; vector < S::kVectorsPerKey; ++vector) {
        Floats elements[kRows];
        read(array, rows + vector * kLanes, kRows,
             tile.keys & KeyRange{tile.keys.lo + key, tile.keys.lo + key + kLanes}, elements);
        interleave(elements);
        float* at = scores + key * S::kWidth + vector * kLanes;
        SPLITFUSE_UNROLL
        for (int index = 0; index < kRows; ++index, at += S::kVectorsPerKey * kLanes) {
          store(at, change(load(at), elements[index], vector));
        }
      }
    }
  }

  /// Up to a vector of keys from each row.
  [[gnu::noinline]] void read(const TokenInput& array, const std::byte* const* rows, int num_rows,
                              KeyRange keys, Floats* elements) const {
    with_decoder(array.dtype == DType::kBool ? DType::kInt8 : array.dtype, [&](auto decode) {
      using Element = typename decltype(decode)::Element;
      if (order_.shard.count == 1 && array.element_stride == sizeof(Element) &&
          list_.is_run(keys)) {
        const int32_t first = list_.key_at(keys.lo);
        for (int row = 0; row < num_rows; ++row)
          elements[row] = decode(rows[row], first, first + keys.size());
        return;
      }
      int64_t offsets[kLanes];
      for (int key = 0; key < keys.size(); ++key)
        offsets[key] = position_of(keys.lo + key) * array.element_stride;
      for (int row = 0; row < num_rows; ++row) {
        Element gathered[kLanes] = {};
        for (int key = 0; key < keys.size(); ++key)
          gathered[key] = load<Element>(rows[row] + offsets[key]);
        elements[row] = widen(gathered);
      }
    });
  }

  const Call& call_;
  const ItemRows& rows_;
  const KeyOrder& order_;
  const KeyList& list_;
};

SPLITFUSE_TARGET_END
