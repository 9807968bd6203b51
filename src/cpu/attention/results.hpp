#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/attention/item_rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// Normalises a work item's sums into the output, or into its partials. Each way gives the same
/// bits.
class Results {
 public:
  Results(const Call& call, const WorkItem& item, const ItemRows& rows)
      : call_(call), item_(item), rows_(rows), span_(call.spans[item.span]) {}

  /// From sums that are given as [row][stride].
  void write_rows(const Block& block, const float* outputs, int64_t stride) const {
    if (are_plain()) return write_plain_rows(block, outputs, stride);
    const bool may_be_shifted = call_.bias || call_.sink_logits;
    // They go to one partial only.
    const bool has_logits = call_.sink_logits && item_.key_split == 0 && !span_.is_shared;
    rows_.for_each(block, [&](int row, const Token& token, int head) {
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

  [[nodiscard]] bool can_write_columns() const {
    return are_plain() && call_.out.dim * size_of(call_.out.dtype) % sizeof(Floats) == 0;
  }

  /// From the block's own sums, as [channel][row]. Rounding comes first, so that half as many words
  /// are left to transpose.
  [[gnu::noinline, gnu::flatten]] void write_columns(const Block& block) const {
    std::byte* rows[kRowStep];
    rows_.for_each_in(call_.out, block, [&](int row, std::byte* address) { rows[row] = address; });
    with_float_decoder(call_.out.dtype, [&]<class T>(Decoder<T> /*decode*/) {
      for (int first = 0; first < block.num_rows; first += kLanes) {
        const Floats sum = block.sum[first / kLanes];
        write_squares<T>(block.outputs + first, block.width, sum == 0 ? Floats{} : 1 / sum,
                         rows + first, block.num_rows - first);
      }
    });
  }

 private:
  [[nodiscard]] bool are_plain() const {
    const bool has_partials =
        span_.is_shared || call_.tokens[span_.first_token].partials.count != 0;
    return !has_partials && !call_.sink_logits && !call_.basis && !call_.lse;
  }

  [[gnu::noinline, gnu::flatten]] void write_plain_rows(const Block& block, const float* outputs,
                                                        int64_t stride) const {
    const int64_t dim = call_.out.dim;
    with_float_decoder(call_.out.dtype, [&]<class T>(Decoder<T> /*decode*/) {
      rows_.for_each_in(call_.out, block, [&](int row, std::byte* address) {
        const float sum = block.sum_of(row);
        narrow_scaled(outputs + row * stride, dim, sum == 0 ? 0 : 1 / sum, 0.0F,
                      reinterpret_cast<T*>(address));
      });
    });
  }

  /// For up to a vector of rows.
  template <class T>
  SPLITFUSE_INLINE void write_squares(const float* column, int64_t width, Floats factors,
                                      std::byte* const* rows, int num_rows) const {
    const auto next = [&] {
      return fma(load(std::exchange(column, column + width)), factors, Floats{});
    };
    const int64_t num_bytes = call_.out.dim * int64_t{sizeof(T)};
    for (int64_t at = 0; at < num_bytes; at += sizeof(Floats)) {
      Floats square[kLanes];
      SPLITFUSE_UNROLL
      for (Floats& words : square) {
        words = next();
        if constexpr (sizeof(T) == 2)
          words = as<Floats>(narrow_to_bits<T>(words) | narrow_to_bits<T>(next()) << 16);
      }
      transpose(square);
      SPLITFUSE_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        if (row < num_rows) store(rows[row] + at, square[row]);
      }
    }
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

  const Call& call_;
  const WorkItem& item_;
  const ItemRows& rows_;
  const Span& span_;
};

SPLITFUSE_TARGET_END
