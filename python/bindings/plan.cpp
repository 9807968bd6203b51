#include "splitfuse/plan.hpp"

#include <nanobind/stl/vector.h>

#include "batch.hpp"
#include "kv_cache.hpp"
#include "options.hpp"

namespace splitfuse::python {
namespace {

using CacheArg = Annotated<"splitfuse._core.KVCache | splitfuse._core.CacheGeometry">;

CacheGeometry geometry_of(nb::handle cache) {
  if (nb::isinstance<PyCache>(cache)) return nb::cast<const PyCache&>(cache).geometry();
  if (nb::isinstance<CacheGeometry>(cache)) return nb::cast<CacheGeometry>(cache);
  fail<TypeError>("cache is of type {}, but must be a KVCache or a CacheGeometry",
                  nb::inst_name(cache));
}

/// A cache's own must be the one that is given, if any is.
Device device_for(nb::handle cache, nb::handle given) {
  if (!nb::isinstance<PyCache>(cache)) return given.is_none() ? Device() : to_device(given);
  const Device device = nb::cast<const PyCache&>(cache).device();
  if (!given.is_none() && to_device(given) != device) {
    fail<TypeError>("device is {}, but must be left out or be that of the cache, {}", given,
                    to_string(device).c_str());
  }
  return device;
}

void construct(Plan* self, const PyBatch& batch, const CacheArg& cache, int64_t num_q_heads,
               const CausalArg& causal, const WindowArg& window, bool separate_new_kv,
               bool share_prefixes, std::optional<int64_t> max_requests,
               std::optional<int64_t> max_tokens, std::optional<int64_t> max_kv_len,
               const DeviceArg& device) {
  const CausalFlags flags(causal);
  const PlanOptions options{.causal = flags.view(),
                            .window = to_window(window),
                            .separate_new_kv = separate_new_kv,
                            .share_prefixes = share_prefixes,
                            .max_requests = max_requests,
                            .max_tokens = max_tokens,
                            .max_kv_len = max_kv_len,
                            .device = device_for(cache, device)};
  const CacheGeometry geometry = geometry_of(cache);
  const Batch requests = batch.view();
  const OnCurrentStream stream(*options.device);
  const WithoutGil unlocked;
  new (self) Plan(requests, geometry, num_q_heads, options);
}

void update(Plan& self, const PyBatch& batch, const CausalArg& causal) {
  std::optional<CausalFlags> flags;
  if (!causal.is_none()) flags.emplace(causal);
  const Batch requests = batch.view();
  const OnCurrentStream stream(self.device());
  const WithoutGil unlocked;
  flags ? self.update(requests, flags->view()) : self.update(requests);
}

nb::object run(const RunKeywords& keywords, Plan& self, const SameArray& q, PyCache& cache) {
  const Operation operation("splitfuse.Plan.run");
  const Array queries = Array::input("q", q);
  const KVCache& pages = cache.checked();
  return keywords.run(queries, pages.geometry().value_dim,
                      [&](const View& out, const RunOptions& options) {
                        self.run(queries.view(), pages, out, options);
                      });
}

nb::object attend(const RunKeywords& keywords, const SameArray& q, PyCache& cache,
                  const PyBatch& batch, const CausalArg& causal, const WindowArg& window,
                  bool share_prefixes) {
  const Operation operation("splitfuse.attention");
  const CausalFlags flags(causal);
  const PlanOptions plan_options{
      .causal = flags.view(), .window = to_window(window), .share_prefixes = share_prefixes};
  const Array queries = Array::input("q", q);
  const Batch requests = batch.view();
  const KVCache& pages = cache.checked();
  return keywords.run(queries, pages.geometry().value_dim,
                      [&](const View& out, const RunOptions& options) {
                        attention(queries.view(), pages, requests, out, plan_options, options);
                      });
}

/// Without the GIL, since it waits for any thread that runs the plan.
template <auto kQuery>
auto query(Plan& self) {
  const WithoutGil unlocked;
  return (self.*kQuery)();
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan> plan(module, "Plan",
                        "The work of one step, divided once and run for every layer.");
  plan.def("__init__", &construct, "batch"_a, "cache"_a, "num_q_heads"_a, nb::kw_only(),
           "causal"_a = true, "window"_a = nb::none(), "separate_new_kv"_a = false,
           "share_prefixes"_a = false, "max_requests"_a = nb::none(), "max_tokens"_a = nb::none(),
           "max_kv_len"_a = nb::none(), "device"_a = nb::none(),
           "Checks the batch and copies what it needs. `cache` gives only the geometry and "
           "device.\n\n"
           "`causal` is one bool or one per request. `window` is a count of keys, the query's "
           "own\nincluded, or an inclusive band (left, right) with None for an open side.")
      .def("update", &update, "batch"_a, nb::kw_only(), "causal"_a = nb::none(),
           "Plans the next step in place. If it raises, the plan is as it was.")
      .def_prop_ro("device",
                   [](const Plan& self) { return nb::str(to_string(self.device()).c_str()); })
      .def_prop_ro("num_requests", &query<&Plan::num_requests>)
      .def_prop_ro("num_tokens", &query<&Plan::num_tokens>)
      .def("work_costs", &query<&Plan::work_costs>,
           "The estimated cost of each work item, in the order in which threads take them.")
      .def("__repr__", [](Plan& self) {
        return nb::str("Plan(num_requests={}, num_tokens={})")
            .format(query<&Plan::num_requests>(self), query<&Plan::num_tokens>(self));
      });
  def_with_run_keywords(
      plan, "run", &run,
      "Attends q [tokens, q_heads, head_dim] or [requests, queries, q_heads, head_dim].\n\n"
      "Returns the output, or (output, LSE) with `return_lse`. Rows that see no key, and\n"
      "rows beyond the batch's tokens, get 0 and an LSE of -inf.",
      "q"_a, "cache"_a, nb::kw_only());
  def_with_run_keywords(module, "attention", &attend,
                        "Plans and runs in one call, with the keywords of `Plan` and `Plan.run`.",
                        "q"_a, "cache"_a, "batch"_a, nb::kw_only(), "causal"_a = true,
                        "window"_a = nb::none(), "share_prefixes"_a = false);
}

}  // namespace splitfuse::python
