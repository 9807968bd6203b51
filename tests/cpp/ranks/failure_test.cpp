// Mistakes reach every rank, change nothing, and leave the ranks in step.

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

constexpr Grid kGrid{.pcp = 3};

TEST(RankFailures, AllLearnThatThePlansDiffer) {
  on_ranks(3, [](Communicator& communicator) {
    const int64_t odd = communicator.rank() == 1 ? 1 : 0;
    Steps steps(communicator, kGrid);
    const auto disagree = [](const std::function<void()>& call, std::string_view about) {
      return refuses(call, {"the ranks disagree about", about});
    };
    EXPECT_TRUE(disagree([&] { steps.plan({4 + odd}, {9}); }, "the batch's q_lens"));
    EXPECT_TRUE(disagree([&] { steps.plan({4}, {9 + odd}); }, "the batch's kv_lens"));
    EXPECT_TRUE(disagree(
        [&] { steps.plan(std::vector(1 + odd, int64_t{1}), std::vector(1 + odd, int64_t{1})); },
        "requests in the batch: rank 0 has 1 and rank 1 has 2"));
    EXPECT_TRUE(disagree([&] { steps.plan({4}, {9}, {}, {.causal = odd == 0}); }, "causal"));
    EXPECT_TRUE(disagree([&] { steps.plan({4}, {9}, {}, {.window = 4 + odd}); }, "window"));
    EXPECT_TRUE(
        disagree([&] { steps.plan({4}, {9}, {.decode_threshold = odd}); }, "decode_threshold"));
    EXPECT_TRUE(
        disagree([&] { Steps(communicator, kGrid, 1 + odd).plan({4}, {9}); }, "num_q_heads"));
    EXPECT_TRUE(
        disagree([&] { Steps(communicator, {.pcp = 3, .interleave = 1 + odd}).plan({4}, {9}); },
                 "interleave"));

    ParallelPlan plan = steps.plan({3}, {3});
    ParallelPlan other = steps.plan({3}, {4});
    const Array parents = indices({-1, 0, 1 - odd});
    Batch tree = steps.batch({3}, {3});
    tree.parents = parents;
    EXPECT_TRUE(disagree([&] { plan.update(tree); }, "parents"));
    const Array start = indices({odd});
    Batch moved = steps.batch({3}, {3});
    moved.q_starts = start;
    EXPECT_TRUE(disagree([&] { plan.update(moved); }, "q_starts"));
    EXPECT_TRUE(disagree([&] { steps.plan({4}, {9}, {}, {.separate_new_kv = odd == 1}); },
                         "separate_new_kv"));
    const Array selected = array_of(DType::kInt32, {3, 1, 2}, {0});
    EXPECT_TRUE(disagree([&] { steps.ramp(plan, 0, {.selected = selected.slice(2, odd, 2)}); },
                         "selected"));
    EXPECT_TRUE(
        disagree([&] { steps.ramp(plan, 0, {.selected = selected, .selected_block = 1 + odd}); },
                 "selected_block"));
    const Array rows = array_of(DType::kFloat32, {3, 1, Steps::kDim}, {0});
    const Array keys = odd == 1 ? Array() : rows;
    const Array out(DType::kFloat32, shape_of(rows));
    EXPECT_TRUE(
        disagree([&] { plan.run(rows, keys, keys, steps.cache, out); }, "whether k is given"));
    EXPECT_TRUE(disagree([&] { steps.ramp(odd == 1 ? other : plan); }, "the plan in use"));
    EXPECT_TRUE(disagree([&] { steps.ramp(plan, 0, {.softcap = 1 + odd}); }, "softcap"));
    const Array slope = array_of(DType::kFloat32, {1}, {static_cast<double>(odd)});
    EXPECT_TRUE(disagree([&] { steps.ramp(plan, 0, {.alibi_slopes = slope}); }, "alibi_slopes"));
    EXPECT_TRUE(
        disagree([&] { odd == 1 ? plan.update(steps.batch({3}, {3})) : void(steps.ramp(plan)); },
                 "which call comes next"));
    EXPECT_TRUE(are_near(steps.ramp(plan), {0, 0.5, 1}));
  });
}

TEST(RankFailures, BadInputOnOneRankStopsAllBeforeAnyWrite) {
  on_ranks(3, [](Communicator& communicator) {
    const bool is_bad = communicator.rank() == 2;
    Steps steps(communicator, kGrid);
    ParallelPlan plan = steps.plan({6}, {6}, {.decode_threshold = 1});
    const auto stops = [&](const std::function<void()>& call, std::string_view cause) {
      return refuses(call, {is_bad ? "" : "rank 2 refused the call", cause});
    };

    Batch batch = steps.batch({9}, {9});
    const Array table = indices({is_bad ? 32 : 0}, {1, 1});
    batch.page_table = table;
    EXPECT_TRUE(stops([&] { plan.update(batch); }, "page_table[0][0] is 32"));

    const Array rows = array_of(DType::kFloat32, {2, 1, Steps::kDim}, {1});
    const Array out(DType::kFloat32, shape_of(rows));
    const auto run = [&](const ConstView& q, const ConstView& v, const RunOptions& options) {
      return [=, &plan, &steps] {
        plan.run(is_bad ? q : rows, rows, is_bad ? v : rows, steps.cache, out,
                 is_bad ? options : RunOptions());
      };
    };
    const Array mask(DType::kBool, {2, 6});
    EXPECT_TRUE(stops(run(rows.slice(0, 0, 1), rows, {}), "q has 1 rows"));
    EXPECT_TRUE(stops(run(rows, rows.slice(2, 0, 8), {}), "v has shape [2, 1, 8]"));
    EXPECT_TRUE(stops(run(rows, rows, {.softcap = -1}), "softcap is -1"));
    EXPECT_TRUE(stops(run(rows, rows, {.sink_keys = rows}), "sink_values"));
    EXPECT_TRUE(stops(run(rows, rows, {.mask = mask}), "the 6 tokens of the whole batch"));
    EXPECT_TRUE(stops(run(rows, rows, {.new_keys = rows}), "new_keys"));
    EXPECT_TRUE(stops(run(rows, rows, {.selected = rows}), "selected is float32"));
    for (const double entry : {-2, 3 * 8 * 16}) {
      const Array selected = array_of(DType::kInt32, {2, 1, 2}, {0, 1, 2, entry});
      EXPECT_TRUE(stops(run(rows, rows, {.selected = selected}),
                        "in row 1, but entries must be from -1 to 383"));
    }
    EXPECT_TRUE(stops(run(rows, rows, {.skip_mass = 0.1F}), "without a sketch"));
    EXPECT_TRUE(
        stops(run(Array(DType::kFloat32, {1, 2, 1, Steps::kDim}), rows, {}), "q has shape"));
    EXPECT_TRUE(stops([&] { plan.run(rows, is_bad ? Array() : rows, rows, steps.cache, out); },
                      "k is required"));
    EXPECT_TRUE(stops(
        [&] {
          plan.gather(rows, out, indices({0, is_bad ? 6 : 5}));
        },
        "tokens[1] is 6"));
    if (is_bad) {
      communicator.refuse("the disk is full");
    } else {
      EXPECT_TRUE(stops(run(rows, rows, {}), "the disk is full"));
    }

    const Array stored(DType::kFloat32, {16, 1, Steps::kDim});
    steps.cache.read(consecutive({16}), stored, {});
    EXPECT_EQ(elements(stored), std::vector<double>(16 * Steps::kDim));
    EXPECT_TRUE(
        std::ranges::all_of(out.memory(), [](std::byte byte) { return byte == std::byte{0xFF}; }));
    EXPECT_TRUE(are_near(steps.ramp(plan), {0, 0.5, 1, 1.5, 2, 2.5}));
  });
}

TEST(RankFailures, WhatDoesNotApplyIsRefusedByName) {
  on_ranks(2, [](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    const Array far = indices({8 * 16 - 1});
    const auto refused = [&](const std::function<void(Batch&, Grid&, PlanOptions&)>& change,
                             std::string_view words) {
      Batch batch = steps.batch({4}, {4});
      Grid grid{.pcp = 2};
      PlanOptions options;
      change(batch, grid, options);
      return refuses(
          [&] { const ParallelPlan plan(communicator, grid, batch, steps.cache, 1, options); },
          {words});
    };
    EXPECT_TRUE(refused([&](Batch& batch, auto&...) { batch.kv_offsets = far; }, "needs 9 pages"));
    EXPECT_TRUE(refused(
        [](Batch& batch, auto&...) {
          batch.shard = {0, 3, 1};
        },
        "shard is 0 of 3"));
    EXPECT_TRUE(refused([](auto&, Grid& grid, auto&) { grid.pcp = 4; }, "grid has 4 ranks"));
    EXPECT_TRUE(refused([](auto&, auto&, PlanOptions& options) { options.device = Device::cuda(); },
                        "device is cuda:0"));
    ParallelPlan separate = steps.plan({4}, {4}, {}, {.separate_new_kv = true});
    const Array rows = array_of(DType::kFloat32, {4, 1, Steps::kDim}, {0});
    EXPECT_TRUE(refuses([&] { steps.ramp(separate); }, {"new_keys is required"}));
    EXPECT_TRUE(refuses([&] { steps.ramp(separate, 0, {.new_keys = rows, .new_values = rows}); },
                        {"k is given", "separate_new_kv"}));
    EXPECT_TRUE(
        refused([](auto&, auto&, PlanOptions& options) { options.max_tokens = 3; }, "max_tokens"));
  });
}

TEST(RankFailures, ASilentRankEndsTheOthersAfterTheTimeout) {
  const auto body = [](Communicator& communicator) {
    if (communicator.rank() == 1) return;
    Steps steps(communicator, kGrid);
    EXPECT_TRUE(refuses<CommunicationError>([&] { steps.plan({1}, {1}); }, {"did not answer"}));
    EXPECT_TRUE(refuses<CommunicationError>([&] { steps.plan({1}, {1}); }, {"out of step"}));
  };
  on_ranks(3, body, 0.2);
}

}  // namespace
}  // namespace splitfuse::test
