#include "splitfuse/select_keys.hpp"

#include <span>

#include "batch.hpp"
#include "kv_cache.hpp"
#include "options.hpp"
#include "splitfuse/limits.hpp"

namespace splitfuse::python {
namespace {

SameArray select(const SameArray& q, PyCache& cache, const PyBatch& batch, const ArrayArg& weights,
                 int64_t count, const CausalArg& causal, const WindowArg& window,
                 const SameArray& out, bool return_scores) {
  const Operation operation("splitfuse.select_keys");
  const CausalFlags flags(causal);
  const Array queries = Array::input("q", q);
  const Array head_weights = Array::input("weights", weights);
  if (count < 1 || count > limits::kMaxLength) {
    fail("count is {}, but must be from 1 to {}", count, limits::kMaxLength);
  }
  // The library refuses any other number of axes.
  ConstView like = queries.view();
  like.rank = std::max(like.rank, 3);
  like.shape[like.rank - 2] = 1;
  like.shape[like.rank - 1] = count;
  const auto empty = [&](DType dtype) {
    return Array::empty(queries.framework(), dtype, std::span(like.shape).first(like.rank));
  };
  const Array positions = out.is_none() ? empty(DType::kInt32) : Array::output("out", out);
  const View& target = positions.writable_view();
  if (target.shape[target.rank - 1] != count) {
    fail("count is {}, but must be the last size of out, {}", count, target.shape[target.rank - 1]);
  }
  const Array scores = return_scores ? empty(DType::kFloat32) : Array();

  const SelectOptions options{flags.view(), to_window(window), scores.writable_view()};
  const Batch requests = batch.view();
  const KVCache& pages = cache.checked();
  {
    const WithoutGil unlocked;
    select_keys(queries.view(), pages, requests, head_weights.view(), target, options);
  }
  if (return_scores) return nb::object(nb::make_tuple(positions.object(), scores.object()));
  return positions.object();
}

}  // namespace

void bind_select_keys(nb::module_& module) {
  module.def("select_keys", &select, "q"_a, "cache"_a, "batch"_a, "weights"_a, "count"_a,
             nb::kw_only(), "causal"_a = true, "window"_a = nb::none(), "out"_a = nb::none(),
             "return_scores"_a = false,
             "Picks each token's `count` best visible keys, for `selected`.\n\n"
             "A key's score is the sum over heads of weight * max(0, q.k), with q [tokens, heads,\n"
             "head_dim], weights [tokens, heads] and a cache of one KV head. Returns int32\n"
             "[tokens, 1, count]: positions, ascending, and then -1. Ties go to the lower "
             "position.\n`return_scores` adds their float32 scores, with -inf beside each -1.");
}

}  // namespace splitfuse::python
