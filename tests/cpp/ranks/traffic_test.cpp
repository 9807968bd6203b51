// What a rank sends, to the byte.

#include "ranks/ranks.hpp"

namespace splitfuse::test {
namespace {

constexpr int64_t kHeads = 4;
constexpr int64_t kKey = 2 * Steps::kDim * 4;
constexpr int64_t kQuery = kHeads * Steps::kDim * 4;
constexpr int64_t kResult = kHeads * (Steps::kDim + 1) * 4;

/// For one run of one request, less what the ranks send to agree.
int64_t payload(Communicator& communicator, const Grid& grid, int64_t q_len, int64_t kv_len,
                const PlanOptions& plan_options = {},
                ContextRoute route = ContextRoute::kCheapest) {
  Steps steps(communicator, grid, kHeads);
  const int64_t at_first = communicator.bytes_sent();
  ParallelPlan plan = steps.plan({q_len}, {kv_len}, {1, route}, plan_options);
  const int64_t planned = communicator.bytes_sent();
  const Array q = array_of(DType::kFloat32, {plan.num_rows(), kHeads, Steps::kDim}, {0});
  plan.run(q, q.slice(1, 0, 1), q.slice(1, 0, 1), steps.cache, Array(q.dtype, shape_of(q)));
  return communicator.bytes_sent() - planned - (planned - at_first);
}

TEST(Traffic, ARankGetsOnlyTheNewKeysThatItSeesOrStores) {
  on_ranks(2, [](Communicator& communicator) {
    // Chunks of 16. Rank 1 has chunks 1 and 2: it sees chunk 0, and stores half of chunk 3.
    const bool is_first = communicator.rank() == 0;
    EXPECT_EQ(payload(communicator, {.pcp = 2}, 64, 64), (is_first ? 16 + 8 : 32) * kKey);
    // It sees 2 keys over the border, of which it stores 1 anyway.
    EXPECT_EQ(payload(communicator, {.pcp = 2}, 64, 64, {.window = 3}), (16 + 1) * kKey);
    EXPECT_EQ(payload(communicator, {.dcp = 2}, 64, 64), 0);
  });
}

TEST(Traffic, DecodeResultsAreMergedBeforeTheyCrossPcp) {
  on_ranks(8, [](Communicator& communicator) {
    EXPECT_EQ(payload(communicator, {.pcp = 2, .dcp = 4}, 1, 100), 3 * kQuery + (3 + 1) * kResult);
  });
}

TEST(Traffic, CachedContextTakesTheCheaperRoute) {
  on_ranks(2, [](Communicator& communicator) {
    const Grid grid{.pcp = 2};
    const int64_t context = 192;
    for (const int64_t q_len : {4, 44, 48, 64}) {
      const int64_t new_keys = payload(communicator, grid, q_len, q_len);
      const auto added = [&](ContextRoute route) {
        return payload(communicator, grid, q_len, context + q_len, {}, route) - new_keys;
      };
      const int64_t for_queries = q_len / 2 * (kQuery + kResult);
      const int64_t for_keys = context / 2 * kKey;
      EXPECT_EQ(added(ContextRoute::kMoveQueries), for_queries);
      EXPECT_EQ(added(ContextRoute::kMoveKeys), for_keys);
      EXPECT_EQ(added(ContextRoute::kCheapest), std::min(for_queries, for_keys));
    }
  });
}

}  // namespace
}  // namespace splitfuse::test
