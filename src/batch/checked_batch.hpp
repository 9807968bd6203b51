#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/visibility.hpp"
#include "splitfuse/batch.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse {

struct Request {
  int32_t q_len = 0;
  int32_t first_row = 0;  ///< Of its tokens in a packed `q`.
  int32_t q_start = 0;
  KeyOrder keys;
  Band band;
  KeyRange visible;  ///< To any of its tokens.
  /// Cached key j lies in slot (offset + j) % page_size of the page
  /// pages[first_page + (offset + j) / page_size]. That holds only where j is visible.
  int64_t offset = 0;
  int64_t first_page = 0;
  int64_t first_node = -1;  ///< -1 unless its tokens branch.

  [[nodiscard]] bool branches() const { return first_node >= 0; }
};

/// What a batch is checked against.
struct BatchRules {
  CacheGeometry geometry;
  Band band;
  bool needs_causal = false;
  bool separate_new_kv = false;
  int64_t max_requests = 0;
  int64_t max_tokens = 0;
  int64_t max_kv_len = 0;
};

/// A private copy of a batch that has passed every check: kernels trust it.
struct CheckedBatch {
  std::vector<Request> requests;
  std::vector<int32_t> pages;
  std::vector<DraftNode> nodes;
  int64_t num_tokens = 0;
  int64_t max_q_len = 0;
  int64_t max_kv_len = 0;  ///< Among the requests that have tokens.

  /// `causal` has one flag for all requests, or one for each.
  void assign(const Batch& batch, std::span<const uint8_t> causal, const BatchRules& rules);
  /// Takes the memory for any batch within the rules.
  void reserve(const BatchRules& rules);

  /// Of a request's token.
  [[nodiscard]] int32_t position(const Request& request, int32_t index) const {
    return request.q_start + (request.branches() ? nodes[request.first_node + index].depth : index);
  }

  [[nodiscard]] KeyRange visible(const Request& request, int32_t index) const {
    const int32_t at = position(request, index);
    if (!request.branches()) return request.keys.visible(at, request.band);
    return request.keys.visible_to_draft(at, request.q_start + index, request.q_start,
                                         request.band);
  }
};

}  // namespace splitfuse
