#include "cuda/schedule.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "core/arithmetic.hpp"

namespace splitfuse::detail::cuda {
namespace {

/// How a shape's keys are cut. The numbers are estimates for about 130 multiprocessors: no GPU has
/// tuned them.
struct Cuts {
  int64_t item_rows;
  int64_t blocks_per_request;  ///< Keys are cut until a request alone makes this many.
  int64_t min_split_keys;      ///< A split must repay its partial results.
};
constexpr Cuts kCuts[kNumShapes] = {{kItemRows<kDecode>, 512, 256},
                                    {kItemRows<kPrefill>, 128, 1024}};
/// One thread merges a row's splits.
constexpr int64_t kMaxSplits = 256;
/// A whole number of tiles, in every kernel.
constexpr int64_t kKeyStep = 64;

/// Every array starts on a multiple of this.
constexpr int64_t kAlignment = alignof(Step);

template <class T>
int64_t bytes_for(int64_t count) {
  return round_up(checked_product("the plan", {count, sizeof(T)}), kAlignment);
}

int64_t count_of(Keys keys) { return keys.hi - keys.lo; }

}  // namespace

int64_t StepSizes::step_bytes() const {
  return bytes_for<Step>(1) + bytes_for<Item>(items[kDecode]) + bytes_for<Item>(items[kPrefill]) +
         bytes_for<SplitToken>(split_tokens) + bytes_for<Token>(tokens) +
         bytes_for<int32_t>(requests) + bytes_for<int32_t>(pages);
}

Schedule::Schedule(const BatchRules& rules)
    : page_size_(rules.geometry.page_size),
      num_kv_heads_(rules.geometry.num_kv_heads),
      group_(rules.num_q_heads / num_kv_heads_),
      dim_(rules.geometry.head_dim) {}

int64_t Schedule::most_splits(Shape shape, int64_t row_blocks, int64_t num_keys) const {
  const int64_t wanted = kCuts[shape].blocks_per_request / (num_kv_heads_ * row_blocks);
  return std::clamp<int64_t>(std::min(wanted, num_keys / kCuts[shape].min_split_keys), 1,
                             kMaxSplits);
}

StepSizes Schedule::reserve(const BatchRules& rules) {
  const int64_t requests = std::min(rules.max_requests, rules.max_tokens);  // That have tokens.
  const int64_t prefills = std::min(requests, rules.max_tokens / (kItemRows<kDecode> / group_ + 1));
  const int64_t row_blocks = rules.max_tokens * group_ / kItemRows<kPrefill> + prefills;
  const int64_t decode_splits = most_splits(kDecode, 1, rules.max_kv_len);
  const int64_t prefill_splits = most_splits(kPrefill, 1, rules.max_kv_len);
  // A request that is cut makes at most `blocks_per_request` blocks, which bounds its partials too.
  const int64_t cut_items = kCuts[kPrefill].blocks_per_request / num_kv_heads_;
  const int64_t cut_partials = std::max(decode_splits * kItemRows<kDecode>,
                                        prefills == 0 ? 0 : cut_items * kItemRows<kPrefill>) /
                               group_;
  const int64_t splits = std::max(decode_splits, prefill_splits);
  const StepSizes most{
      .items = {requests * decode_splits,
                prefills == 0
                    ? 0
                    : std::min(row_blocks * prefill_splits, row_blocks + prefills * cut_items)},
      .split_tokens = splits == 1 ? 0 : rules.max_tokens,
      .tokens = rules.max_tokens,
      .requests = rules.max_requests,
      .pages = requests * (rules.max_kv_len / std::max<int64_t>(page_size_, 1) + 2),
      .partials = splits == 1 ? 0 : std::min(rules.max_tokens * splits, requests * cut_partials)};
  static_cast<void>(most.step_bytes());  // Refuses what no machine could hold.
  for (const Shape shape : {kDecode, kPrefill}) items_[shape].reserve(most.items[shape]);
  split_tokens_.reserve(most.split_tokens);
  tokens_.reserve(most.tokens);
  q_lens_.reserve(most.requests);
  pages_.reserve(most.pages);
  return most;
}

void Schedule::assign(const CheckedBatch& batch) {
  for (std::vector<Item>& items : items_) items.clear();
  split_tokens_.clear();
  tokens_.clear();
  q_lens_.clear();
  pages_ = batch.pages;
  num_partials_ = 0;
  max_q_len_ = batch.max_q_len;
  for (int32_t number = 0; number < std::ssize(batch.requests); ++number) {
    q_lens_.push_back(batch.requests[number].q_len);
    if (q_lens_.back() != 0) add_request(batch, number);
  }
  for (std::vector<Item>& items : items_) {
    std::ranges::sort(items, {}, [](const Item& item) {
      return std::tuple(-count_of(item.keys), item.request.number, item.split, item.first_index,
                        item.first_member);
    });
  }
}

void Schedule::add_request(const CheckedBatch& batch, int32_t number) {
  const Request& request = batch.requests[number];
  const int64_t rows = request.q_len * group_;
  const Shape shape = rows <= kItemRows<kDecode> ? kDecode : kPrefill;
  const int64_t item_rows = kCuts[shape].item_rows;
  const int64_t length = std::max(request.visible.size(), 1);
  const int64_t split_keys =
      round_up(ceil_div(length, most_splits(shape, ceil_div(rows, item_rows), length)), kKeyStep);
  const RequestPlace place{.number = number,
                           .first_token = request.first_row,
                           .num_splits = static_cast<int32_t>(ceil_div(length, split_keys)),
                           .first_partial = num_partials_};
  if (place.num_splits > 1) num_partials_ += int64_t{place.num_splits} * request.q_len;
  for (int32_t index = 0; index < request.q_len; ++index) {
    const KeyRange visible = batch.visible(request, index);
    tokens_.push_back({{visible.lo, visible.hi}, batch.position(request, index)});
    if (place.num_splits > 1) split_tokens_.push_back({place, index});
  }

  for (int64_t row = 0; row < rows; row += item_rows) {
    Item item{.request = place,
              .first_index = static_cast<int32_t>(row / group_),
              .first_member = static_cast<int32_t>(row % group_),
              .num_rows = static_cast<int32_t>(std::min(item_rows, rows - row))};
    KeyRange seen;
    KeyRange by_all = request.visible;
    for (int32_t index = item.first_index; index * group_ < row + item.num_rows; ++index) {
      const Keys visible = tokens_[request.first_row + index].visible;
      seen = seen | KeyRange{visible.lo, visible.hi};
      by_all = by_all & KeyRange{visible.lo, visible.hi};
    }
    item.seen_by_all = {by_all.lo, by_all.hi};
    for (; item.split < place.num_splits; ++item.split) {
      const auto first = static_cast<int32_t>(request.visible.lo + item.split * split_keys);
      const KeyRange keys = seen & KeyRange{first, static_cast<int32_t>(first + split_keys)};
      // An item without keys still has sinks to attend to, and results to store.
      Item& added = items_[shape].emplace_back(item);
      if (keys.empty()) continue;
      added.keys = {keys.lo, keys.hi};
      added.first_page = request.first_page + (request.offset + keys.lo) / page_size_;
      added.first_slot = static_cast<uint32_t>((request.offset + keys.lo) % page_size_);
    }
  }
}

StepSizes Schedule::sizes() const {
  return {.items = {std::ssize(items_[kDecode]), std::ssize(items_[kPrefill])},
          .split_tokens = std::ssize(split_tokens_),
          .tokens = std::ssize(tokens_),
          .requests = std::ssize(q_lens_),
          .pages = std::ssize(pages_),
          .partials = num_partials_};
}

void Schedule::serialize(std::byte* target, const std::byte* address) const {
  int64_t end = bytes_for<Step>(1);
  const auto append = [&]<class T>(const std::vector<T>& array) {
    const int64_t begin = std::exchange(end, end + bytes_for<T>(std::ssize(array)));
    std::ranges::copy(array, reinterpret_cast<T*>(target + begin));
    return reinterpret_cast<const T*>(address + begin);
  };
  const Step step{.num_requests = static_cast<int32_t>(q_lens_.size()),
                  .num_tokens = static_cast<int32_t>(tokens_.size()),
                  .max_q_len = static_cast<int32_t>(max_q_len_),
                  .num_split_tokens = static_cast<int32_t>(split_tokens_.size()),
                  .num_items = {std::ssize(items_[kDecode]), std::ssize(items_[kPrefill])},
                  .items = {append(items_[kDecode]), append(items_[kPrefill])},
                  .split_tokens = append(split_tokens_),
                  .tokens = append(tokens_),
                  .q_lens = append(q_lens_),
                  .pages = append(pages_)};
  std::memcpy(target, &step, sizeof(step));
}

std::vector<int64_t> Schedule::costs() const {
  std::vector<int64_t> costs;
  for (const Shape shape : {kPrefill, kDecode}) {
    for (const Item& item : items_[shape]) {
      costs.insert(costs.end(), num_kv_heads_,
                   kCuts[shape].item_rows * count_of(item.keys) * 2 * dim_);
    }
  }
  return costs;
}

}  // namespace splitfuse::detail::cuda
