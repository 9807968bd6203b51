#include "parallel/sub_batch.hpp"

#include <algorithm>

#include "core/arrays.hpp"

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

}  // namespace

void SubBatch::start_packed(const StepLayout& layout, const Shard& shard) {
  layout_ = &layout;
  shard_ = shard;
  is_paged_ = false;
  is_loaded_ = false;
  num_rows_ = 0;
  parts_.clear();
  for (auto* list : {&q_lens_, &kv_lens_, &q_starts_, &kv_offsets_, &causal_, &parents_}) {
    list->clear();
  }
}

void SubBatch::start_paged(const StepLayout& layout) {
  start_packed(layout, layout.place().shard);
  is_paged_ = true;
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

void SubBatch::load_plan(const CacheGeometry& geometry, int64_t num_q_heads) {
  Batch batch{.q_lens = q_lens_, .kv_lens = kv_lens_, .shard = shard_};
  batch.q_starts = q_starts_;
  if (!parents_.empty()) batch.parents = parents_;
  if (is_paged_) {
    batch.page_table = layout_->page_table();
  } else {
    batch.kv_offsets = kv_offsets_;
  }
  const Causal causal{ConstView(causal_)};
  if (plan_ && geometry == planned_geometry_) {
    plan_->update(batch, causal);
  } else {
    const Setup& setup = layout_->setup();
    plan_ = Plan(batch, geometry, num_q_heads,
                 {.causal = causal,
                  .window = setup.window,
                  .share_prefixes = is_paged_ && setup.share_prefixes});
    planned_geometry_ = geometry;
  }
  is_loaded_ = true;
}

/// The sub-requests' part of a mask or a bias. Axes along which it repeats are not written out.
ConstView SubBatch::select_scores(const ConstView& scores, Buffer& buffer) const {
  if (!scores) return scores;
  const ConstView all = with_all_axes(scores);
  const bool by_query = varies(all, 1);
  const int64_t num_heads = varies(all, 2) ? all.shape[2] : 1;
  int64_t num_keys = 1;
  for (const SubRequest& part : parts_) num_keys = std::max(num_keys, part.keys.size());
  const View selected = reserve_rows(buffer, by_query ? num_rows_ : std::ssize(parts_),
                                     {nullptr, scores.dtype, {0, num_heads, num_keys}});

  int64_t row = 0;
  for (const SubRequest& part : parts_) {
    const int64_t count = by_query ? part.queries.size() : 1;
    if (!part.queries.empty() && !part.keys.empty()) {
      const RequestLayout& request = *part.request;
      const int64_t index = varies(all, 0) ? request.index : 0;
      const int64_t query = (scores.rank == 4 ? 0 : request.first_token) + part.queries.begin -
                            request.new_tokens().begin;
      const int64_t offset = index * all.strides[0] + (by_query ? query * all.strides[1] : 0) +
                             part.keys.begin * all.strides[3];
      copy_array({all.data + offset * size_of(all.dtype),
                  all.dtype,
                  {count, num_heads, part.keys.size()},
                  {all.strides[1], all.strides[2], all.strides[3]}},
                 selected.slice(0, row, row + count).slice(2, 0, part.keys.size()));
    }
    row += count;
  }
  if (by_query) return selected;
  return {selected.data, selected.dtype, {selected.shape[0], num_heads, 1, num_keys}};
}

void SubBatch::run(const ConstView& q, const KVCache& cache, const Partial& result,
                   RunOptions options) {
  if (!is_loaded_ || cache.geometry() != planned_geometry_) load_plan(cache.geometry(), q.shape[1]);
  for (size_t index = 0; index < kRunArrays.size(); ++index) {
    ConstView& array = options.*kRunArrays[index].member;
    if (kRunArrays[index].axes == RunArray::kPerPair)
      array = select_scores(array, selected_[index]);
  }
  options.lse = result.lse;
  plan_->run(q, cache, result.out, options);
}

RunOptions without_sinks(RunOptions options) {
  options.sink_keys = options.sink_values = options.sink_logits = {};
  return options;
}

}  // namespace splitfuse::detail::parallel
