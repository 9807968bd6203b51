// Within its capacity, a plan allocates nothing on any rank.

#include <barrier>

#include "ranks/ranks.hpp"
#include "ranks/trial.hpp"
#include "support/allocations.hpp"

namespace splitfuse::test {
namespace {

/// The count is the whole process's, so no rank may do anything else meanwhile.
int64_t allocations_in(std::barrier<>& ranks, const std::function<void()>& call) {
  ranks.arrive_and_wait();
  const int64_t before = allocations().count;
  ranks.arrive_and_wait();
  call();
  ranks.arrive_and_wait();
  const int64_t count = allocations().count - before;
  ranks.arrive_and_wait();
  return count;
}

void sweep(const Grid& grid, int64_t num_seeds) {
  for_each_seed(num_seeds, [&](uint64_t seed) {
    const Trial trial(grid, seed);
    std::barrier ranks(grid.num_ranks());
    on_ranks(grid.num_ranks(), [&](Communicator& communicator) {
      const auto watch = [&](const std::function<void()>& call) {
        EXPECT_EQ(allocations_in(ranks, call), 0) << "seed " << seed;
      };
      EXPECT_EQ(trial.run(communicator, watch), "") << "seed " << seed;
    });
  });
}

TEST(RanksAllocateNothing, OneRank) { sweep({}, 6); }
TEST(RanksAllocateNothing, Grid1x2) { sweep({.dcp = 2, .interleave = 3}, 20); }
TEST(RanksAllocateNothing, Grid3x1) { sweep({.pcp = 3, .interleave = 2}, 30); }
TEST(RanksAllocateNothing, Grid2x2) { sweep({.pcp = 2, .dcp = 2, .interleave = 5}, 20); }

TEST(RanksAllocateNothing, AfterTheFirstRunWithSelectedKeysOnEachRoute) {
  for (const ContextRoute route : {ContextRoute::kMoveQueries, ContextRoute::kMoveKeys}) {
    std::barrier ranks(2);
    on_ranks(2, [&](Communicator& communicator) {
      Steps steps(communicator, {.pcp = 2});
      ParallelPlan plan = steps.plan({1, 2}, {1, 4}, {1, route},
                                     {.max_requests = 4, .max_tokens = 128, .max_kv_len = 256});
      const Array rows = array_of(DType::kFloat32, {128, 1, Steps::kDim}, {1});
      const Array selected = consecutive({1, 1, 8});
      const Array out(DType::kFloat32, shape_of(rows));
      const RunOptions options{.selected = {selected.data, selected.dtype, {128, 1, 8}, {0, 0, 1}},
                               .selected_block = 4};
      const std::function<void()> run = [&] {
        plan.run(rows, rows, rows, steps.cache, out, options);
      };
      EXPECT_GT(allocations_in(ranks, run), 0);
      plan.update(steps.batch({1, 1, 60, 66}, {256, 256, 256, 256}));
      EXPECT_EQ(allocations_in(ranks, run), 0);
    });
  }
}

TEST(RanksAllocateNothing, ToDecodeUnderAMaskThatGrows) {
  std::barrier ranks(2);
  on_ranks(2, [&](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    ParallelPlan plan =
        steps.plan({}, {}, {}, {.max_requests = 1, .max_tokens = 1, .max_kv_len = 256});
    const Array row = array_of(DType::kFloat32, {1, 1, Steps::kDim}, {1});
    const Array out(DType::kFloat32, shape_of(row));
    for (const int64_t kv_len : {1, 9, 256}) {
      const Array mask = array_of(DType::kBool, {1, kv_len}, {1, 0});
      const Batch batch = steps.batch({1}, {kv_len});
      const auto step = [&] {
        plan.update(batch);
        plan.run(row, row, row, steps.cache, out, {.mask = mask});
      };
      EXPECT_EQ(allocations_in(ranks, step), 0);
    }
  });
}

TEST(RanksAllocateNothing, ToGatherOrConvolveAgain) {
  std::barrier ranks(2);
  on_ranks(2, [&](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    ParallelPlan plan = steps.plan({40, 1}, {40, 1});
    const Array x = array_of(DType::kFloat32, {plan.num_rows(), 8}, {1});
    const Array weight = array_of(DType::kFloat32, {3, 8}, {1});
    const Array sums(DType::kFloat32, shape_of(x));
    const Array all(DType::kFloat32, {plan.num_tokens(), 8});
    const std::function<void()> calls = [&] {
      plan.convolve(x, weight, {}, sums);
      plan.gather(sums, all);
    };
    EXPECT_GT(allocations_in(ranks, calls), 0);
    EXPECT_EQ(allocations_in(ranks, calls), 0);
  });
}

}  // namespace
}  // namespace splitfuse::test
