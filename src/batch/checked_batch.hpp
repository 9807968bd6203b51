#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "batch/visibility.hpp"
#include "splitfuse/batch.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse::detail {

/// Where a token lies in the caller's arrays, packed or by request.
struct TokenPlace {
  int32_t request = 0;
  int32_t index = 0;  ///< Within the request.
  int32_t row = 0;    ///< Within the batch.
};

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
  /// What its page table has room for, over all shards: at least kv_len.
  int64_t num_positions = 0;

  [[nodiscard]] bool branches() const { return first_node >= 0; }
};

/// What a batch is checked against.
struct BatchRules {
  CacheGeometry geometry;
  int64_t num_q_heads = 0;
  Band band;
  bool needs_causal = false;
  bool separate_new_kv = false;
  int64_t max_requests = 0;
  int64_t max_tokens = 0;
  int64_t max_kv_len = 0;

  friend bool operator==(const BatchRules&, const BatchRules&) = default;
};

void check_geometry(const CacheGeometry& geometry);
/// Checks the arguments of a plan.
BatchRules rules_for(const CacheGeometry& geometry, int64_t num_q_heads,
                     const PlanOptions& options);

/// A copy of a `Causal`, which outlives the caller's flags.
struct CausalFlags {
  std::vector<uint8_t> flags;
  bool per_request = false;

  void assign(const Causal& causal, int64_t max_requests);
  [[nodiscard]] bool of(int64_t request) const { return flags[per_request ? request : 0] != 0; }
  [[nodiscard]] Causal view() const {
    return per_request ? Causal(ConstView(flags.data(), DType::kBool, {std::ssize(flags)}))
                       : Causal(of(0));
  }
};

/// A private copy of a batch that has passed every check: kernels trust it.
struct CheckedBatch {
  CausalFlags causal;  ///< Set before `assign`.
  std::vector<Request> requests;
  std::vector<int32_t> pages;
  std::vector<DraftNode> nodes;
  int64_t num_tokens = 0;
  int64_t max_q_len = 0;
  int64_t max_kv_len = 0;  ///< Among the requests that have tokens.

  void assign(const Batch& batch, const BatchRules& rules);
  /// Takes the memory for any batch within the rules.
  void reserve(const BatchRules& rules);

  /// Calls visit(place) for the tokens in the rows [begin, end).
  template <class Visit>
  void for_each_token(int64_t begin, int64_t end, const Visit& visit) const {
    if (begin >= end) return;
    auto request = std::ranges::upper_bound(requests, begin, {}, &Request::first_row) - 1;
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      while (row >= request->first_row + request->q_len) ++request;
      const auto number = static_cast<int32_t>(request - requests.begin());
      visit(TokenPlace{number, row - request->first_row, row});
    }
  }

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

}  // namespace splitfuse::detail
