#pragma once

#include <cstdint>

#include "core/arrays.hpp"
#include "splitfuse/batch.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::detail {

/// Where each request's new tokens lie, for work that reads no cache. Checked as it is read.
class QueryRanges {
 public:
  struct Range {
    int64_t start = 0;
    int64_t q_len = 0;
  };

  explicit QueryRanges(const Batch& batch)
      : q_lens_("q_lens", batch.q_lens, "requests", {kAnySize}),
        kv_lens_("kv_lens", batch.kv_lens, "requests", {size()}) {
    require_range("the length of q_lens", size(), 0, limits::kMaxRequests);
    if (batch.q_starts) q_starts_ = Indices("q_starts", batch.q_starts, "requests", {size()});
  }

  [[nodiscard]] int64_t size() const { return q_lens_.size(); }

  Range operator[](int64_t request) const {
    using limits::kMaxLength;
    const int64_t q_len = q_lens_.checked(request, 0, limits::kMaxTokens);
    const int64_t kv_len = kv_lens_.checked(request, 0, kMaxLength);
    return {q_starts_ ? q_starts_.checked(request, -kMaxLength, kMaxLength) : kv_len - q_len,
            q_len};
  }

 private:
  Indices q_lens_;
  Indices kv_lens_;
  Indices q_starts_;
};

}  // namespace splitfuse::detail
