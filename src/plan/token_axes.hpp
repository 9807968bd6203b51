#pragma once

#include "core/arrays.hpp"
#include "plan/arguments.hpp"

namespace splitfuse::detail {

/// The arrays that have the device and the token axes of `q`: [tokens], or [requests, queries].
class TokenAxes {
 public:
  TokenAxes(const ConstView& q, const CheckedBatch& batch, int64_t num_rows, Device device = {})
      : q_(q) {
    require_query_axes(q, num_rows, device);
    require(!by_request() ||
                (q.shape[0] >= std::ssize(batch.requests) && q.shape[1] >= batch.max_q_len),
            "q has shape {}, but q_lens has {} requests of up to {} tokens", q,
            batch.requests.size(), batch.max_q_len);
  }

  [[nodiscard]] bool by_request() const { return q_.rank == 4; }

  /// [token axes, heads, dim]
  void check_shape(std::string_view name, const ConstView& view, int64_t heads, int64_t dim) const {
    if (by_request()) {
      require_shape(name, view, "requests, queries, heads, dim",
                    {q_.shape[0], q_.shape[1], heads, dim}, q_.device);
    } else {
      require_shape(name, view, "tokens, heads, dim", {q_.shape[0], heads, dim}, q_.device);
    }
  }

  /// The same, in rows of a float type.
  void check(std::string_view name, const ConstView& view, int64_t heads, int64_t dim) const {
    check_shape(name, view, heads, dim);
    require_float(name, view);
    require_rows(name, view);
  }

  /// [token axes, heads]
  void check_per_head(std::string_view name, const ConstView& view, int64_t heads) const {
    if (by_request()) {
      require_shape(name, view, "requests, queries, q_heads", {q_.shape[0], q_.shape[1], heads},
                    q_.device);
    } else {
      require_shape(name, view, "tokens, q_heads", {q_.shape[0], heads}, q_.device);
    }
  }

  template <class Byte>
  [[nodiscard]] TokenArray<Byte> array(const BasicView<Byte>& view, int64_t dim) const {
    return {.data = view.data,
            .dtype = view.dtype,
            .dim = dim,
            .row_stride = by_request() ? 0 : stride_of(view, 0),
            .request_stride = by_request() ? stride_of(view, 0) : 0,
            .index_stride = by_request() ? stride_of(view, 1) : 0,
            .head_stride = stride_of(view, by_request() ? 2 : 1)};
  }

 private:
  const ConstView& q_;
};

}  // namespace splitfuse::detail
