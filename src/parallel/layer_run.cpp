#include "parallel/layer_run.hpp"

#include <bit>

#include "core/arrays.hpp"
#include "plan/arguments.hpp"
#include "plan/run_arrays.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// Narrows options that cover the heads of a DCP group to those of this rank.
RunOptions for_own_heads(RunOptions options, const StepLayout& layout) {
  const int64_t count = layout.setup().num_q_heads;
  const int64_t first = layout.place().d * count;
  const HeadRange kv_heads = layout.kv_heads_of(layout.place().d);
  for (const auto& [name, member, axes] : kRunArrays) {
    ConstView& array = options.*member;
    if (!array) continue;
    if (axes == RunArray::kPerHead) array = array.slice(0, first, first + count);
    if (axes == RunArray::kPerSink) array = array.slice(1, kv_heads.begin, kv_heads.end);
    if (axes == RunArray::kPerPair && array.rank > 2 && array.shape[1] > 1)
      array = array.slice(1, first, first + count);
  }
  return options;
}

Digest digest_of(const ConstView& per_head) {
  Digest digest;
  for (int64_t head = 0; head < per_head.shape[0]; ++head) {
    const float number = load_float(row_of(per_head, head), per_head.dtype);
    digest.add(std::bit_cast<int32_t>(number));
  }
  return digest;
}

}  // namespace

LayerRun::LayerRun(const Link& link)
    : query_flows_{QueryFlow(link, Route::kMoveQueries), QueryFlow(link, Route::kWhole)},
      new_keys_(link),
      cached_keys_(link) {}

void LayerRun::check(const StepLayout& layout, const Arguments& arguments,
                     SharedArguments& shared) {
  const auto& [q, k, v, cache, out, options] = arguments;
  const Setup& setup = layout.setup();
  require(!options.new_keys && !options.new_values,
          "new_keys and new_values do not apply to a ParallelPlan: give them as k and v");
  require(!options.selected,
          "selected is not supported by a ParallelPlan: run a Plan on each rank's shard, and merge "
          "the results");
  require(options.skip_mass == 0, "skip_mass is not supported by a ParallelPlan");
  require_shape("q", q, "rows, q_heads, dim", {kAnySize, setup.num_q_heads, kAnySize});
  layout.require_all_rows("q", q);
  const Call call = check_run(setup.rules, layout.batch(), {q, storage_of(cache), out, options}, 0,
                              setup.num_q_heads);
  layout.require_all_rows("k", k);
  check_write(storage_of(cache), k, v);
  require_no_sketch(cache);

  const auto bits = [](float number) { return Digest().add(std::bit_cast<int32_t>(number)); };
  shared.add("the type of q", Digest().add(static_cast<int64_t>(q.dtype)));
  shared.add("the type of the cache", format_of(cache));
  shared.add("scale", bits(call.scale));
  shared.add("softcap", bits(call.softcap));
  shared.add("products", static_cast<int64_t>(call.products));
  shared.add("the number of sink_keys", call.num_sinks);
  // Other DCP groups have other heads, and so other numbers.
  const bool is_one_group = setup.place.tp == setup.place.dcp;
  for (const auto& [name, member, axes] : kRunArrays) {
    const ConstView& array = options.*member;
    if (axes == RunArray::kPerHead && is_one_group) {
      shared.add(name, digest_of(array));
    } else if (axes == RunArray::kPerHead || axes == RunArray::kPerPair) {
      shared.add(name, Digest().add(array ? 1 : 0));
    }
  }
  shared.add("the static scales or the key_center of the cache",
             is_one_group ? scales_of(cache) : Digest());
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
  // message of them is attended later, while the results of the query flows travel.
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

}  // namespace splitfuse::detail::parallel
