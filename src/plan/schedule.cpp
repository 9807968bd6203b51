#include "plan/schedule.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "backend/sketch_weights.hpp"
#include "core/arithmetic.hpp"

namespace splitfuse::detail {
namespace {

constexpr int64_t kMinSplitKeys = 512;
/// A split that skips keys attends to about a fifth of its own. Shorter requests skip none.
constexpr int64_t kMinSkippingKeys = 2048;
/// Loading a row's query and storing its result take about as long as this many keys.
constexpr int64_t kKeysPerRow = 16;
constexpr int64_t kSmallItem = 20'000'000;  // About 0.1 ms.

/// A key split starts on cold memory and writes a partial for each row, and must be long enough to
/// hide that. It is cut shorter for a long request, which may have the machine to itself, and for a
/// decode that would make fewer than 32 items, unless its keys are so narrow that it ends too soon.
int64_t min_split_keys(int64_t rows, int64_t keys, int64_t num_kv_heads, int64_t width) {
  constexpr int64_t kLong = 2 * kMinSplitKeys;
  if (keys >= 32 * kLong) return kMinSplitKeys;
  if (rows > 8 || num_kv_heads * keys >= 32 * kLong) return kLong;
  if (num_kv_heads == 1) return kMinSplitKeys;  // Only splits can give it a second thread.
  return std::clamp(kMinSplitKeys * 256 / width, kMinSplitKeys, kLong);
}

/// With the costliest first, eight items to a thread end within a few percent of each other. In a
/// small step two will do, since smaller items would pack more often and read in shorter stretches.
int64_t target_cost(int64_t total_cost, int64_t num_threads, int64_t small_item) {
  if (num_threads == 1) return total_cost;
  return std::clamp(small_item, total_cost / (8 * num_threads), total_cost / (2 * num_threads));
}

}  // namespace

Schedule::Schedule(const CacheGeometry& geometry, int64_t num_q_heads, bool share_prefixes)
    : num_pages_(geometry.num_pages),
      page_size_(geometry.page_size),
      num_kv_heads_(geometry.num_kv_heads),
      group_(num_q_heads / geometry.num_kv_heads),
      width_(geometry.head_dim + geometry.value_dim),
      share_prefixes_(share_prefixes) {}

void Schedule::assign(const CheckedBatch& batch, int num_threads,
                      std::span<const MaskedKeys> masked, bool skips_keys) {
  skips_keys_ = skips_keys;
  num_weights = max_list_keys = 0;
  masked_ = masked;
  has_lists_ = false;
  add_spans(batch);
  add_tokens(batch);
  add_all_items(batch, num_threads);
}

void Schedule::add_all_items(const CheckedBatch& batch, int num_threads) {
  const auto estimate = [&](const Span& span) {
    return static_cast<double>(num_kv_heads_) *
           static_cast<double>(span.keys.size() + kKeysPerRow) *
           static_cast<double>((span.num_tokens * group_ + kRowsPerRead) * width_);
  };
  const auto to_cost = [](double sum) { return static_cast<int64_t>(std::min(sum, 0x1p62)); };
  double left = 0;
  for (const Span& span : spans) left += estimate(span);
  total_cost = to_cost(left);
  items.clear();
  split_tokens.clear();
  max_item_rows = 0;
  const int64_t target = target_cost(total_cost, num_threads, kSmallItem);
  // With all the heads of their keys, items read tokens-first pages up to a tenth faster.
  const int64_t reading_target = target_cost(total_cost, num_threads, 2 * kSmallItem);
  for (int32_t number = 0; number < std::ssize(spans); ++number) {
    // Where arithmetic is the limit, heads gain little together. So those of the last spans go
    // apart, to even out cores of unequal speed.
    const int64_t tapered = num_threads == 1 ? target : to_cost(left / (1.5 * num_threads));
    // More rows in an item read the keys less often. It may grow while the later spans can keep
    // the other threads busy for twice as long.
    left -= estimate(spans[number]);
    const int64_t covered = to_cost(left) / std::max(2 * (num_threads - 1), 1);
    const int64_t grown = std::max(target, covered);
    is_reading(spans[number]) ? add_items(number, reading_target, reading_target)
                              : add_items(number, grown, std::min(grown, tapered));
  }
  std::sort(items.begin(), items.end(), [](const WorkItem& a, const WorkItem& b) {
    return std::tie(b.cost, a.span, a.key_split, a.first_head, a.first_row) <
           std::tie(a.cost, b.span, b.key_split, b.first_head, b.first_row);
  });
  link_queues(batch, num_threads);
}

/// On a machine that may have several NUMA nodes, a reading item joins the queue of its pages. On a
/// smaller one they are dealt out, so that a thread finds some in its cache from the last step.
void Schedule::link_queues(const CheckedBatch& batch, int num_threads) {
  constexpr int kThreadsPerNode = 16;  // About the fewest cores that one has.
  const bool is_by_page = num_threads >= 2 * kThreadsPerNode;
  const int num_parts =
      std::min(is_by_page ? num_threads / kThreadsPerNode : num_threads, kMaxQueues - 1);
  const auto queue_of = [&](const WorkItem& item) -> int64_t {
    const Span& span = spans[item.span];
    if (!is_reading(span)) return 0;
    if (!is_by_page) return 1 + (&item - items.data()) % num_parts;
    const Request& request = batch.requests[span.request];
    if (has_lists_ || item.keys.empty() || item.keys.lo >= request.keys.num_cached()) return 1;
    const int64_t column = request.first_page + (request.offset + item.keys.lo) / page_size_;
    return 1 + int64_t{batch.pages[column]} * num_parts / num_pages_;
  };
  num_queues = 1 + num_parts;
  queues.fill(-1);
  for (auto index = static_cast<int32_t>(items.size()) - 1; index >= 0; --index)
    items[index].next = std::exchange(queues[queue_of(items[index])], index);
}

bool Schedule::may_skip(const Request& request, KeyRange keys) const {
  return skips_keys_ && request.q_len == 1 && group_ <= kRowStep &&
         keys.size() >= kMinSkippingKeys &&
         (masked_.empty() || !masked_[request.first_row].needs_masks);
}

/// The shared prefixes, and then what is left of each request that has tokens.
void Schedule::add_spans(const CheckedBatch& batch) {
  spans.clear();
  shares_.assign(batch.requests.size(), {});
  if (share_prefixes_) prefixes_.find(batch, page_size_, group_);
  for (const auto& prefix : prefixes_.all()) {
    const auto members = prefixes_.members(prefix);
    int64_t num_tokens = 0;
    for (const auto& member : members) num_tokens += batch.requests[member.request].q_len;
    const int32_t splits = add_span(members[0].request, num_tokens, prefix.keys, true);
    for (const auto& member : members) {
      shares_[member.request].own_from = prefix.keys.hi;
      shares_[member.request].num_splits += splits;
    }
  }
  for (int32_t number = 0; number < std::ssize(batch.requests); ++number) {
    const Request& request = batch.requests[number];
    if (request.q_len == 0) continue;
    KeyRange visible = masked_.empty() ? request.visible : KeyRange{};
    for (int32_t index = 0; index < request.q_len && !masked_.empty(); ++index) {
      visible = visible | masked_[request.first_row + index].keys;
    }
    const KeyRange own = visible & KeyRange{shares_[number].own_from, INT32_MAX};
    shares_[number].num_splits +=
        add_span(number, request.q_len, own, false, 1, may_skip(request, own));
  }
}

/// Returns the number of its splits.
int32_t Schedule::add_span(int32_t request, int64_t num_tokens, KeyRange keys, bool is_shared,
                           int64_t spans_in_request, bool may_skip) {
  const int64_t rows = num_tokens * group_;
  const int64_t wanted =
      kItemsPerRequest / (num_kv_heads_ * ceil_div(rows, kRowStep) * spans_in_request);
  const int64_t most = may_skip
                           ? ceil_div(keys.size(), kMinSkippingKeys)
                           : keys.size() / min_split_keys(rows, keys.size(), num_kv_heads_, width_);
  const int64_t length = std::max(keys.size(), 1);
  const int64_t split_keys =
      round_up(ceil_div(length, std::max<int64_t>(std::min(wanted, most), 1)), kRowStep);
  spans.push_back({.num_tokens = num_tokens,
                   .request = request,
                   .keys = keys,
                   .num_splits = static_cast<int32_t>(ceil_div(length, split_keys)),
                   .split_keys = static_cast<int32_t>(split_keys),
                   .is_shared = is_shared,
                   .may_skip = may_skip,
                   .first_weight = num_weights});
  if (may_skip) {
    num_weights += spans.back().num_splits * SketchWeights::stride_for(split_keys);
    max_list_keys = std::max(max_list_keys, split_keys);
  }
  return spans.back().num_splits;
}

void Schedule::add_tokens(const CheckedBatch& batch) {
  tokens.clear();
  num_partials = 0;
  for (size_t number = 0; number < shares_.size(); ++number) {
    Share& share = shares_[number];
    if (share.num_splits == 1) share.num_splits = 0;  // Straight into the output.
    share.first_partial = num_partials;
    num_partials += int64_t{share.num_splits} * batch.requests[number].q_len;
  }
  for (size_t number = 0; number < spans.size(); ++number) {
    Span& span = spans[number];
    span.first_token = std::ssize(tokens);
    if (!span.is_shared) {
      add_members(batch, span.request, span);
      continue;
    }
    for (const auto& member : prefixes_.members(prefixes_.all()[number])) {
      add_members(batch, member.request, span);
    }
  }
}

void Schedule::add_members(const CheckedBatch& batch, int32_t number, const Span& span) {
  const Request& request = batch.requests[number];
  Share& share = shares_[number];
  for (int32_t index = 0; index < request.q_len; ++index) {
    const TokenPlace place{number, index, request.first_row + index};
    const Partials partials{share.first_partial + int64_t{index} * share.num_splits,
                            share.num_splits};
    const MaskedKeys own =
        masked_.empty() ? MaskedKeys{batch.visible(request, index)} : masked_[place.row];
    tokens.push_back({.place = place,
                      .position = batch.position(request, index),
                      .visible = own.keys & span.keys,
                      .needs_masks = own.needs_masks,
                      .partials = partials,
                      .first_split = share.next_split});
  }
  share.next_split += span.num_splits;
}

/// For one KV head, in multiply-adds.
int64_t Schedule::cost_of(const Span& span, int64_t first_row, int64_t num_rows,
                          KeyRange keys) const {
  const auto seen_by = [&](int64_t row) {
    return has_lists_ ? keys : tokens[span.first_token + row / group_].visible & keys;
  };
  const KeyRange first = seen_by(first_row);
  const KeyRange last = seen_by(first_row + num_rows - 1);
  const int64_t keys_per_row = (int64_t{first.size()} + last.size()) / 2 + kKeysPerRow;
  return (num_rows * keys_per_row + kRowsPerRead * (first | last).size()) * width_;
}

/// A second stage of merging, which reads what other threads wrote, would show in a small step.
void Schedule::plan_merge(Span& span, bool fits_one_item) {
  const int32_t num_parts = tokens[span.first_token].partials.count;
  if (num_parts == 0 || span.is_shared) return;
  span.merges_in_item =
      fits_one_item && num_parts == span.num_splits && !has_lists_ && !span.may_skip;
  if (span.merges_in_item) return;
  for (const Token& token : std::span(tokens).subspan(span.first_token, span.num_tokens))
    split_tokens.push_back({token.place, token.partials});
}

/// Makes items as large as the target allows: more rows reuse a packed tile, and more heads read
/// longer stretches of memory.
void Schedule::add_items(int32_t number, int64_t target_cost, int64_t target_of_heads) {
  Span& span = spans[number];
  const int64_t rows = span.num_tokens * group_;
  const auto estimate = [&](int64_t num_rows) {
    return (std::min(num_rows, rows) + kRowsPerRead) * span.split_keys * width_;
  };
  int64_t most_rows = kMaxItemRows;
  while (most_rows > kRowStep && estimate(most_rows) > target_cost) most_rows /= 2;
  const int64_t item_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kRowStep);
  const int64_t padded_rows = round_up(std::min(item_rows, rows), kRowPadding);
  const int64_t affordable = std::max<int64_t>(target_cost / estimate(item_rows), 1);
  const bool is_small =
      padded_rows * num_kv_heads_ <= kMaxItemRows && rows <= item_rows &&
      estimate(rows) * span.num_splits * num_kv_heads_ <= std::min(target_cost, kSmallItem);
  plan_merge(span, is_small);
  // Each item makes its list of keys anew, so it takes as many of the list's splits as it may.
  // One that skips keys takes all of a head's, or else one.
  const int64_t most_splits =
      has_lists_ || span.merges_in_item || (span.may_skip && affordable >= span.num_splits)
          ? affordable
          : 1;
  const auto item_splits =
      static_cast<int32_t>(ceil_div(span.num_splits, ceil_div(span.num_splits, most_splits)));
  const int64_t most_heads = std::clamp<int64_t>(
      std::min(target_of_heads / estimate(item_rows) / item_splits, kMaxItemRows / padded_rows), 1,
      num_kv_heads_);
  // Heads that skip keys share no reads, and their costs vary.
  const int64_t item_heads =
      span.may_skip ? 1 : ceil_div(num_kv_heads_, ceil_div(num_kv_heads_, most_heads));
  max_item_rows = std::max(max_item_rows, padded_rows * item_heads);

  for (int32_t key_split = 0; key_split < span.num_splits; key_split += item_splits) {
    const int32_t first_key = span.keys.lo + key_split * span.split_keys;
    const KeyRange keys =
        span.keys & KeyRange{first_key, first_key + item_splits * span.split_keys};
    for (int64_t row = 0; row < rows; row += item_rows) {
      const int64_t num_rows = std::min(item_rows, rows - row);
      const int64_t cost = cost_of(span, row, num_rows, keys);
      span.cost += static_cast<double>(cost);
      for (int64_t head = 0; head < num_kv_heads_; head += item_heads) {
        const int64_t num_heads = std::min(item_heads, num_kv_heads_ - head);
        items.push_back({.cost = cost * num_heads,
                         .first_row = row,
                         .num_rows = static_cast<int32_t>(num_rows),
                         .span = number,
                         .first_head = static_cast<int32_t>(head),
                         .num_heads = static_cast<int32_t>(num_heads),
                         .key_split = key_split,
                         .keys = keys});
      }
    }
  }
}

int64_t Schedule::reserve(const BatchRules& rules) {
  const int64_t max_spans = rules.max_requests * (share_prefixes_ ? 2 : 1);
  const int64_t max_tokens =
      rules.max_tokens * (share_prefixes_ ? SharedPrefixes::kMaxNesting + 1 : 1);
  const int64_t max_splits = std::max<int64_t>(
      std::min(kItemsPerRequest / num_kv_heads_, rules.max_kv_len / kMinSplitKeys), 1);
  // A span that is cut makes at most kItemsPerRequest items, each of at most kRowStep rows.
  const int64_t uncut_items = num_kv_heads_ * (max_tokens * group_ / kRowStep + max_spans);
  spans.reserve(max_spans);
  tokens.reserve(max_tokens);
  items.reserve(std::min(uncut_items * max_splits, uncut_items + max_spans * kItemsPerRequest));
  split_tokens.reserve(rules.max_tokens);
  shares_.reserve(rules.max_requests);
  if (share_prefixes_) prefixes_.reserve(rules.max_requests);

  const int64_t partials_per_span = kItemsPerRequest * kRowStep / (num_kv_heads_ * group_);
  const int64_t cut_partials =
      max_splits == 1 ? 0 : std::min(max_tokens * max_splits, max_spans * partials_per_span);
  return cut_partials + (share_prefixes_ ? max_tokens : 0);
}

}  // namespace splitfuse::detail
