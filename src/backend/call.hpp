#pragma once

#include <chrono>

#include "backend/work.hpp"
#include "batch/checked_batch.hpp"
#include "format/basis.hpp"
#include "format/paged_rows.hpp"
#include "format/sketch.hpp"

namespace splitfuse::detail {

/// An array with a row per token and query head, packed or by request. Strides count bytes, and
/// those of the other form are 0.
template <class Byte>
struct TokenArray {
  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t dim = 0;  ///< 0 if the array is not given.
  int64_t row_stride = 0;
  int64_t request_stride = 0;
  int64_t index_stride = 0;
  int64_t head_stride = 0;
  int64_t element_stride = 0;

  explicit operator bool() const { return dim != 0; }

  [[nodiscard]] Byte* at(TokenPlace token, int64_t head) const {
    return data + (token.row * row_stride + token.request * request_stride +
                   token.index * index_stride + head * head_stride);
  }
};

using TokenInput = TokenArray<const std::byte>;
using TokenOutput = TokenArray<std::byte>;

/// The keys that the caller lists for each token.
struct Selection {
  TokenInput entries;  ///< By KV head. It may have none.
  int64_t block = 0;   ///< Positions to an entry; 0 if there is no selection.

  explicit operator bool() const { return block != 0; }
  [[nodiscard]] int64_t count() const { return entries.dim; }
  [[nodiscard]] bool is_per_head() const { return entries.head_stride != 0; }

  /// Calls visit(entry) for each.
  template <class Visit>
  void for_each(TokenPlace token, int64_t kv_head, const Visit& visit) const {
    const auto read = [&]<class Entry>(const Entry* first) {
      const int64_t step = entries.element_stride / int64_t{sizeof(Entry)};
      for (int64_t index = 0, end = count(); index < end; ++index) visit(first[index * step]);
    };
    if (count() == 0) return;
    const std::byte* row = entries.at(token, kv_head);
    entries.dtype == DType::kInt32 ? read(reinterpret_cast<const int32_t*>(row))
                                   : read(reinterpret_cast<const int64_t*>(row));
  }
};

/// The weight of a partial result: sum * e^largest. As one LSE, a huge score would swallow the sum.
struct PartialWeight {
  float largest;
  float sum = 1;
};

/// One run of a plan, checked, as the kernels see it.
struct Call {
  std::chrono::steady_clock::time_point start;  ///< For `stats()`.
  const CheckedBatch* batch = nullptr;
  const Span* spans = nullptr;
  const Token* tokens = nullptr;
  int32_t num_q_heads = 0;
  int32_t group = 0;  ///< Query heads per KV head.
  int32_t head_dim = 0;
  int32_t value_dim = 0;
  int64_t page_size = 0;

  TokenInput q;
  TokenInput q_rope;
  KeySource cache;
  Basis basis;  ///< Of the cache.
  KeySource sinks;
  int32_t num_sinks = 0;
  /// The step's own keys. By request, a request is a page; packed, there is one page.
  KeySource new_kv;
  bool new_kv_by_request = false;

  float scale = 1;
  float softcap = 0;  ///< 0 for none.
  TokenInput alibi_slopes;
  TokenInput sink_logits;
  TokenInput mask;
  TokenInput bias;
  TokenInput bias_scales;
  Selection selected;
  float skip_mass = 0;
  const Sketch* sketch = nullptr;  ///< Of the cache.
  Products products = Products::kExact;

  TokenOutput out;
  TokenOutput lse;
  float* partial_outs = nullptr;
  PartialWeight* partial_weights = nullptr;

  /// Whether sinks or new keys reach the kernels as float32 rows in the cache's basis.
  [[nodiscard]] bool converts_rows() const { return basis && (sinks.keys || new_kv.keys); }

  /// Of one KV head.
  [[nodiscard]] int64_t rows_of(const Span& span) const { return span.num_tokens * group; }
};

}  // namespace splitfuse::detail
