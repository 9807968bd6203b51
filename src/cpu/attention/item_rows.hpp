#pragma once

// A work item's rows: whose they are, where their queries come from and where their results go.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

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

class ItemRows {
 public:
  ItemRows(const Call& call, const WorkItem& item, const KeyList& list)
      : call_(call), item_(item), list_(list), span_(call.spans[item.span]) {}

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

  template <class Byte>
  [[gnu::noinline]] void prefetch(const Block& block, const TokenArray<Byte>& array) const {
    if (span_.num_splits > 1) return;  // Its rows are few, and its results go to partials.
    const int64_t num_bytes = array.dim * size_of(array.dtype);
    for_each(block, [&](int /*row*/, const Token& token, int head) {
      const std::byte* row = array.at(token.place, head);
      for (int64_t offset = 0; offset < num_bytes; offset += kCacheLine) {
        __builtin_prefetch(row + offset);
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

  /// Normalises the block's sums, given as [row][stride], into the output or its partials.
  void finish(const Block& block, const float* outputs, int64_t stride) const {
    const bool has_partials =
        span_.is_shared || call_.tokens[span_.first_token].partials.count != 0;
    if (!has_partials && !call_.sink_logits && !call_.basis && !call_.lse)
      return finish_plainly(block, outputs, stride);
    const bool may_be_shifted = call_.bias || call_.sink_logits;
    // They go to one partial only.
    const bool has_logits = call_.sink_logits && item_.key_split == 0 && !span_.is_shared;
    for_each(block, [&](int row, const Token& token, int head) {
      float sum = block.sum_of(row);
      float largest = block.max_of(row);
      const float weight_of_keys = sum;
      if (sum != 0 && call_.softcap == 0) largest += block.center_score[row / kLanes][row % kLanes];
      const float kept =
          has_logits ? add_logit(in_base_2(call_.sink_logits, head), largest, sum) : 1;
      std::byte* out = nullptr;
      DType dtype = DType::kFloat32;
      if (token.partials.count == 0) {
        out = call_.out.at(token.place, head);
        dtype = call_.out.dtype;
        if (call_.lse) store(call_.lse.at(token.place, head), to_lse(largest, sum, may_be_shifted));
      } else {
        const int64_t partial_index =
            token.partials.row(head, call_.num_q_heads) + token.first_split + item_.key_split;
        out = reinterpret_cast<std::byte*>(call_.partial_outs + partial_index * call_.value_dim);
        call_.partial_weights[partial_index] = {to_lse(largest, 1, may_be_shifted), sum};
      }
      const float factor = sum == 0 ? 0 : kept / sum;
      const float* sums = outputs + row * stride;
      float plain[limits::kMaxHeadDim];
      if (call_.basis) {
        std::copy_n(std::exchange(sums, plain), call_.value_dim, plain);
        leave_basis(RowBasis::of_values(call_.basis, block.head), weight_of_keys, plain,
                    call_.value_dim);
      }
      // The sign of a zero could come from a hidden key, so it is dropped.
      narrow_scaled_row(sums, call_.value_dim, factor, 0.0F, out, dtype);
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

  /// The same numbers as `finish` gives, sooner.
  [[gnu::noinline, gnu::flatten]] void finish_plainly(const Block& block, const float* outputs,
                                                      int64_t stride) const {
    const TokenOutput out = call_.out;  // A copy stays in registers.
    with_float_decoder(out.dtype, [&]<class T>(Decoder<T> /*decode*/) {
      for_each(block, [&](int row, const Token& token, int head) {
        const float sum = block.sum_of(row);
        narrow_scaled(outputs + row * stride, out.dim, sum == 0 ? 0 : 1 / sum, 0.0F,
                      reinterpret_cast<T*>(out.at(token.place, head)));
      });
    });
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

  /// A sink logit is a key with that score and no value. It comes last, since under a large one the
  /// softmax would drop all the weights that make the output. Returns what it does to those
  /// weights.
  static float add_logit(float logit, float& largest, float& sum) {
    if (logit == -kInfinity) return 1;
    const float top = std::max(largest, logit);
    const float kept = std::exp2(largest - top);
    sum = sum * kept + std::exp2(logit - top);
    largest = top;
    return kept;
  }

  static float in_base_2(const TokenInput& per_head, int head) {
    return to_base_2(load_float(per_head.at({}, head), per_head.dtype));
  }

  const Call& call_;
  const WorkItem& item_;
  const KeyList& list_;
  const Span& span_;
};

SPLITFUSE_TARGET_END
