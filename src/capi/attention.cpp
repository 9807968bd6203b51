// Plans, attention in one call, and the merge.

#include <string>
#include <vector>

#include "capi/arguments.hpp"
#include "capi/handles.hpp"
#include "splitfuse/merge.hpp"
#include "splitfuse/plan.hpp"

namespace sf = splitfuse;
namespace capi = splitfuse::detail::capi;
using capi::from_c, capi::guarded, capi::required, capi::returning;

struct splitfuse_plan : sf::Plan {};

splitfuse_status splitfuse_plan_create(const splitfuse_batch* batch,
                                       const splitfuse_cache_geometry* geometry,
                                       int64_t num_q_heads, const splitfuse_plan_options* options,
                                       splitfuse_plan** plan) {
  return returning("plan", plan, [&] {
    const splitfuse_cache_geometry& given = required("geometry", geometry);
    const sf::CacheGeometry sizes{given.num_pages, given.page_size, given.num_kv_heads,
                                  given.head_dim,  given.value_dim, given.packed};
    return new splitfuse_plan{sf::Plan(from_c(batch), sizes, num_q_heads, from_c(options))};
  });
}

void splitfuse_plan_destroy(splitfuse_plan* plan) { delete plan; }

splitfuse_status splitfuse_plan_update(splitfuse_plan* plan, const splitfuse_batch* batch,
                                       const splitfuse_causal* causal) {
  return guarded([&] {
    if (causal == nullptr) return required("plan", plan).update(from_c(batch));
    required("plan", plan).update(from_c(batch), from_c(*causal));
  });
}

splitfuse_status splitfuse_plan_run(splitfuse_plan* plan, const splitfuse_view* q,
                                    const splitfuse_kv_cache* cache, const splitfuse_view* out,
                                    const splitfuse_run_options* options) {
  return guarded([&] {
    required("plan", plan)
        .run(from_c("q", q), required("cache", cache), from_c("out", out), from_c(options));
  });
}

splitfuse_status splitfuse_plan_check(const splitfuse_plan* plan, const splitfuse_view* q,
                                      const splitfuse_kv_cache* cache, const splitfuse_view* out,
                                      const splitfuse_run_options* options) {
  return guarded([&] {
    required("plan", plan)
        .check(from_c("q", q), required("cache", cache), from_c("out", out), from_c(options));
  });
}

splitfuse_status splitfuse_plan_num_requests(const splitfuse_plan* plan, int64_t* count) {
  return returning("count", count, [&] { return required("plan", plan).num_requests(); });
}

splitfuse_status splitfuse_plan_num_tokens(const splitfuse_plan* plan, int64_t* count) {
  return returning("count", count, [&] { return required("plan", plan).num_tokens(); });
}

splitfuse_status splitfuse_plan_work_costs(const splitfuse_plan* plan, int64_t* costs,
                                           int64_t capacity, int64_t* count) {
  return guarded([&] {
    capi::store_list("costs", required("plan", plan).work_costs(), costs, capacity, count);
  });
}

splitfuse_status splitfuse_attention(const splitfuse_view* q, const splitfuse_kv_cache* cache,
                                     const splitfuse_batch* batch, const splitfuse_view* out,
                                     const splitfuse_plan_options* plan_options,
                                     const splitfuse_run_options* run_options) {
  return guarded([&] {
    sf::attention(from_c("q", q), required("cache", cache), from_c(batch), from_c("out", out),
                  from_c(plan_options), from_c(run_options));
  });
}

splitfuse_status splitfuse_merge(const splitfuse_view* outs, const splitfuse_view* lses,
                                 int64_t num_parts, const splitfuse_view* out,
                                 const splitfuse_view* lse) {
  return guarded([&] {
    if (num_parts < 1) {
      capi::refuse("num_parts", "is " + std::to_string(num_parts) + ", but must be at least 1");
    }
    const auto parts = [&](std::string_view name, const splitfuse_view* first) {
      required(name, first);
      std::vector<sf::ConstView> views;
      for (int64_t part = 0; part < num_parts; ++part)
        views.emplace_back(from_c(name, first + part));
      return views;
    };
    sf::merge(parts("outs", outs), parts("lses", lses), from_c("out", out), from_c("lse", lse));
  });
}
