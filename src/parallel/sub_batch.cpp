#include "parallel/sub_batch.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "parallel/kv_message.hpp"
#include "parallel/selected_rows.hpp"

namespace splitfuse::detail::parallel {
namespace {

bool varies(const ConstView& view, int axis) {
  return view.shape[axis] != 1 && view.strides[axis] != 0;
}

/// A mask or a bias as [requests, queries, heads, keys]. With fewer axes it counts the tokens of
/// the whole batch as the queries of one request.
ConstView with_all_axes(const ConstView& scores) {
  const auto& size = scores.shape;
  const auto& step = scores.strides;
  if (scores.rank == 2) {
    return {scores.data, scores.dtype, {1, size[0], 1, size[1]}, {0, step[0], 0, step[1]}};
  }
  if (scores.rank == 3) {
    return {
        scores.data, scores.dtype, {1, size[0], size[1], size[2]}, {0, step[0], step[1], step[2]}};
  }
  return {scores.data,
          scores.dtype,
          {size[0], size[2], size[1], size[3]},
          {step[0], step[2], step[1], step[3]}};
}

/// Room for a mask or a bias: a power of two, since each step is a little longer than the last.
View reserve_scores(Buffer& buffer, DType dtype, int64_t rows, int64_t heads, int64_t keys) {
  const int64_t bytes = checked_product("a mask or a bias", {rows, heads, keys, size_of(dtype)});
  buffer.reserve(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))));
  return {buffer.data(), dtype, {rows, heads, keys}};
}

/// Of [sub-requests, heads, keys].
View for_all_queries(const View& scores) {
  return {scores.data, scores.dtype, {scores.shape[0], scores.shape[1], 1, scores.shape[2]}};
}

Batch no_requests() {
  const ConstView none(nullptr, DType::kInt64, {0});
  return {.q_lens = none, .kv_lens = none};
}

PlanOptions options_within(const Setup& setup, const Capacity& most, int64_t requests,
                           int64_t rows) {
  PlanOptions options{.window = setup.window};
  if (!most) return options;
  options.max_requests = std::min(requests, limits::kMaxRequests);
  options.max_tokens = rows;
  options.max_kv_len = most.kv_len;
  return options;
}

}  // namespace

SubBatch::SubBatch(const CacheGeometry& geometry, int64_t num_q_heads, const PlanOptions& options)
    : most_rows_(options.max_tokens.value_or(0)),
      plan_(no_requests(), geometry, num_q_heads, options) {
  const int64_t most_parts = options.max_requests.value_or(0);
  parts_.reserve(most_parts);
  for (auto* list : {&q_lens_, &kv_lens_, &q_starts_, &kv_offsets_, &causal_}) {
    list->reserve(most_parts);
  }
  parents_.reserve(most_rows_);
}

SubBatch SubBatch::for_own_shard(const Setup& setup, Route route) {
  const Capacity most = setup.capacity_for(route);
  PlanOptions options = options_within(setup, most, most.requests, most.tokens);
  options.separate_new_kv = route == Route::kWhole && setup.rules.separate_new_kv;
  options.share_prefixes = setup.share_prefixes;
  SubBatch sub_batch(setup.geometry, setup.rules.num_q_heads, options);
  sub_batch.is_paged_ = true;
  sub_batch.hides_new_keys_ = options.separate_new_kv && setup.place.shard.index != 0;
  if (sub_batch.hides_new_keys_)
    reserve_scores(sub_batch.hiding_mask_, DType::kBool, most.requests, 1, most.kv_len);
  return sub_batch;
}

SubBatch SubBatch::for_messages(const Setup& setup) {
  const Capacity most = setup.capacity_for(Route::kNewKeysOnly);
  // A split request makes up to three: the rows skipped before it, its head and its tail.
  return {KvMessage::geometry_for(setup.geometry, setup.kv_heads_of(0).size()), setup.num_q_heads,
          options_within(setup, most, 3 * most.split_requests, most.rows)};
}

void SubBatch::start(const StepLayout& layout, const Shard& shard) {
  layout_ = &layout;
  shard_ = shard;
  is_loaded_ = false;
  num_rows_ = 0;
  parts_.clear();
  for (auto* list : {&q_lens_, &kv_lens_, &q_starts_, &kv_offsets_, &causal_, &parents_}) {
    list->clear();
  }
}

void SubBatch::add(const SubRequest& part) {
  parts_.push_back(part);
  q_lens_.push_back(part.queries.size());
  kv_lens_.push_back(part.keys.size());
  q_starts_.push_back(part.queries.begin - part.keys.begin);
  kv_offsets_.push_back(part.first_key_row);
  causal_.push_back(part.request == nullptr || part.request->causal ? 1 : 0);
  num_rows_ += part.queries.size();
}

void SubBatch::skip_rows(int64_t count) {
  if (count > 0) add({.queries = {0, count}, .keys = {}});
}

void SubBatch::follow_trees() {
  const std::span<const int64_t> parents = layout_->parents();
  if (parents.empty()) return;
  for (const SubRequest& part : parts_) {
    if (part.queries.empty()) continue;
    const auto own = parents.subspan(part.request->first_token, part.request->q_len);
    parents_.insert(parents_.end(), own.begin(), own.end());
  }
}

void SubBatch::load_plan() {
  Batch batch{.q_lens = q_lens_, .kv_lens = kv_lens_, .shard = shard_};
  batch.q_starts = q_starts_;
  batch.kv_offsets = kv_offsets_;
  if (!parents_.empty()) batch.parents = parents_;
  if (is_paged_) batch.page_table = layout_->page_table();
  plan_.update(batch, ConstView(causal_));
  is_loaded_ = true;
}

int64_t SubBatch::most_keys() const { return std::max<int64_t>(std::ranges::max(kv_lens_), 1); }

/// The sub-requests' part of a mask or a bias. Axes along which it repeats are not written out.
View SubBatch::cut_scores(const ConstView& scores, Buffer& buffer) const {
  const ConstView all = with_all_axes(scores);
  const bool by_query = varies(all, 1);
  const int64_t num_heads = varies(all, 2) ? all.shape[2] : 1;
  const View cut = reserve_scores(buffer, scores.dtype, by_query ? num_rows_ : std::ssize(parts_),
                                  num_heads, most_keys());

  int64_t row = 0;
  for (const SubRequest& part : parts_) {
    const int64_t count = by_query ? part.queries.size() : 1;
    if (!part.queries.empty() && !part.keys.empty()) {
      const RequestLayout& request = *part.request;
      const int64_t index = varies(all, 0) ? request.index : 0;
      const int64_t query =
          (scores.rank == 4 ? 0 : request.first_token) + part.queries.begin - request.q_start;
      const int64_t offset = index * all.strides[0] + (by_query ? query * all.strides[1] : 0) +
                             part.keys.begin * all.strides[3];
      copy_array({all.data + offset * size_of(all.dtype),
                  all.dtype,
                  {count, num_heads, part.keys.size()},
                  {all.strides[1], all.strides[2], all.strides[3]}},
                 cut.slice(0, row, row + count).slice(2, 0, part.keys.size()));
    }
    row += count;
  }
  return by_query ? cut : for_all_queries(cut);
}

/// Separate new keys count on shard 0 alone. The other shards hide them instead of leaving them
/// out, since a plan knows the positions of drafts only if they are its last keys.
ConstView SubBatch::mask_without_new_keys(const ConstView& mask) {
  const View cut = mask ? cut_scores(mask, hiding_mask_)
                        : for_all_queries(reserve_scores(hiding_mask_, DType::kBool,
                                                         std::ssize(parts_), 1, most_keys()));
  int64_t row = 0;
  for (const SubRequest& part : parts_) {
    const int64_t num_cached = part.keys.size() - part.queries.size();
    const int64_t end = row + (cut.rank == 3 ? part.queries.size() : 1);
    for (; row < end; ++row) {
      for (int64_t head = 0; head < cut.shape[1]; ++head) {
        std::byte* keys = row_of(cut, row, head);
        if (!mask) std::memset(keys, 1, num_cached);
        std::memset(keys + num_cached, 0, part.queries.size());
      }
    }
  }
  return cut;
}

ConstView SubBatch::cut_selected(const ConstView& selected, int64_t block) {
  ConstView model = selected;
  model.dtype = DType::kInt32;
  const View cut = reserve_rows(selected_, num_rows_, model, most_rows_);
  int64_t row = 0;
  for (const SubRequest& part : parts_) {
    const int64_t end = row + part.queries.size();
    shift_selected(selected.slice(0, row, end), block, part.keys, cut.slice(0, row, end));
    row = end;
  }
  return cut;
}

void SubBatch::run(const ConstView& q, const KVCache& cache, const Partial& result,
                   RunOptions options) {
  if (!is_loaded_) load_plan();
  const bool is_whole_batch = is_paged_ && num_rows_ == layout_->num_tokens();
  for (size_t index = 0; index < kRunArrays.size(); ++index) {
    const RunArray& input = kRunArrays[index];
    ConstView& array = options.*input.member;
    if (input.member == &RunOptions::mask && hides_new_keys_) {
      array = mask_without_new_keys(array);
    } else if (input.axes == RunArray::kPerPair && array && !is_whole_batch) {
      array = cut_scores(array, scores_[index]);
    }
  }
  if (options.selected) options.selected = cut_selected(options.selected, options.selected_block);
  options.lse = result.lse;
  plan_.run(q, cache, result.out, options);
}

RunOptions without_sinks(RunOptions options) {
  options.sink_keys = options.sink_values = options.sink_logits = {};
  return options;
}

}  // namespace splitfuse::detail::parallel
