// Which rank has which heads and rows, and what else moves by rows.

#include <cmath>
#include <tuple>

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

using List = std::vector<int64_t>;

List list(std::span<const int64_t> items) { return {items.begin(), items.end()}; }

TEST(Grid, PlacesARankInsideTensorParallelism) {
  const Grid grid{.pcp = 2, .dcp = 2, .tp = 8, .interleave = 4};
  EXPECT_EQ(grid.num_ranks(), 16);
  EXPECT_EQ(grid.shard(13), (Shard{3, 4, 4}));
  EXPECT_EQ(grid.q_heads(13, 16), (HeadRange{10, 12}));
  EXPECT_EQ(grid.group_q_heads(13, 16), (HeadRange{8, 12}));
  EXPECT_EQ(grid.kv_heads(13, 2), (HeadRange{1, 2}));
  EXPECT_EQ(grid.kv_heads(13, 8), (HeadRange{4, 6}));
}

TEST(Grid, RefusesWhatDoesNotDivide) {
  const auto refused = [](const Grid& grid, int64_t rank, std::string_view words) {
    return refuses(
        [&] { std::ignore = grid.q_heads(rank, 9), std::ignore = grid.kv_heads(rank, 2); },
        {words});
  };
  EXPECT_TRUE(refused({.pcp = 0}, 0, "pcp is 0"));
  EXPECT_TRUE(refused({.interleave = 0}, 0, "interleave is 0"));
  EXPECT_TRUE(refused({.pcp = 2}, 2, "rank is 2"));
  EXPECT_TRUE(refused({.dcp = 2, .tp = 3}, 0, "tp (3) must be a multiple of dcp (2)"));
  EXPECT_TRUE(refused({.dcp = 2}, 0, "num_q_heads (9)"));
  EXPECT_TRUE(refused({.tp = 3}, 0, "num_kv_heads (2)"));
}

TEST(Rows, EachRankHasAHeadAndATail) {
  on_ranks(3, [](Communicator& communicator) {
    const std::vector<List> tokens{{0, 1, -1, -1}, {2, 3, 8, 9}, {4, 5, 6, 7}};
    const std::vector<List> positions{{5, 6, 0, 0}, {7, 8, 13, 14}, {9, 10, 11, 12}};
    Steps steps(communicator, {.pcp = 3});
    const ParallelPlan plan = steps.plan({10}, {15}, {.decode_threshold = 1});
    EXPECT_EQ(list(plan.row_tokens()), tokens[communicator.rank()]);
    EXPECT_EQ(list(plan.row_positions()), positions[communicator.rank()]);
  });
}

TEST(Rows, GatherRestoresTheOrderOfAMixedBatch) {
  on_ranks(2, [](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    ParallelPlan plan = steps.plan({1, 6, 3}, {4, 6, 3}, {.decode_threshold = 1});
    EXPECT_EQ(list(plan.restore_order()), (List{0, 1, 2, 8, 9, 10, 11, 5, 12, 13}));
    const Array x = rows_of(consecutive({10, 2}), plan.row_tokens());
    const Array all(DType::kInt64, {10, 2});
    plan.gather(x, all);
    EXPECT_EQ(elements(all), elements(consecutive({10, 2})));
    const Array some(DType::kInt64, {4, 2});
    plan.gather(x, some, indices({9, 0, 6, 9}));
    EXPECT_EQ(elements(some), (std::vector<double>{18, 19, 0, 1, 12, 13, 18, 19}));
  });
}

TEST(Rows, ConvolutionCrossesChunkBorders) {
  on_ranks(2, [](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    ParallelPlan plan = steps.plan({4}, {4}, {.decode_threshold = 1});
    const Array x = rows_of(array_of(DType::kFloat32, {4, 1}, {1, 2, 3, 4}), plan.row_tokens());
    const Array state(DType::kFloat32, {2, 1});
    const Array out(DType::kFloat32, {2, 1});
    plan.convolve(x, array_of(DType::kFloat32, {3, 1}, {1, 10, 100}),
                  {.rows = state, .writes = indices({-1, -1, 0, 1})}, out);
    const std::vector<std::vector<double>> expected{{100, 432}, {210, 321}};
    EXPECT_EQ(elements(out), expected[communicator.rank()]);
    EXPECT_EQ(elements(state), (std::vector<double>{3, 4}));
  });
}

TEST(Rows, ConvolutionFollowsQStarts) {
  on_ranks(2, [](Communicator& communicator) {
    Steps steps(communicator, {.pcp = 2});
    Batch batch = steps.batch({4, 2}, {9, 9});
    const Array starts = indices({0, -5});
    batch.q_starts = starts;
    ParallelPlan plan(communicator, {.pcp = 2}, batch, steps.cache, 1, {}, {.decode_threshold = 1});
    const Array x = array_of(DType::kFloat32, {6, 1}, {1, 2, 3, 4, 5, 6});
    const Array weight = array_of(DType::kFloat32, {3, 1}, {1, 10, 100});
    const Array expected(DType::kFloat32, {6, 1});
    convolve(x, weight, batch, {}, expected);
    const Array out(DType::kFloat32, {4, 1});
    plan.convolve(rows_of(x, plan.row_tokens()), weight, {}, out);
    EXPECT_EQ(elements(out), elements(rows_of(expected, plan.row_tokens())));
  });
}

TEST(Rows, ConvolutionEqualsThatOfOneRank) {
  for_each_seed(24, [](uint64_t seed) {
    const Grid grid = Random(seed).pick<Grid>({{.pcp = 2}, {.pcp = 3}, {.pcp = 2, .dcp = 2}});
    on_ranks(grid.num_ranks(), [&](Communicator& communicator) {
      Random random(seed);
      const int64_t width = random.between(1, 6);
      const DType dtype = random.pick({DType::kFloat32, DType::kBFloat16});
      const ConvolutionOptions options{random.one_in(2), random.one_in(2)};
      const Array weight = normal_array(dtype, {width, 5}, random);
      const Array state = array_of(dtype, {256, 5}, {0});
      const Array expected_state = array_of(dtype, {256, 5}, {0});
      Steps steps(communicator, grid);
      Sequences sequences(32, 16,
                          {.shard = grid.shard(communicator.rank()),
                           .conv_width = width,
                           .num_state_rows = 256,
                           .state_interval = 16});
      const Array ids = indices({sequences.add(), sequences.add(), sequences.add()});
      for (int index = 0; index < 3; ++index) {
        const List q_lens{random.between(0, 40), 3, random.between(0, 7)};
        List parents;
        for (const int64_t q_len : q_lens) {
          for (int64_t token = 0; token < q_len; ++token) parents.push_back(token - 1);
        }
        if (index == 2) parents[q_lens[0] + 2] = 0;
        const Step step = sequences.extend(ids, q_lens, parents);
        const Array x = normal_array(dtype, {std::ssize(parents), 5}, random);
        const Array expected(dtype, shape_of(x));
        convolve(x, weight, step, expected_state, expected, options);

        ParallelPlan plan(communicator, grid, step.batch(), steps.cache, 1, {},
                          {.decode_threshold = 1});
        const Array out(dtype, {plan.num_rows(), 5});
        plan.convolve(rows_of(x, plan.row_tokens()), weight,
                      {state, {step.state_reads.data(), {3, width - 1}}, step.state_writes}, out,
                      options);
        std::vector<double> rows = elements(rows_of(expected, plan.row_tokens()));
        std::ranges::replace_if(
            rows, [](double number) { return std::isnan(number); }, 0);
        EXPECT_EQ(elements(out), rows) << "seed " << seed;
        EXPECT_EQ(elements(state), elements(expected_state)) << "seed " << seed;
      }
    });
  });
}

}  // namespace
}  // namespace splitfuse::test
