#pragma once

// A work item's rows: whose they are, and where their queries come from.

#include <algorithm>
#include <cstring>

#include "backend/call.hpp"
#include "backend/key_list.hpp"
#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/buffer.hpp"
#include "cpu/attention/base2.hpp"
#include "cpu/attention/workspace.hpp"
#include "cpu/codecs/rotation.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// How queries and keys are laid out for their product, in 32-bit words: floats, or pairs.
/// Where the cache keeps the keys' rotary part apart, that part starts a cache line of its own.
struct KeyWords {
  KeyWords(const Call& call, bool in_pairs)
      : pairs(in_pairs),
        rope_word(static_cast<int>(round_up(words_of(call.cache.keys.dim), kLine))),
        num_words(call.cache.rope ? rope_word + words_of(call.cache.rope.dim)
                                  : words_of(call.head_dim)),
        stride(static_cast<int>(round_up(num_words, kLine))) {}

  [[nodiscard]] int words_of(int dim) const { return pairs ? (dim + 1) / 2 : dim; }

  bool pairs;
  int rope_word;
  int num_words;
  int stride;
};

inline float in_base_2(const TokenInput& per_head, int head) {
  return to_base_2(load_float(per_head.at({}, head), per_head.dtype));
}

class ItemRows {
 public:
  ItemRows(const Call& call, const WorkItem& item, const KeyList& list)
      : call_(call), list_(list), span_(call.spans[item.span]) {}

  /// Calls visit(row in the block, token, query head) for each of the block's rows.
  template <class Visit>
  SPLITFUSE_INLINE void for_each(const Block& block, const Visit& visit) const {
    const Token* token = call_.tokens + span_.first_token + block.first_row / call_.group;
    auto member = static_cast<int32_t>(block.first_row % call_.group);
    for (int row = 0; row < block.num_rows; ++row) {
      visit(row, *token, block.head * call_.group + member);
      if (++member == call_.group) {
        member = 0;
        ++token;
      }
    }
  }

  /// Calls visit(row in the block, its address in the array) for each of the block's rows.
  template <class Byte, class Visit>
  SPLITFUSE_INLINE void for_each_in(const TokenArray<Byte>& array, const Block& block,
                                    const Visit& visit) const {
    if (span_.is_shared) {
      return for_each(block, [&](int row, const Token& token, int head) {
        visit(row, array.at(token.place, head));
      });
    }
    // One request's tokens are evenly spaced, which spares four products for each row.
    const int group = call_.group;
    const int64_t to_next_head = array.head_stride;
    const int64_t to_next_token =
        array.row_stride + array.index_stride - (group - 1) * to_next_head;
    auto member = static_cast<int32_t>(block.first_row % group);
    Byte* address = array.at(call_.tokens[span_.first_token + block.first_row / group].place,
                             block.head * group + member);
    visit(0, address);
    for (int row = 1, end = block.num_rows; row < end; ++row) {
      member = member + 1 == group ? 0 : member + 1;
      visit(row, address += member == 0 ? to_next_token : to_next_head);
    }
  }

  template <class Byte>
  [[gnu::noinline]] void prefetch(const Block& block, const TokenArray<Byte>& array) const {
    if (span_.num_splits > 1) return;  // Its rows are few, and its results go to partials.
    const int64_t num_bytes = array.dim * size_of(array.dtype);
    for_each_in(array, block, [=](int /*row*/, const std::byte* address) {
      for (int64_t offset = 0; offset < num_bytes; offset += kCacheLine) {
        __builtin_prefetch(address + offset);
      }
      asm volatile("");  // GCC drops a function that does nothing but prefetch.
    });
  }

  /// Sets the state of a block that has seen no key yet.
  void start(Block& block) const {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Block::kMaxVectors; ++vector) {
      block.lo[vector] = block.hi[vector] = block.position[vector] = block.token_bit[vector] =
          Ints{};
      block.slope[vector] = block.max[vector] = block.sum[vector] = Floats{};
      block.bias_scale[vector] = splat(1.0F);
      block.center_score[vector] = splat(-0.0F);
    }
    block.knows_tile_max = false;
    block.wanted_by = nullptr;
    block.token_bits = 0;
    KeyRange by_any;
    KeyRange by_all{0, INT32_MAX};
    bool needs_masks = false;
    for_each(block, [&](int row, const Token& token, int /*head*/) {
      const KeyRange visible = list_.entries_of(token.visible);
      by_any = by_any | visible;
      by_all = by_all & visible;
      needs_masks |= token.needs_masks;
      set_lane(block.lo, row, visible.lo);
      set_lane(block.hi, row, visible.hi);
      set_lane(block.position, row, token.position);
      set_lane(block.max, row, -kInfinity);
    });
    block.seen_by_any = by_any;
    block.seen_by_all = by_all;
    block.needs_masks = needs_masks;
    repeat_rows(block, block.lo, block.hi, block.position, block.max);
    if (call_.alibi_slopes || call_.bias_scales || call_.basis.center != nullptr ||
        list_.wanted_by != nullptr)
      start_options(block);
  }

  /// Whether `load_queries` would only copy them.
  [[nodiscard]] bool are_stored_as(const KeyWords& words) const {
    return call_.q.dtype == (words.pairs ? DType::kBFloat16 : DType::kFloat32) &&
           call_.q.dim == words.stride * (words.pairs ? 2 : 1) && !call_.basis.rotates;
  }

  /// Writes the block's queries as [width][depth.stride] words, padded with zeros.
  [[gnu::noinline, gnu::flatten]] void load_queries(const Block& block, const KeyWords& words,
                                                    float* queries) const {
    const bool is_padded = words.stride * (words.pairs ? 2 : 1) != call_.head_dim;
    std::fill(queries + (is_padded ? 0 : block.num_rows * words.stride),
              queries + block.width * words.stride, 0.0F);
    const int64_t element = words.pairs ? 2 : 4;
    for_each(block, [&](int row, const Token& token, int head) {
      float* numbers = queries + row * words.stride;
      auto* query = reinterpret_cast<std::byte*>(numbers);
      read_query(token, head, words.pairs, query);
      if (call_.basis.rotates)
        enter_basis(RowBasis::of_queries(call_.basis), numbers, call_.head_dim);
      std::byte* rope = query + call_.cache.keys.dim * element;
      std::byte* rope_line = query + words.rope_word * 4;
      if (call_.cache.rope && rope != rope_line) {
        std::memmove(rope_line, rope, call_.cache.rope.dim * element);
        std::fill(rope, rope_line, std::byte{0});
      }
    });
  }

 private:
  template <class Vector, class Number>
  SPLITFUSE_INLINE static void set_lane(Vector* vectors, int row, Number number) {
    store(reinterpret_cast<std::byte*>(vectors) + row * sizeof(number), number);
  }

  /// A narrow block has several lanes to a row. They get what the first has.
  template <class... Vector>
  SPLITFUSE_INLINE static void repeat_rows(const Block& block, Vector*... vectors) {
    if (block.width >= kLanes) return;
    const Bits rows = as<Bits>(counting<1>(LaneIndices{}) & (block.width - 1));
    const auto repeat = [&](auto& vector) {
      float table[16] = {};
      store(table, as<Floats>(vector));
      store(&vector, look_up(table, rows));
    };
    (repeat(*vectors), ...);
  }

  [[gnu::noinline]] void start_options(Block& block) const {
    for_each(block, [&](int row, const Token& token, int head) {
      if (call_.alibi_slopes) set_lane(block.slope, row, in_base_2(call_.alibi_slopes, head));
      if (const TokenInput& scales = call_.bias_scales)
        set_lane(block.bias_scale, row, load_float(scales.at({}, head), scales.dtype));
      if (call_.basis.center != nullptr)
        set_lane(block.center_score, row, center_score(token, head));
      if (list_.wanted_by == nullptr) return;
      // Blocks start at multiples of their width, so the tokens of one lie in one word.
      const int64_t number = &token - (call_.tokens + span_.first_token);
      const int32_t bit = 1 << number % KeyList::kTokensPerWord;
      block.wanted_by = list_.wanted_by + number / KeyList::kTokensPerWord * list_.wanted_stride;
      block.token_bits |= bit;
      set_lane(block.token_bit, row, bit);
    });
    repeat_rows(block, block.slope, block.bias_scale, block.center_score, block.token_bit);
  }

  /// Both its parts, as floats or as they are.
  SPLITFUSE_INLINE void read_query(const Token& token, int head, bool pairs,
                                   std::byte* query) const {
    const int64_t element = pairs ? 2 : 4;
    constexpr int64_t kVectorBytes = sizeof(Floats);
    const auto copy = [&](const TokenInput& from, std::byte* to) {
      const std::byte* source = from.at(token.place, head);
      if (pairs) {
        const int64_t num_bytes = from.dim * element;
        int64_t at = 0;
        for (; at + kVectorBytes <= num_bytes; at += kVectorBytes)
          store(to + at, load(source + at));
        if (at < num_bytes) std::memcpy(to + at, source + at, num_bytes - at);
      } else {
        widen_row(source, from.dtype, from.dim, reinterpret_cast<float*>(to));
      }
    };
    copy(call_.q, query);
    if (call_.q_rope) copy(call_.q_rope, query + call_.q.dim * element);
  }

  [[nodiscard, gnu::noinline]] float center_score(const Token& token, int head) const {
    float query[limits::kMaxHeadDim];
    read_query(token, head, false, reinterpret_cast<std::byte*>(query));
    const float* center = RowBasis::of_keys(call_.basis, head / call_.group).center;
    Floats sum{};
    for (int at = 0; at < call_.head_dim; at += kLanes) {
      sum =
          fma(widen(query + at, call_.head_dim - at), widen(center + at, call_.head_dim - at), sum);
    }
    return sum_across(sum)[0] * (call_.scale * kLog2E);
  }

  const Call& call_;
  const KeyList& list_;
  const Span& span_;
};

SPLITFUSE_TARGET_END
