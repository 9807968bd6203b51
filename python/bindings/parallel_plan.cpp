#include "splitfuse/parallel_plan.hpp"

#include <algorithm>
#include <vector>

#include "batch.hpp"
#include "communicator.hpp"
#include "kv_cache.hpp"
#include "options.hpp"

namespace splitfuse::python {
namespace {

using Integers = Annotated<"numpy.typing.NDArray[numpy.int64]">;

struct PyParallelPlan {
  nb::object owner;  ///< Keeps the communicator alive.
  PyCommunicator* communicator;
  ParallelPlan plan;
};

ContextRoute to_route(std::string_view name) {
  if (name == "cheapest") return ContextRoute::kCheapest;
  if (name == "move_queries") return ContextRoute::kMoveQueries;
  if (name == "move_keys") return ContextRoute::kMoveKeys;
  fail("context_route is {!r}, but must be 'cheapest', 'move_queries' or 'move_keys'", name);
}

void construct(PyParallelPlan* self, PyCommunicator& communicator, const Grid& grid,
               const PyBatch& batch, PyCache& cache, int64_t num_q_heads, const CausalArg& causal,
               const WindowArg& window, bool separate_new_kv, bool share_prefixes,
               std::optional<int64_t> max_requests, std::optional<int64_t> max_tokens,
               std::optional<int64_t> max_kv_len, int64_t decode_threshold,
               std::string_view context_route) {
  const CausalFlags flags(causal);
  const PlanOptions plan_options{.causal = flags.view(),
                                 .window = to_window(window),
                                 .separate_new_kv = separate_new_kv,
                                 .share_prefixes = share_prefixes,
                                 .max_requests = max_requests,
                                 .max_tokens = max_tokens,
                                 .max_kv_len = max_kv_len};
  const ParallelOptions options{decode_threshold, to_route(context_route)};
  const KVCache& pages = cache.checked();
  const Batch requests = batch.view();
  ParallelPlan plan = communicator.locked([&] {
    return ParallelPlan(communicator, grid, requests, pages, num_q_heads, plan_options, options);
  });
  new (self) PyParallelPlan{nb::find(communicator), &communicator, std::move(plan)};
}

void update(PyParallelPlan& self, const PyBatch& batch, const CausalArg& causal) {
  std::optional<CausalFlags> flags;
  if (!causal.is_none()) flags.emplace(causal);
  const Batch requests = batch.view();
  self.communicator->locked(
      [&] { flags ? self.plan.update(requests, flags->view()) : self.plan.update(requests); });
}

nb::object run(const RunKeywords& keywords, PyParallelPlan& self, const SameArray& q,
               const ArrayArg& k, const ArrayArg& v, PyCache& cache) {
  const Operation operation("splitfuse.ParallelPlan.run");
  const Array queries = Array::input("q", q);
  const Array keys = Array::input("k", k);
  const Array values = Array::input("v", v);
  KVCache& pages = keys ? cache.written() : cache.checked();
  return keywords.run(
      queries, pages.geometry().value_dim, [&](const View& out, const RunOptions& options) {
        self.communicator->locked_without_gil([&] {
          self.plan.run(queries.view(), keys.view(), values.view(), pages, out, options);
        });
      });
}

template <auto kCount>
int64_t count(PyParallelPlan& self) {
  return self.communicator->locked([&] { return (self.plan.*kCount)(); });
}

template <auto kList>
Integers list(PyParallelPlan& self) {
  const std::vector<int64_t> items = self.communicator->locked([&] {
    const std::span<const int64_t> current = (self.plan.*kList)();
    return std::vector(current.begin(), current.end());
  });
  const Array array = Array::empty(Framework::kNumPy, DType::kInt64, std::array{std::ssize(items)});
  std::ranges::copy(items, reinterpret_cast<int64_t*>(array.writable_view().data));
  return array.object();
}

/// The caller's `out`, or a new array of `num_rows` rows like those of x.
Array result_for(const Array& x, int64_t num_rows, nb::handle out) {
  if (!out.is_none()) return Array::output("out", out);
  if (!x) fail("x is required, as an array of 1 to 4 axes");
  ConstView like = x.view();
  like.shape[0] = num_rows;
  return Array::empty(x.framework(), like.dtype, std::span(like.shape).first(like.rank));
}

SameArray gather(PyParallelPlan& self, const SameArray& x, const IndicesArg& tokens,
                 const SameArray& out) {
  const Operation operation("splitfuse.ParallelPlan.gather");
  const Array rows = Array::input("x", x);
  const Array wanted = Array::indices("tokens", tokens);
  const Array result = result_for(
      rows, wanted ? wanted.view().shape[0] : count<&ParallelPlan::num_tokens>(self), out);
  self.communicator->locked(
      [&] { self.plan.gather(rows.view(), result.writable_view(), wanted.view()); });
  return result.object();
}

SameArray convolve_rows(PyParallelPlan& self, const SameArray& x, const ArrayArg& weight,
                        const ArrayArg& state, const TableArg& reads, const IndicesArg& writes,
                        bool residual, bool zero_start, const SameArray& out) {
  const Operation operation("splitfuse.ParallelPlan.convolve");
  const Array inputs = Array::input("x", x);
  const Array taps = Array::input("weight", weight);
  const Array state_rows = Array::output("state", state);
  const Array read_rows = Array::table("reads", reads);
  const Array written_rows = Array::indices("writes", writes);
  const Array result = result_for(inputs, inputs.view().shape[0], out);
  self.communicator->locked([&] {
    self.plan.convolve(inputs.view(), taps.view(),
                       {state_rows.writable_view(), read_rows.view(), written_rows.view()},
                       result.writable_view(), {.residual = residual, .zero_start = zero_start});
  });
  return result.object();
}

void copy_slots(PyParallelPlan& self, PyCache& cache, const SlotCopies& copies) {
  const Operation operation("splitfuse.ParallelPlan.copy_slots");
  KVCache& pages = cache.written();
  self.communicator->locked([&] { self.plan.copy_slots(pages, copies); });
}

}  // namespace

void bind_parallel_plan(nb::module_& module) {
  nb::class_<PyParallelPlan> plan(module, "ParallelPlan",
                                  "Use `splitfuse.distributed.ParallelPlan`, which extends this.");
  plan.def("__init__", &construct, "communicator"_a, "grid"_a, "batch"_a, "cache"_a,
           "num_q_heads"_a, nb::kw_only(), "causal"_a = true, "window"_a = nb::none(),
           "separate_new_kv"_a = false, "share_prefixes"_a = false, "max_requests"_a = nb::none(),
           "max_tokens"_a = nb::none(), "max_kv_len"_a = nb::none(),
           "decode_threshold"_a = ParallelOptions{}.decode_threshold,
           "context_route"_a = "cheapest",
           "`batch` is the whole step, and `num_q_heads` counts this rank's heads.\n\n"
           "A request with more than `decode_threshold` new tokens is split over the PCP ranks.\n"
           "`context_route` says how its rows meet the cached keys: 'move_queries', 'move_keys',\n"
           "or the 'cheapest' of the two.")
      .def("update", &update, "batch"_a, nb::kw_only(), "causal"_a = nb::none(),
           "Plans the next step in place. If it raises, the plan is as it was.")
      .def("gather", &gather, "x"_a, "tokens"_a = nb::none(), nb::kw_only(), "out"_a = nb::none(),
           "Collects the rows x [rows, ...] of all PCP ranks, in the order of the batch's tokens."
           "\n\nWith `tokens`, a list of indices into those, it collects only them.")
      .def("convolve", &convolve_rows, "x"_a, "weight"_a, "state"_a = nb::none(), nb::kw_only(),
           "reads"_a = nb::none(), "writes"_a = nb::none(), "residual"_a = false,
           "zero_start"_a = false, "out"_a = nb::none(),
           "`splitfuse.convolve` on this rank's rows of x.\n\n"
           "`state`, `reads` and `writes` are those of the whole batch, on every rank.")
      .def("copy_slots", &copy_slots, "cache"_a, "copies"_a,
           "Carries out the copies of `Sequences.accept`, between ranks where need be.")
      .def_prop_ro("num_rows", &count<&ParallelPlan::num_rows>)
      .def_prop_ro("num_tokens", &count<&ParallelPlan::num_tokens>)
      .def_prop_ro("row_tokens", &list<&ParallelPlan::row_tokens>,
                   "[rows]: the batch's token in each of this rank's rows, or -1 for a pad.")
      .def_prop_ro("row_positions", &list<&ParallelPlan::row_positions>,
                   "[rows]: the position of each, or 0 for a pad.")
      .def_prop_ro("restore_order", &list<&ParallelPlan::restore_order>,
                   "[tokens]: where each token lies among the rows of all PCP ranks, end to end.")
      .def("__repr__", [](PyParallelPlan& self) {
        return nb::str("ParallelPlan(num_rows={}, num_tokens={})")
            .format(count<&ParallelPlan::num_rows>(self), count<&ParallelPlan::num_tokens>(self));
      });
  def_with_run_keywords(
      plan, "run", &run,
      "Stores k and v in the shards that own them, then attends. All are [rows, heads, dim].\n\n"
      "With None for both k and v, nothing is stored. `q_rope`, `new_keys`, `new_values`,\n"
      "`selected`, `out` and `lse` go by rows too. The other options are those that a single\n"
      "rank would have for the whole batch and the heads of this rank's DCP group.",
      "q"_a, "k"_a.none(), "v"_a.none(), "cache"_a, nb::kw_only());
}

}  // namespace splitfuse::python
