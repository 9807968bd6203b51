#include "parallel/layer_run.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arrays.hpp"
#include "core/float_mode.hpp"
#include "plan/arguments.hpp"

namespace splitfuse::parallel {
namespace {

/// Narrows options that cover the heads of a DCP group to those of this rank.
RunOptions for_own_heads(RunOptions options, const StepLayout& layout) {
  const int64_t count = layout.setup().num_q_heads;
  const int64_t first = layout.place().d * count;
  for (ConstView* array : {&options.alibi_slopes, &options.sink_logits}) {
    if (*array) *array = array->slice(0, first, first + count);
  }
  for (ConstView* array : {&options.mask, &options.bias}) {
    if (array->rank > 2 && array->shape[1] > 1) *array = array->slice(1, first, first + count);
  }
  const HeadRange kv_heads = layout.kv_heads_of(layout.place().d);
  for (ConstView* array : {&options.sink_keys, &options.sink_values}) {
    if (*array) *array = array->slice(1, kv_heads.begin, kv_heads.end);
  }
  return options;
}

/// The axes of a mask or a bias that depend on the batch.
void require_covers_batch(std::string_view name, const ConstView& scores,
                          const StepLayout& layout) {
  if (!scores) return;
  int64_t max_q_len = 0;
  int64_t max_kv_len = 0;
  for (const RequestLayout& request : layout.requests()) {
    max_q_len = std::max(max_q_len, request.q_len);
    if (request.q_len > 0) max_kv_len = std::max(max_kv_len, request.kv_len);
  }
  const auto covers = [&](int axis, int64_t needed, std::string_view what) {
    require(scores.shape[axis] >= needed || (scores.shape[axis] == 1 && axis != scores.rank - 1),
            "{} has shape {}, but its axis {} must cover the {} {} of the whole batch", name,
            scores, axis, needed, what);
  };
  covers(scores.rank - 1, max_kv_len, "keys");
  if (scores.rank < 4) return covers(0, layout.num_tokens(), "tokens");
  covers(0, std::ssize(layout.requests()), "requests");
  covers(2, max_q_len, "queries");
}

/// Makes the checks of `Plan::run`, for a batch without tokens.
void check_like_a_plan(const StepLayout& layout, int64_t num_q_heads, const ConstView& q,
                       const KVCache& cache, const View& out, const RunOptions& options) {
  const BatchRules rules{.geometry = layout.setup().geometry, .band = {}};
  make_call(CheckedBatch{}, rules, num_q_heads, q, storage_of(cache), out, options);
}

Digest digest_of(const ConstView& per_head) {
  Digest digest;
  for (int64_t head = 0; head < per_head.shape[0]; ++head) {
    const float number = load_float(per_head.slice(0, head, head + 1).data, per_head.dtype);
    digest.add(std::bit_cast<int32_t>(number));
  }
  return digest;
}

}  // namespace

LayerRun::LayerRun(const Link& link)
    : query_flows_{QueryFlow(link, Route::kMoveQueries), QueryFlow(link, Route::kWhole)},
      new_keys_(link),
      cached_keys_(link) {}

void LayerRun::check(const StepLayout& layout, const Arguments& arguments, Terms& terms) {
  const auto& [q, k, v, cache, out, options] = arguments;
  const Setup& setup = layout.setup();
  require(!options.new_keys && !options.new_values,
          "new_keys and new_values do not apply to a ParallelPlan: give them as k and v");
  require_shape("q", q, "rows, q_heads, dim", {kAnySize, setup.num_q_heads, kAnySize});
  layout.require_all_rows("q", q);
  check_like_a_plan(layout, setup.num_q_heads, q, cache, out,
                    {.q_rope = options.q_rope, .lse = options.lse});

  RunOptions of_group = options;
  of_group.q_rope = {};
  of_group.lse = {};
  const int64_t num_heads = setup.place.dcp * setup.num_q_heads;
  check_like_a_plan(layout, num_heads, {nullptr, q.dtype, {0, num_heads, setup.geometry.head_dim}},
                    cache, {nullptr, q.dtype, {0, num_heads, setup.geometry.value_dim}}, of_group);
  require_covers_batch("mask", options.mask, layout);
  require_covers_batch("bias", options.bias, layout);

  layout.require_all_rows("k", k);
  const int64_t no_slot = -1;
  cache.write(k, v, {&no_slot, {k.shape[0]}, {0}});

  const DefaultFloatMode mode;
  const auto bits = [](float number) { return Digest().add(std::bit_cast<int32_t>(number)); };
  const auto default_scale = static_cast<float>(1 / std::sqrt(double{1} * setup.geometry.head_dim));
  terms.add("the type of q", Digest().add(static_cast<int64_t>(q.dtype)));
  terms.add("the type of the cache", format_of(cache));
  terms.add("scale", bits(options.scale.value_or(default_scale)));
  terms.add("softcap", bits(options.softcap.value_or(0)));
  terms.add("the number of sink_keys", options.sink_keys.shape[0]);
  terms.add("mask and bias", Digest().add(options.mask ? 1 : 0).add(options.bias ? 1 : 0));
  // Other DCP groups have other heads, and so other numbers.
  const bool is_one_group = setup.place.tp == setup.place.dcp;
  const auto compared = [&](const ConstView& array) {
    return is_one_group ? digest_of(array) : Digest().add(array.rank);
  };
  terms.add("alibi_slopes", compared(options.alibi_slopes));
  terms.add("sink_logits", compared(options.sink_logits));
  terms.add("the static scales of the cache", is_one_group ? scales_of(cache) : Digest());
}

ConstView LayerRun::whole_queries(const ConstView& q, const ConstView& q_rope) {
  if (!q_rope) return q;
  const int64_t dim = q.shape[2] + q_rope.shape[2];
  const View whole = reserve_rows(queries_, q.shape[0], {nullptr, q.dtype, {0, q.shape[1], dim}});
  copy_array(q, whole.slice(2, 0, q.shape[2]));
  copy_array(q_rope, whole.slice(2, q.shape[2], dim));
  return whole;
}

void LayerRun::run(const StepLayout& layout, const Arguments& arguments) {
  if (!is_planned_) {
    for (QueryFlow& flow : query_flows_) flow.plan(layout);
    is_planned_ = true;
  }
  KVCache& cache = arguments.cache;
  const ConstView q = whole_queries(arguments.q, arguments.options.q_rope);
  const ConstView k = arguments.k.slice(0, 0, layout.num_rows());
  const ConstView v = arguments.v ? arguments.v.slice(0, 0, layout.num_rows()) : ConstView();
  RunOptions options = arguments.options;
  options.q_rope = {};
  options.lse = {};
  const Partial total = Partial::reserve(total_, q.shape[0], q.shape[1], arguments.out.shape[2]);
  total.clear();

  for (QueryFlow& flow : query_flows_) flow.send_queries(q);
  const bool splits = layout.has_split_requests();
  if (splits) new_keys_.start(layout, k, v, cache);
  cache.write(k, v, layout.row_slots());

  // All new keys are stored before any page is read, since requests may share pages. The last
  // parcel of them is attended later, while the results of the query flows travel.
  const int64_t last_turn = layout.place().pcp - 1;
  if (splits) {
    accumulator_.start(layout, q, for_own_heads(options, layout), total);
    for (int64_t turn = 0; turn < last_turn; ++turn) {
      new_keys_.send(turn + 1);
      new_keys_.attend(turn, NewKeyFlow::kHeads, accumulator_);
      new_keys_.attend(turn, NewKeyFlow::kTails, accumulator_);
      new_keys_.receive(turn + 1, cache);
    }
  }
  const bool moves_keys = layout.has(Route::kMoveKeys);
  if (moves_keys) cached_keys_.start(layout, cache);
  for (QueryFlow& flow : query_flows_) flow.attend(cache, options);
  const bool has_dcp = layout.place().dcp > 1;
  if (splits && has_dcp) new_keys_.attend(last_turn, NewKeyFlow::kHeads, accumulator_);
  for (QueryFlow& flow : query_flows_) flow.merge_over_dcp();
  if (splits && !has_dcp) new_keys_.attend(last_turn, NewKeyFlow::kHeads, accumulator_);
  if (splits) new_keys_.attend(last_turn, NewKeyFlow::kTails, accumulator_);
  if (moves_keys) cached_keys_.attend(accumulator_);
  for (QueryFlow& flow : query_flows_) flow.merge_over_pcp(total);

  merger_.add(total);
  merger_.merge_into({arguments.out, arguments.options.lse});
}

}  // namespace splitfuse::parallel
