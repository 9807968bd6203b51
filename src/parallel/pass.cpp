#include "parallel/pass.hpp"

#include <algorithm>

#include "core/arrays.hpp"

namespace splitfuse::parallel {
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

void Pass::start_packed(const StepLayout& layout, const Shard& shard) {
  layout_ = &layout;
  shard_ = shard;
  is_paged_ = false;
  is_loaded_ = false;
  num_rows_ = 0;
  pieces_.clear();
  for (auto* list : {&q_lens_, &kv_lens_, &q_starts_, &kv_offsets_, &causal_, &parents_}) {
    list->clear();
  }
}

void Pass::start_paged(const StepLayout& layout) {
  start_packed(layout, layout.place().shard);
  is_paged_ = true;
}

void Pass::add(const Piece& piece) {
  pieces_.push_back(piece);
  q_lens_.push_back(piece.queries.size());
  kv_lens_.push_back(piece.keys.size());
  q_starts_.push_back(piece.queries.begin - piece.keys.begin);
  kv_offsets_.push_back(piece.first_key_row);
  causal_.push_back(piece.request == nullptr || piece.request->causal ? 1 : 0);
  num_rows_ += piece.queries.size();
}

void Pass::skip_rows(int64_t count) {
  if (count > 0) add({.queries = {0, count}, .keys = {}});
}

void Pass::follow_trees() {
  const std::span<const int64_t> parents = layout_->parents();
  if (parents.empty()) return;
  for (const Piece& piece : pieces_) {
    if (piece.queries.empty()) continue;
    const auto own = parents.subspan(piece.request->first_token, piece.request->q_len);
    parents_.insert(parents_.end(), own.begin(), own.end());
  }
}

void Pass::load_plan(const CacheGeometry& geometry, int64_t num_q_heads) {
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

/// The pieces' part of a mask or a bias. Axes along which it repeats are not written out.
ConstView Pass::select_scores(const ConstView& scores, Buffer& buffer) const {
  if (!scores) return scores;
  const ConstView all = with_all_axes(scores);
  const bool by_query = varies(all, 1);
  const int64_t num_heads = varies(all, 2) ? all.shape[2] : 1;
  int64_t num_keys = 1;
  for (const Piece& piece : pieces_) num_keys = std::max(num_keys, piece.keys.size());
  const View selected = reserve_rows(buffer, by_query ? num_rows_ : std::ssize(pieces_),
                                     {nullptr, scores.dtype, {0, num_heads, num_keys}});

  int64_t row = 0;
  for (const Piece& piece : pieces_) {
    const int64_t count = by_query ? piece.queries.size() : 1;
    if (!piece.queries.empty() && !piece.keys.empty()) {
      const RequestLayout& request = *piece.request;
      const int64_t index = varies(all, 0) ? request.index : 0;
      const int64_t query = (scores.rank == 4 ? 0 : request.first_token) + piece.queries.begin -
                            request.new_tokens().begin;
      const int64_t offset = index * all.strides[0] + (by_query ? query * all.strides[1] : 0) +
                             piece.keys.begin * all.strides[3];
      copy_array({all.data + offset * size_of(all.dtype),
                  all.dtype,
                  {count, num_heads, piece.keys.size()},
                  {all.strides[1], all.strides[2], all.strides[3]}},
                 selected.slice(0, row, row + count).slice(2, 0, piece.keys.size()));
    }
    row += count;
  }
  if (by_query) return selected;
  return {selected.data, selected.dtype, {selected.shape[0], num_heads, 1, num_keys}};
}

void Pass::run(const ConstView& q, const KVCache& cache, const Partial& result,
               RunOptions options) {
  if (!is_loaded_ || cache.geometry() != planned_geometry_) load_plan(cache.geometry(), q.shape[1]);
  options.mask = select_scores(options.mask, mask_);
  options.bias = select_scores(options.bias, bias_);
  options.lse = result.lse;
  plan_->run(q, cache, result.out, options);
}

RunOptions without_sinks(RunOptions options) {
  options.sink_keys = options.sink_values = options.sink_logits = {};
  return options;
}

}  // namespace splitfuse::parallel
