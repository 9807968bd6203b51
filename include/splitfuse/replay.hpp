#pragma once

// For hosts that replay steps of a few fixed sizes, or that treat decodes and prefills apart.
// A plan needs none of this: it takes any mix of requests in any order.

#include <cstdint>
#include <optional>
#include <vector>

#include "splitfuse/batch.hpp"
#include "splitfuse/step.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// A label for a batch, with the values that vllm-ascend gives it. It never changes a result.
enum class AttentionState : uint8_t {
  kPrefillNoCache = 0,   ///< Every request starts at position 0.
  kPrefillCacheHit = 1,  ///< Any other mix, from a host that does not chunk prompts.
  kDecodeOnly = 2,       ///< Every request has one token.
  kChunkedPrefill = 3,   ///< Any other mix.
  kSpecDecoding = 4,     ///< Every request has one token besides its drafts.
};

/// `num_drafts` [requests] says how many of each request's tokens are drafts. Requests without
/// tokens are padding and do not count.
AttentionState attention_state(const Batch& batch, const ConstView& num_drafts = {},
                               bool chunked_prefill = true);

struct RequestOrder {
  std::vector<int64_t> requests;  ///< Indices into the batch.
  int64_t num_decodes = 0;
};

/// Requests of up to `decode_threshold` tokens, then longer ones, then padding. Each group keeps
/// its order.
RequestOrder decode_first_order(const Batch& batch, int64_t decode_threshold = 1);

/// 1, 2, 4, the multiples of 8 below `largest`, and `largest`.
std::vector<int64_t> bucket_sizes(int64_t largest);
/// The smallest of `sizes` that holds `count`, if any does.
std::optional<int64_t> bucket_for(int64_t count, const ConstView& sizes);

/// Pads a step with tokens at position 0 and slot -1, and with requests that have no tokens and no
/// keys. Pad tokens belong to no request, so `Plan::run` and `convolve` give 0 for their rows.
void pad(Step& step, int64_t num_tokens, std::optional<int64_t> num_requests = {});

}  // namespace splitfuse
