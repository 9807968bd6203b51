#include <sys/resource.h>

#include "ranks/ranks.hpp"
#include "ranks/trial.hpp"

namespace splitfuse::test {
namespace {

constexpr std::array kRoutes{ContextRoute::kMoveQueries, ContextRoute::kMoveKeys};

void sweep(Grid grid, int64_t num_seeds) {
  for (const int64_t interleave : {int64_t{1}, int64_t{16}, Trial::kPageSize}) {
    grid.interleave = interleave;
    for_each_seed(num_seeds, [&](uint64_t seed) {
      on_ranks(grid.num_ranks(), [&](Communicator& communicator) {
        EXPECT_EQ(Trial(grid, seed).run(communicator), "")
            << "rank " << communicator.rank() << ", interleave " << interleave << ", seed " << seed;
      });
    });
  }
}

TEST(RanksMatchTheOracle, OneRank) { sweep({}, 4); }
TEST(RanksMatchTheOracle, Grid2x1) { sweep({.pcp = 2}, 16); }
TEST(RanksMatchTheOracle, Grid1x2) { sweep({.dcp = 2}, 12); }
TEST(RanksMatchTheOracle, Grid2x2) { sweep({.pcp = 2, .dcp = 2}, 8); }
TEST(RanksMatchTheOracle, Grid3x1) { sweep({.pcp = 3}, 12); }
TEST(RanksMatchTheOracle, Grid5x1) { sweep({.pcp = 5}, 4); }
TEST(RanksMatchTheOracle, Grid2x4) { sweep({.pcp = 2, .dcp = 4}, 3); }
TEST(RanksMatchTheOracle, Grid2x2InsideTp4) { sweep({.pcp = 2, .dcp = 2, .tp = 4}, 2); }

TEST(RanksMatchTheOracle, WithSeveralThreadsEach) {
  set_num_threads(3);
  sweep({.pcp = 2}, 2);
  set_num_threads(1);
}

TEST(Ranks, DraftsAreMaskedByGlobalPosition) {
  for (const Grid grid : {Grid{.pcp = 2}, Grid{.dcp = 2}}) {
    on_ranks(2, [&](Communicator& communicator) {
      Steps steps(communicator, grid);
      ParallelPlan plan = steps.plan({2}, {2});
      steps.ramp(plan);
      plan.update(steps.batch({4}, {6}));
      EXPECT_TRUE(are_near(steps.ramp(plan), {1, 1.5, 2, 2.5}));
    });
  }
}

TEST(Ranks, LastChunkOfOneTokenBesideAPrefill) {
  for (const int64_t threshold : {0, 1, 16}) {
    on_ranks(2, [&](Communicator& communicator) {
      Steps steps(communicator, {.pcp = 2});
      ParallelPlan plan = steps.plan({8}, {8}, {.decode_threshold = threshold});
      steps.ramp(plan);
      plan.update(steps.batch({1, 5}, {9, 5}));
      EXPECT_TRUE(are_near(steps.ramp(plan), {4, 0, 0.5, 1, 1.5, 2}));
    });
  }
}

TEST(Ranks, RanksWithoutATokenOrAKeyJoinEveryExchange) {
  for (const int64_t pcp : {2, 8}) {
    for (const ContextRoute route : kRoutes) {
      on_ranks(pcp, [&](Communicator& communicator) {
        Steps steps(communicator, {.pcp = pcp, .interleave = 16});
        ParallelPlan plan = steps.plan({1}, {1}, {.decode_threshold = 0, .context_route = route});
        EXPECT_TRUE(are_near(steps.ramp(plan, 7), {7}));
        plan.update(steps.batch({2}, {3}));
        EXPECT_TRUE(are_near(steps.ramp(plan, 7), {7.5, 8}));
      });
    }
  }
}

TEST(Ranks, QueryHeadsKeepTheirKvHead) {
  for (const int64_t threshold : {0, 16}) {
    on_ranks(4, [&](Communicator& communicator) {
      Steps steps(communicator, {.dcp = 4}, 8, 2);
      const Array q = array_of(DType::kFloat32, {5, 8, Steps::kDim}, {0});
      const Array v = array_of(DType::kFloat32, {5, 2, Steps::kDim}, {0});
      fill(v.slice(1, 1, 2), {1});
      const Array out(DType::kFloat32, shape_of(q));
      for (const int64_t kv_len : {5, 10}) {
        steps.plan({5}, {kv_len}, {.decode_threshold = threshold}).run(q, v, v, steps.cache, out);
        const double head = communicator.rank() < 2 ? 0 : 1;
        EXPECT_TRUE(are_near(elements(out), std::vector(5 * 8 * Steps::kDim, head)));
      }
    });
  }
}

TEST(Ranks, ASinkCountsOnce) {
  for (const int64_t threshold : {0, 16}) {
    for (const ContextRoute route : kRoutes) {
      on_ranks(4, [&](Communicator& communicator) {
        Steps steps(communicator, {.pcp = 2, .dcp = 2});
        const Array sink = array_of(DType::kFloat32, {1, 1, Steps::kDim}, {0});
        const RunOptions options{.sink_keys = sink, .sink_values = sink};
        ParallelPlan plan = steps.plan({3}, {3}, {threshold, route});
        EXPECT_TRUE(are_near(steps.ramp(plan, 1, options), {1.0 / 2, 3.0 / 3, 6.0 / 4}));
        plan.update(steps.batch({1}, {4}));
        EXPECT_TRUE(are_near(steps.ramp(plan, 1, options), {10.0 / 5}));
      });
    }
  }
}

TEST(Ranks, ReplayWithPaddingKeepsNoOldLength) {
  on_ranks(2, [&](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    const PlanOptions capacity{.max_requests = 3, .max_tokens = 32, .max_kv_len = 262144};
    ParallelPlan plan = steps.plan({16, 16}, {16, 16}, {.decode_threshold = 1}, capacity);
    steps.ramp(plan);
    plan.update(steps.batch({1, 1, 1}, {8, 8, 0}));
    EXPECT_TRUE(are_near(steps.ramp(plan), {3.5, 3.5, 0}));
    plan.update(steps.batch({1, 1, 1}, {2, 14, 0}));
    EXPECT_TRUE(are_near(steps.ramp(plan), {0.5, 6.5, 0}));
  });
}

TEST(Ranks, ALargeCapacityCostsAShortRequestNothing) {
  on_ranks(8, [&](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 8});
    // A 16-bit mask of this length would take 128 GiB on each rank.
    const PlanOptions capacity{.max_requests = 1, .max_tokens = 262144, .max_kv_len = 262144};
    ParallelPlan plan = steps.plan({3}, {3}, {.decode_threshold = 1}, capacity);
    EXPECT_TRUE(are_near(steps.ramp(plan), {0, 0.5, 1}));
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    EXPECT_LT(usage.ru_maxrss, 2 << 20) << "KiB";
  });
}

TEST(Ranks, APrefixHitSeesKeysOfTheSameStep) {
  for (const ContextRoute route : kRoutes) {
    on_ranks(3, [&](Communicator& communicator) {
      Steps steps(communicator, {.pcp = 3});
      Batch batch = steps.batch({2, 48, 1}, {50, 48, 49});
      const Array table = indices({0, 1, 0, -1, 0, 2}, {3, 2});
      batch.page_table = table;
      ParallelPlan plan(communicator, {.pcp = 3}, batch, steps.cache, 1, {}, {1, route});
      const std::vector<double> means = steps.ramp(plan);
      EXPECT_TRUE(are_near({means[0], means[1], means[50]}, {24, 24.5, 24}));
    });
  }
}

TEST(Ranks, TokensAtQStartsReplaceTheirKeys) {
  for (const int64_t threshold : {0, 16}) {
    on_ranks(2, [&](Communicator& communicator) {
      Steps steps(communicator, {.pcp = 2});
      ParallelPlan plan = steps.plan({6}, {6}, {.decode_threshold = threshold}, {.causal = false});
      steps.ramp(plan);
      Batch batch = steps.batch({2}, {6});
      const Array start = indices({1});
      batch.q_starts = start;
      plan.update(batch, true);
      EXPECT_TRUE(are_near(steps.ramp(plan, 30), {31.0 / 2, 63.0 / 3}));
      plan.update(batch, false);
      EXPECT_TRUE(are_near(steps.ramp(plan, 30), {75.0 / 6, 75.0 / 6}));
    });
  }
}

TEST(Ranks, AReadOnlyCacheKeepsItsOwnScalesForValuesInTheKeys) {
  for (const ContextRoute route : kRoutes) {
    on_ranks(2, [&](Communicator& communicator) {
      const Array keys = array_of(DType::kInt8, {1, 4, 16}, {1.0 + communicator.rank()});
      const Array key_scale = array_of(DType::kFloat32, {1, 1, 1}, {1});
      const Array value_scale = array_of(DType::kFloat32, {1, 1, 4}, {1, 2, 3, 4});
      KVCache cache = KVCache::wrap_read_only(
          keys, keys, {.key_quantization = {key_scale}, .value_quantization = {value_scale}});
      const Array q_lens = indices({4});
      const Array kv_lens = indices({8});
      ParallelPlan plan(communicator, {.pcp = 2}, {q_lens, kv_lens}, cache, 1, {.causal = false},
                        {1, route});
      const Array out(DType::kFloat32, {2, 1, 16});
      plan.run(array_of(DType::kFloat32, {2, 1, 16}, {0}), {}, {}, cache, out);
      for (const double mean : elements(out)) EXPECT_NEAR(mean, 2.5 * 1.5, 3.75 / 128);
    });
  }
}

TEST(Ranks, AcceptedDraftsMoveBetweenShards) {
  const Grid grid{.pcp = 3};
  on_ranks(3, [&](Communicator& communicator) {
    Steps steps(communicator, grid);
    Sequences sequences(32, 16, {.shard = grid.shard(communicator.rank())});
    const Array ids = indices({sequences.add()});
    Step step = sequences.extend(ids, indices({20}));
    ParallelPlan plan(communicator, grid, step.batch(), steps.cache, 1);
    steps.ramp(plan);

    step = sequences.extend(ids, indices({6}), indices({-1, -1, 0, 1, 1, 4}));
    plan.update(step.batch());
    EXPECT_TRUE(std::ranges::equal(plan.row_positions(), step.positions));
    EXPECT_TRUE(are_near(steps.ramp(plan), {10, 10, 10.5, 10.5, 10.5, 11}));
    plan.copy_slots(steps.cache, sequences.accept(ids, indices({5})));

    step = sequences.extend(ids, indices({1}));
    plan.update(step.batch());
    EXPECT_TRUE(are_near(steps.ramp(plan), {11.5}));
  });
}

}  // namespace
}  // namespace splitfuse::test
