// A plan over its life: updates, capacity, what it copies, and how it divides the work.

#include <algorithm>
#include <array>
#include <numeric>

#include "support/case.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

void run(Plan& plan, const Ramp& ramp) {
  ramp.out.reset();
  plan.run(ramp.q, ramp.cache, ramp.out, {.lse = ramp.lse});
}

TEST(Plan, NoLengthSurvivesAnUpdate) {
  const Ramp ramp({1, 1}, {8, 14});
  fill(ramp.kv_lens, {8, 8});
  Plan plan(ramp.batch, ramp.cache, 1, {.max_requests = 2, .max_tokens = 2, .max_kv_len = 16});
  run(plan, ramp);
  EXPECT_TRUE(ramp.saw({{3.5, 8}, {3.5, 8}}));

  fill(ramp.kv_lens, {2, 14});
  plan.update(ramp.batch);
  run(plan, ramp);
  EXPECT_TRUE(ramp.saw({{0.5, 2}, {6.5, 14}}));

  fill(ramp.q_lens, {0, 1});
  plan.update(ramp.batch);
  run(plan, ramp);
  EXPECT_TRUE(plan.num_requests() == 2 && plan.num_tokens() == 1 && ramp.batch.num_tokens() == 1);
  EXPECT_TRUE(ramp.saw({{6.5, 14}, {0, 0}}));
}

TEST(Plan, AnUpdateMayChangeCausality) {
  const Ramp ramp({2, 2}, {4, 4});
  Plan plan(ramp.batch, ramp.cache, 1);
  plan.update(ramp.batch, Causal(indices({0, 1})));
  run(plan, ramp);
  EXPECT_TRUE(ramp.saw({{1.5, 4}, {1.5, 4}, {1, 3}, {1.5, 4}}));
  plan.update(ramp.batch, false);
  plan.update(ramp.batch);
  run(plan, ramp);
  EXPECT_TRUE(ramp.saw({{1.5, 4}, {1.5, 4}, {1.5, 4}, {1.5, 4}}));
}

TEST(Plan, AnUpdatedPlanGivesTheBitsOfAFreshOne) {
  for_each_seed(60, [](uint64_t seed) {
    Random random(seed, {3});
    Recipe recipe = draw_recipe(random, 8'000'000);
    recipe.capacity = false;
    SCOPED_TRACE(describe(recipe));
    const ScopedThreads threads(recipe.threads);
    const Case step(recipe);
    const KVCache cache = step.cache();
    step.attend();
    const auto fresh = step.row_bits();

    // An earlier step with no keys, and a later one with no queries, around the real one.
    const Array zeros = array_of(DType::kInt32, shape_of(step.batch.q_lens), {0});
    const Batch idle{.q_lens = zeros, .kv_lens = zeros, .page_table = step.batch.page_table};
    Plan plan(idle, cache.geometry(), step.num_q_heads(), step.plan);
    for (int round = 0; round < 2; ++round) {
      plan.update(step.batch, step.plan.causal);
      step.out_array.reset();
      plan.run(step.q, cache, step.out, step.run);
      EXPECT_TRUE(step.row_bits() == fresh);
      plan.update(idle, step.plan.causal);
      EXPECT_EQ(plan.num_tokens(), 0);
    }
  });
}

TEST(Plan, TheOutputMayReplaceTheQuery) {
  for_each_seed(30, [](uint64_t seed) {
    Random random(seed, {5});
    Recipe recipe = draw_recipe(random, 8'000'000);
    recipe.float32_out = false;
    recipe.q_rope_dim = 0;
    recipe.value_dim = std::min(recipe.value_dim, recipe.head_dim);
    SCOPED_TRACE(describe(recipe));
    const ScopedThreads threads(recipe.threads);
    Case step(recipe);
    step.attend();
    const auto apart = step.row_bits();
    step.out = writable(step.q.slice(step.q.rank - 1, 0, recipe.value_dim));
    step.attend();
    EXPECT_TRUE(step.row_bits() == apart);
  });
}

TEST(Plan, AFailedUpdateChangesNothing) {
  const Ramp ramp({2, 1}, {20, 30});
  Plan plan(ramp.batch, ramp.cache, 1, {.max_requests = 2, .max_tokens = 4, .max_kv_len = 31});
  const std::vector<int64_t> costs = plan.work_costs();
  const auto refused = [&](const Batch& batch, std::string_view word, const Causal& causal) {
    EXPECT_TRUE(refuses([&] { plan.update(batch, causal); }, {word}));
    run(plan, ramp);
    EXPECT_TRUE(ramp.saw({{9, 19}, {9.5, 20}, {14.5, 30}})) << word;
    EXPECT_TRUE(plan.num_requests() == 2 && plan.num_tokens() == 3 && plan.work_costs() == costs);
  };
  const Array ones = indices({1, 1});
  const Array three = indices({1, 1, 1});
  refused({three, three, consecutive({3, 1})}, "max_requests", false);
  refused({indices({3, 2}), ramp.kv_lens, ramp.page_table}, "max_tokens", false);
  refused({ones, indices({5, 32}), ramp.page_table}, "max_kv_len", false);
  refused({ones, ramp.kv_lens, indices({3, 2, 1, 4}, {2, 2})}, "page_table", false);
  refused({ones, ones, ramp.page_table, {}, {}, indices({-1, 0})}, "parents", true);
  refused({ones, ones, ramp.page_table}, "causal", Causal(three));

  plan.update(ramp.batch);  // Nor did any of those leave it not causal.
  run(plan, ramp);
  EXPECT_TRUE(ramp.saw({{9, 19}}));
}

TEST(Plan, KeepsItsOwnCopyOfTheBatch) {
  const Ramp ramp({2, 1}, {20, 30});
  std::optional<Plan> plan;
  {  // These arrays are unmapped when the scope ends.
    const Array table = consecutive({2, 2});
    plan.emplace(
        Batch{indices({2, 1}), indices({20, 30}), table, {}, indices({0, 0}), indices({-1, 0, -1})},
        ramp.cache, 1, PlanOptions{.causal = Causal(indices({1, 1}))});
    fill(table, {1e9});
  }
  Plan moved = std::move(*plan);
  plan.reset();
  run(moved, ramp);
  EXPECT_TRUE(ramp.saw({{9, 19}, {9.5, 20}, {14.5, 30}}));
}

TEST(Plan, PlansForDraftStepsShareNothing) {
  const Ramp ramp({1}, {18});
  std::vector<Plan> plans;
  for (const double length : {15, 16, 17}) {
    fill(ramp.kv_lens, {length});
    plans.emplace_back(ramp.batch, ramp.cache, 1, PlanOptions{.max_kv_len = 32});
  }
  fill(ramp.kv_lens, {3});
  plans[1].update(ramp.batch);
  for (const int step : {2, 0, 1, 2}) {
    const double length = step == 1 ? 3 : 15 + step;
    run(plans[step], ramp);
    EXPECT_TRUE(ramp.saw({{(length - 1) / 2, length}}));
  }
}

TEST(Plan, ServesLayersOfAnyTypeAndLayoutOnAnyThreadsAndInstructionSet) {
  Recipe recipe{.requests = {{1, 2100, 1}, {70, 150, 2}}, .num_kv_heads = 2, .group = 2};
  recipe.head_dim = recipe.value_dim = 32;
  const Case first(recipe);
  const ScopedThreads threads(1);
  Plan plan(first.batch, first.cache(), 4);
  for (const DType dtype : {DType::kInt8, DType::kBFloat16, DType::kFloat32}) {
    recipe.cache_type = dtype;
    recipe.layout = dtype == DType::kBFloat16 ? Layout::kNHD : Layout::kHND;
    recipe.num_sinks += 50;
    const Case layer(recipe);
    const Result expected = expected_result(layer);
    set_num_threads(num_threads() + 1);
    for_each_isa([&] {
      plan.run(layer.q, layer.cache(), layer.out, layer.run);
      EXPECT_TRUE(is_close(layer.out, layer.run.lse, expected, layer.epsilon()));
    });
  }
}

TEST(Attention, NoCallLeavesItsOptionsToTheNext) {
  const Ramp ramp({2}, {20});
  for (int round = 0; round < 2; ++round) {
    ramp.attend({.window = 4});
    EXPECT_TRUE(ramp.saw({{16.5, 4}, {17.5, 4}}));
    ramp.attend({.causal = false});
    EXPECT_TRUE(ramp.saw({{9.5, 20}, {9.5, 20}}));
    ramp.attend();
    EXPECT_TRUE(ramp.saw({{9, 19}, {9.5, 20}}));
    EXPECT_TRUE(refuses([&] { ramp.attend({.max_tokens = 1}); }, {"max_tokens"}));
  }
}

std::vector<int64_t> work_costs(const std::vector<int64_t>& q_lens, int64_t kv_len,
                                int64_t num_kv_heads, const PlanOptions& options = {}) {
  const int64_t requests = std::ssize(q_lens);
  const int64_t pages = kv_len / 16;
  const Array table = array_of(DType::kInt32, {requests, pages}, elements(consecutive({pages})));
  const Plan plan({indices(q_lens), indices(std::vector(requests, kv_len)), table},
                  CacheGeometry{pages, 16, num_kv_heads, 128, 128}, 32, options);
  return plan.work_costs();
}

/// The share of the time that 64 threads are busy, if each takes the next item when it is free.
double utilisation(const std::vector<int64_t>& costs) {
  std::vector<int64_t> busy(64);
  for (const int64_t cost : costs) *std::ranges::min_element(busy) += cost;
  return std::accumulate(busy.begin(), busy.end(), 0.0) / 64 /
         static_cast<double>(std::ranges::max(busy));
}

TEST(Plan, OneLongRequestKeeps64ThreadsEvenlyBusy) {
  const ScopedThreads threads(64);
  EXPECT_GE(utilisation(work_costs({1}, 32768, 2)), 0.9);
  for (const int64_t num_kv_heads : {1, 2, 8}) {
    EXPECT_GE(utilisation(work_costs({4096}, 4096, num_kv_heads)), 0.9) << num_kv_heads;
    EXPECT_GE(utilisation(work_costs({4096}, 32768, num_kv_heads)), 0.9) << num_kv_heads;
  }
}

TEST(Plan, ASmallRequestIsOneItemUnlessThreadsWouldBeIdle) {
  const auto count_items = [](int num_threads, int64_t dim) {
    const ScopedThreads threads(num_threads);
    const Array table = consecutive({4, 64});
    return Plan({indices({1, 1, 1, 1}), indices({1024, 1024, 1024, 1024}), table},
                CacheGeometry{256, 16, 2, dim, dim}, 2)
        .work_costs()
        .size();
  };
  EXPECT_EQ(count_items(2, 128), 4);
  EXPECT_EQ(count_items(16, 128), 16);
  EXPECT_EQ(count_items(16, 64), 8) << "half of these keys are too little for an item";
}

TEST(Plan, PromptsStayWholeWhileLaterOnesCanEvenOutTheThreads) {
  const ScopedThreads threads(2);
  const std::vector<int64_t> costs = work_costs({16, 16, 16, 16}, 1024, 2);
  const int64_t total = std::accumulate(costs.begin(), costs.end(), int64_t{0});
  EXPECT_GE(costs.front(), total / 8);
  EXPECT_LE(costs.back(), total / 16);
  std::array<int64_t, 2> busy{};
  for (const int64_t cost : costs) *std::ranges::min_element(busy) += cost;
  EXPECT_LE(std::ranges::max(busy), total * 51 / 100);
}

TEST(Plan, WindowsAndSharedPrefixesSaveWork) {
  const auto total = [](const std::vector<int64_t>& costs) {
    return std::accumulate(costs.begin(), costs.end(), int64_t{0});
  };
  const std::vector<int64_t> decodes(32, 1);
  const int64_t plain = total(work_costs(decodes, 8192, 8));
  EXPECT_LT(total(work_costs(decodes, 8192, 8, {.window = 512})) * 8, plain);
  EXPECT_LT(total(work_costs(decodes, 8192, 8, {.share_prefixes = true})), plain);
}

}  // namespace
}  // namespace splitfuse::test
