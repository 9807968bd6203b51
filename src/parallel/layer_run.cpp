#include "parallel/layer_run.hpp"

#include <bit>

#include "core/arrays.hpp"
#include "parallel/selected_rows.hpp"
#include "plan/arguments.hpp"
#include "plan/run_arrays.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// Narrows options that cover the heads of a DCP group to those of this rank, for messages of keys.
RunOptions for_messages(RunOptions options, const Setup& setup) {
  const int64_t count = setup.num_q_heads;
  const int64_t first = setup.place.d * count;
  const HeadRange kv_heads = setup.kv_heads_of(setup.place.d);
  options.new_keys = options.new_values = {};
  options.skip_mass = 0;
  if (options.selected && options.selected.shape[1] > 1)
    options.selected = options.selected.slice(1, kv_heads.begin, kv_heads.end);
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

ConstView first_rows(const ConstView& array, int64_t count) {
  return array ? array.slice(0, 0, count) : array;
}

/// The type in which separate new keys travel. A narrower one than the query's would allow the
/// kernels to round more.
DType type_of_new_keys(const ConstView& q, const RunOptions& options) {
  const bool are_alike = options.new_keys.dtype == q.dtype && options.new_values.dtype == q.dtype;
  return options.new_keys && are_alike ? q.dtype : DType::kFloat32;
}

void check_keys_to_store(const StepLayout& layout, const LayerRun::Arguments& arguments) {
  const auto& [q, k, v, cache, out, options] = arguments;
  if (!k && !v) return;
  require(!layout.setup().rules.separate_new_kv,
          "{} is given, but a plan with separate_new_kv stores nothing: it takes new_keys and "
          "new_values alone",
          k ? "k" : "v");
  layout.require_all_rows("k", k);
  check_write(storage_of(cache), k, v);
}

/// `check_run` gets `selected` without its entries, which it would seek by the batch's tokens.
Call check_attention(const StepLayout& layout, const LayerRun::Arguments& arguments) {
  const auto& [q, k, v, cache, out, options] = arguments;
  const Setup& setup = layout.setup();
  require_shape("q", q, "rows, q_heads, dim", {kAnySize, setup.num_q_heads, kAnySize});
  layout.require_all_rows("q", q);
  const ConstView& selected = options.selected;
  RunOptions without_entries = options;
  if (selected) {
    require_shape("selected", selected, "rows, kv_heads or 1, count",
                  {q.shape[0], kAnySize, kAnySize});
    require(selected.shape[1] == 1 || selected.shape[1] == setup.geometry.num_kv_heads,
            "selected has shape {}, but its axis 1 must be 1 or the {} KV heads", selected,
            setup.geometry.num_kv_heads);
    require_range("the last axis of selected", selected.shape[2], 0, limits::kMaxLength);
    without_entries.selected = selected.slice(1, 0, 1).slice(2, 0, 0);
  }
  const Call call = check_run(setup.rules, layout.batch(),
                              {q, storage_of(cache), out, without_entries}, 0, setup.num_q_heads);
  require_apart("out", out, "selected", selected);
  require_apart("lse", options.lse, "selected", selected);
  if (selected) check_selected_rows(layout, selected, options.selected_block);
  return call;
}

}  // namespace

LayerRun::LayerRun(const Link& link, const Setup& setup, const KVCache& cache)
    : plain_rows_(plain_rows(storage_of(cache), DType::kFloat32)),
      query_flows_{QueryFlow(link, setup, Route::kMoveQueries),
                   QueryFlow(link, setup, Route::kWhole)},
      new_keys_(link, setup, setup.rules.separate_new_kv ? plain_rows_ : storage_of(cache)),
      cached_keys_(link, setup, storage_of(cache)),
      accumulator_(setup) {
  const int64_t num_rows = setup.capacity.rows;
  reserve_rows(queries_, num_rows,
               {nullptr, DType::kFloat32, {0, setup.num_q_heads, setup.geometry.head_dim}});
  Partial::reserve(total_, num_rows, setup.num_q_heads, setup.geometry.value_dim);
}

void LayerRun::check(const StepLayout& layout, const Arguments& arguments,
                     SharedArguments& shared) {
  const auto& [q, k, v, cache, out, options] = arguments;
  const Setup& setup = layout.setup();
  const Call call = check_attention(layout, arguments);
  check_keys_to_store(layout, arguments);

  const auto bits = [](float number) { return Digest().add(std::bit_cast<int32_t>(number)); };
  shared.add("the type of q", Digest().add(static_cast<int64_t>(q.dtype)));
  shared.add("the type of the cache", format_of(cache));
  shared.add("scale", bits(call.scale));
  shared.add("softcap", bits(call.softcap));
  shared.add("whether k is given", Digest().add(k ? 1 : 0));
  shared.add("the type of new_keys", Digest().add(to_string(type_of_new_keys(q, options))));
  const ConstView& selected = options.selected;
  shared.add(
      "the type or the shape of selected",
      selected
          ? Digest().add(to_string(selected.dtype)).add(selected.shape[1]).add(selected.shape[2])
          : Digest());
  shared.add("selected_block", options.selected_block);
  shared.add("skip_mass", bits(call.skip_mass));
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

void LayerRun::start_new_keys(const StepLayout& layout, const Arguments& arguments) {
  const auto& [q, k, v, cache, out, options] = arguments;
  const int64_t num_rows = layout.num_rows();
  if (!layout.setup().rules.separate_new_kv) {
    return new_keys_.start(layout, first_rows(k, num_rows), first_rows(v, num_rows),
                           storage_of(cache));
  }
  plain_rows_ = plain_rows(storage_of(cache), type_of_new_keys(q, options));
  new_keys_.start(layout, first_rows(options.new_keys, num_rows),
                  first_rows(options.new_values, num_rows), plain_rows_);
}

void LayerRun::run(StepLayout& layout, const Arguments& arguments) {
  if (layout.set_stores_keys(static_cast<bool>(arguments.k)) || !is_planned_) {
    for (QueryFlow& flow : query_flows_) flow.plan(layout);
    is_planned_ = true;
  }
  KVCache& cache = arguments.cache;
  const int64_t num_rows = layout.num_rows();
  const ConstView q = whole_queries(first_rows(arguments.q, num_rows),
                                    first_rows(arguments.options.q_rope, num_rows));
  RunOptions options = arguments.options;
  options.q_rope = {};
  options.lse = {};
  const Partial total = Partial::reserve(total_, num_rows, q.shape[1], arguments.out.shape[2]);
  total.clear();

  for (QueryFlow& flow : query_flows_) flow.send_queries(q, options.selected);
  const bool splits = layout.has_split_requests();
  if (splits) start_new_keys(layout, arguments);
  if (layout.stores_keys()) {
    cache.write(first_rows(arguments.k, num_rows), first_rows(arguments.v, num_rows),
                layout.row_slots());
  }

  // All new keys are stored before any page is read, since requests may share pages. The last
  // message of them is attended later, while the results of the query flows travel.
  const int64_t last_turn = layout.place().pcp - 1;
  if (splits) {
    accumulator_.start(layout, q, for_messages(options, layout.setup()), total);
    for (int64_t turn = 0; turn < last_turn; ++turn) {
      new_keys_.send(turn + 1);
      new_keys_.attend(turn, NewKeyFlow::kHeads, accumulator_);
      new_keys_.attend(turn, NewKeyFlow::kTails, accumulator_);
      new_keys_.receive(turn + 1, cache);
    }
  }
  const bool moves_keys = layout.has(Route::kMoveKeys);
  if (moves_keys) cached_keys_.start(layout, cache, options.selected_block);
  for (QueryFlow& flow : query_flows_) flow.attend(cache, options);
  const bool has_dcp = layout.place().dcp > 1;
  if (splits && has_dcp) new_keys_.attend(last_turn, NewKeyFlow::kHeads, accumulator_);
  for (QueryFlow& flow : query_flows_) flow.merge_over_dcp();
  if (splits && !has_dcp) new_keys_.attend(last_turn, NewKeyFlow::kHeads, accumulator_);
  if (splits) new_keys_.attend(last_turn, NewKeyFlow::kTails, accumulator_);
  if (moves_keys) cached_keys_.attend(accumulator_);
  for (QueryFlow& flow : query_flows_) flow.merge_over_pcp(total);

  const Partial result{arguments.out, arguments.options.lse};
  merger_.add(total);
  merger_.merge_into(result.rows(0, num_rows));
  result.rows(num_rows, result.out.shape[0] - num_rows).clear_with_output();
}

}  // namespace splitfuse::detail::parallel
