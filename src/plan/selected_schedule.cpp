// The spans of a run with `selected`. Each has a list of keys, which its work items make.

#include <algorithm>

#include "core/arithmetic.hpp"
#include "plan/schedule.hpp"

namespace splitfuse::detail {

void Schedule::assign_selected(const CheckedBatch& batch, int num_threads, const Listing& listing) {
  spans.clear();
  tokens.clear();
  num_partials = 0;
  has_lists_ = true;
  // No more keys than this pass the test for company below.
  max_list_keys = std::min(listing.max_kv_len, (kRowsPerRead + 1) * listing.keys_per_token);
  const auto company =
      static_cast<int32_t>(std::clamp<int64_t>(kMaxItemRows / 2 / group_, 1, kMaxListTokens));
  for (int32_t number = 0; number < std::ssize(batch.requests); ++number) {
    const Request& request = batch.requests[number];
    for (int32_t first = 0; first < request.q_len; first += company) {
      const int32_t count = std::min(company, request.q_len - first);
      KeyRange reach;
      for (int32_t index = first; index < first + count; ++index) {
        const TokenPlace place{number, index, request.first_row + index};
        tokens.push_back({.place = place,
                          .position = batch.position(request, index),
                          .visible = batch.visible(request, index),
                          .needs_masks = listing.needs_masks,
                          .partials = {}});
        reach = reach | tokens.back().visible;
      }
      // Tokens with few rows are bound by their reads. While their keys must overlap much, they go
      // through all of them together, and each hides those that it does not want.
      const int64_t own = std::min<int64_t>(listing.keys_per_token, reach.size());
      const int64_t first_token = std::ssize(tokens) - count;
      if ((count * group_ + kRowsPerRead) * reach.size() < count * (group_ + kRowsPerRead) * own) {
        add_listed_span(request, first_token, count, reach.size());
        continue;
      }
      for (int64_t token = first_token; token < first_token + count; ++token) {
        add_listed_span(request, token, 1, std::min<int64_t>(own, tokens[token].visible.size()));
      }
    }
  }
  add_all_items(batch, num_threads);
}

void Schedule::add_listed_span(const Request& request, int64_t first_token, int64_t num_tokens,
                               int64_t max_keys) {
  const int32_t splits =
      add_span(tokens[first_token].place.request, num_tokens, {0, static_cast<int32_t>(max_keys)},
               false, ceil_div(request.q_len, num_tokens));
  spans.back().first_token = first_token;
  if (splits == 1) return;
  for (Token& token : std::span(tokens).subspan(first_token, num_tokens)) {
    token.partials = {num_partials, splits};
    num_partials += splits;
  }
}

void Schedule::reserve_selected(const BatchRules& rules) {
  spans.reserve(rules.max_tokens);
  tokens.reserve(rules.max_tokens);
  split_tokens.reserve(rules.max_tokens);
  // A request has spans of up to three sizes, and those of each size are cut as a request is.
  items.reserve(num_kv_heads_ * rules.max_tokens * ceil_div(group_, kRowStep) +
                rules.max_requests * 3 * kItemsPerRequest);
}

}  // namespace splitfuse::detail
