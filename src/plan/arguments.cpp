#include "plan/arguments.hpp"

#include <cmath>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/float_mode.hpp"
#include "plan/run_arrays.hpp"
#include "plan/selected_entries.hpp"
#include "plan/token_axes.hpp"

namespace splitfuse::detail {
namespace {

void check_geometry_matches(const CacheGeometry& planned, const CacheGeometry& given) {
  const auto check = [](std::string_view name, int64_t expected, int64_t actual) {
    require(expected == actual, "cache has {} {}, but the plan was made for {}", name, actual,
            expected);
  };
  check("num_kv_heads", planned.num_kv_heads, given.num_kv_heads);
  check("head_dim", planned.head_dim, given.head_dim);
  check("value_dim", planned.value_dim, given.value_dim);
  check("page_size", planned.page_size, given.page_size);
  check("num_pages", planned.num_pages, given.num_pages);
  check("packed", planned.packed ? 1 : 0, given.packed ? 1 : 0);
}

TokenInput per_head(std::string_view name, const ConstView& view, int64_t heads, Device device) {
  if (!view) return {};
  require_shape(name, view, "q_heads", {heads}, device);
  require_float(name, view);
  return {.data = view.data, .dtype = view.dtype, .dim = 1, .head_stride = stride_of(view, 0)};
}

/// A mask or a bias.
TokenInput per_pair(std::string_view name, const ConstView& view, const CheckedBatch& batch,
                    int64_t heads) {
  require_valid(name, view);
  require(view.rank >= 2,
          "{} has shape {}, but must be [tokens, keys], [tokens, q_heads, keys] or [requests, "
          "q_heads, queries, keys]",
          name, view);
  const auto stride = [&](int axis, std::string_view what, int64_t needed) {
    require(view.shape[axis] == 1 || view.shape[axis] >= needed,
            "{} has shape {}, but its axis {} must be 1 or cover the {} {} of the whole batch",
            name, view, axis, needed, what);
    return stride_of(view, axis);
  };
  require(last_size(view) >= batch.max_kv_len,
          "{} has shape {}, but its last axis must cover {} keys", name, view, batch.max_kv_len);
  TokenInput array{.data = view.data,
                   .dtype = view.dtype,
                   .dim = last_size(view),
                   .element_stride = stride_of(view, view.rank - 1)};
  if (view.rank == 4) {
    array.request_stride = stride(0, "requests", std::ssize(batch.requests));
    array.index_stride = stride(2, "queries", batch.max_q_len);
  } else {
    array.row_stride = stride(0, "tokens", batch.num_tokens);
  }
  if (view.rank > 2) {
    require(view.shape[1] == 1 || view.shape[1] == heads,
            "{} has shape {}, but its axis 1 must be 1 or the {} query heads", name, view, heads);
    array.head_stride = stride_of(view, 1);
  }
  return array;
}

/// Of [rows, heads, dim] or [pages, rows, heads, dim]. The keys are split where the cache's are.
KeySource unpaged_source(const ConstView& keys, const ConstView& values, const KeySource& cache) {
  const auto rows_of = [](const ConstView& view, int64_t begin, int64_t end) {
    const Format& format = find_format("rows", to_string(view.dtype));
    return PagedRows(heads_first(view, Layout::kNHD).slice(3, begin, end), format);
  };
  KeySource source;
  if (is_empty(keys)) return source;
  source.keys = rows_of(keys, 0, cache.keys.dim);
  if (cache.rope) source.rope = rows_of(keys, cache.keys.dim, last_size(keys));
  source.values = rows_of(values, 0, cache.values.dim);
  return source;
}

void add_sinks(const RunOptions& options, int64_t kv_heads, Device device, Call& call) {
  const ConstView& keys = options.sink_keys;
  const ConstView& values = options.sink_values;
  if (!keys && !values) return;
  require(keys && values, "sink_keys and sink_values must be given together");
  require_shape("sink_keys", keys, "sinks, kv_heads, head_dim", {kAnySize, kv_heads, call.head_dim},
                device);
  require_shape("sink_values", values, "sinks, kv_heads, value_dim",
                {keys.shape[0], kv_heads, call.value_dim}, device);
  require_range("the count of sink_keys", keys.shape[0], 0, limits::kMaxLength);
  require_float("sink_keys", keys);
  require_float("sink_values", values);
  require_rows("sink_keys", keys);
  require_rows("sink_values", values);
  call.num_sinks = static_cast<int32_t>(keys.shape[0]);
  call.sinks = unpaged_source(keys, values, call.cache);
}

void add_score_options(const RunOptions& options, const CheckedBatch& batch, int64_t heads,
                       Device device, Call& call) {
  const DefaultFloatMode mode;
  call.scale = options.scale.value_or(static_cast<float>(1 / std::sqrt(double{1} * call.head_dim)));
  require(std::isfinite(call.scale), "scale is {}, but must be finite", call.scale);
  if (options.softcap) {
    call.softcap = *options.softcap;
    require(call.softcap >= 1e-30F && call.softcap <= 1e30F,
            "softcap is {}, but must be positive and finite (1e-30 to 1e30), or left out",
            call.softcap);
  }
  call.alibi_slopes = per_head("alibi_slopes", options.alibi_slopes, heads, device);
  call.sink_logits = per_head("sink_logits", options.sink_logits, heads, device);
  call.bias_scales = per_head("bias_scales", options.bias_scales, heads, device);
  require(options.bias || !options.bias_scales, "bias_scales is given, but there is no bias");
  if (options.mask) {
    require_dtype("mask", options.mask, DType::kBool);
    call.mask = per_pair("mask", options.mask, batch, heads);
  }
  if (options.bias) {
    require_float("bias", options.bias);
    call.bias = per_pair("bias", options.bias, batch, heads);
  }
}

void add_selection(const RunOptions& options, const TokenAxes& axes, int64_t kv_heads, Call& call) {
  const ConstView& view = options.selected;
  require_range("selected_block", options.selected_block, 1, limits::kMaxLength);
  require(view || options.selected_block == 1, "selected_block is {}, but selected is not given",
          options.selected_block);
  if (!view) return;
  axes.check_shape("selected", view, kAnySize, kAnySize);
  const int64_t heads = view.shape[view.rank - 2];
  require(heads == 1 || heads == kv_heads,
          "selected has shape {}, but its axis {} must be 1 or the {} KV heads", view,
          view.rank - 2, kv_heads);
  require<TypeError>(view.dtype == DType::kInt32 || view.dtype == DType::kInt64,
                     "selected is {}, but must be int32 or int64", view.dtype);
  require_range("the last axis of selected", last_size(view), 0, limits::kMaxLength);
  call.selected = {axes.array(view, last_size(view)), options.selected_block};
  call.selected.entries.element_stride = stride_of(view, view.rank - 1);
  check_selected_entries(call);
}

void add_approximations(const RunOptions& options, const CacheStorage& cache, Call& call) {
  require(options.skip_mass >= 0 && options.skip_mass <= 0.5F,
          "skip_mass is {}, but must be from 0 to 0.5", options.skip_mass);
  if (options.skip_mass != 0) {
    require(static_cast<bool>(cache.sketch),
            "skip_mass is {}, but the cache was made without a sketch", options.skip_mass);
    require(!options.selected, "skip_mass is {}, but must be 0 where selected lists the keys",
            options.skip_mass);
  }
  require(options.products == Products::kExact || options.products == Products::kInt8,
          "products is {}, but must be exact or int8", static_cast<int>(options.products));
  call.skip_mass = options.skip_mass;
  call.sketch = &cache.sketch;
  call.products = options.products;
}

/// Threads write an output while others still read, so it must lie apart from every input.
void check_output(std::string_view name, const ConstView& output, const ConstView& q,
                  const CacheStorage& cache, const RunOptions& options) {
  if (!output) return;
  require_writable(name, output);
  require_apart(name, output, cache);
  // A row's query is read before its result is written, so the one may replace the other.
  const bool in_place = output.data == q.data && output.rank == q.rank && output.dtype == q.dtype &&
                        output.strides == q.strides && last_size(output) <= last_size(q);
  if (!in_place) require_apart(name, output, "q", q);
  for (const RunArray& input : kRunArrays) {
    if (options.*input.member) require_apart(name, output, input.name, options.*input.member);
  }
}

}  // namespace

void require_query_axes(const ConstView& q, int64_t num_tokens, Device device) {
  require_valid("q", q, device);
  require(q.rank == 3 || q.rank == 4,
          "q has shape {}, but must be [tokens, q_heads, head_dim] or [requests, queries, "
          "q_heads, head_dim]",
          q);
  const int64_t rows = checked_product("q", {q.shape[0], q.rank == 4 ? q.shape[1] : 1});
  require(rows <= limits::kMaxTokens, "q has shape {}, but may have at most {} tokens", q,
          limits::kMaxTokens);
  require(rows >= num_tokens, "q has {} rows, but q_lens has {} tokens", rows, num_tokens);
}

Call check_run(const BatchRules& rules, const CheckedBatch& batch, const RunArguments& arguments,
               int64_t num_rows, int64_t num_q_heads) {
  const auto& [q, cache, out, options] = arguments;
  const CacheGeometry& geometry = rules.geometry;
  check_geometry_matches(geometry, cache.geometry);
  Call call;
  call.batch = &batch;
  call.num_q_heads = static_cast<int32_t>(num_q_heads);
  call.group = static_cast<int32_t>(num_q_heads / geometry.num_kv_heads);
  call.head_dim = static_cast<int32_t>(geometry.head_dim);
  call.value_dim = static_cast<int32_t>(geometry.value_dim);
  call.page_size = geometry.page_size;
  call.cache = cache.attended;
  call.basis = cache.basis;

  const Device device = cache.keys.device;
  const TokenAxes axes(q, batch, num_rows, device);
  if (options.q_rope) {
    axes.check("q_rope", options.q_rope, num_q_heads, kAnySize);
    require_dtype("q_rope", options.q_rope, q.dtype);
    require_range("the width of q_rope", last_size(options.q_rope), 1, call.head_dim - 1);
    call.q_rope = axes.array(options.q_rope, last_size(options.q_rope));
  }
  axes.check("q", q, num_q_heads, call.head_dim - call.q_rope.dim);
  call.q = axes.array(q, last_size(q));

  if (rules.separate_new_kv) {
    axes.check("new_keys", options.new_keys, geometry.num_kv_heads, call.head_dim);
    axes.check("new_values", options.new_values, geometry.num_kv_heads, call.value_dim);
    call.new_kv = unpaged_source(options.new_keys, options.new_values, call.cache);
    call.new_kv_by_request = axes.by_request();
  } else {
    require(!options.new_keys && !options.new_values,
            "{} is given, but the plan was not made with separate_new_kv",
            options.new_keys ? "new_keys" : "new_values");
  }
  add_sinks(options, geometry.num_kv_heads, device, call);
  add_score_options(options, batch, rules.num_q_heads, device, call);
  add_selection(options, axes, geometry.num_kv_heads, call);
  add_approximations(options, cache, call);

  axes.check("out", out, num_q_heads, call.value_dim);
  require<TypeError>(out.dtype == q.dtype || out.dtype == DType::kFloat32,
                     "out is {}, but must be float32 or the query's type, {}", out.dtype, q.dtype);
  check_output("out", out, q, cache, options);
  call.out = axes.array(out, call.value_dim);
  if (options.lse) {
    axes.check_per_head("lse", options.lse, num_q_heads);
    require_dtype("lse", options.lse, DType::kFloat32);
    check_output("lse", options.lse, q, cache, options);
    require_apart("lse", options.lse, "out", out);
    call.lse = axes.array(options.lse, 1);
  }
  return call;
}

}  // namespace splitfuse::detail
