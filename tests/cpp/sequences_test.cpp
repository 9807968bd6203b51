#include <numeric>
#include <vector>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using List = std::vector<int64_t>;

Step extend(Sequences& sequences, const List& ids, const List& q_lens, const List& parents = {}) {
  return sequences.extend(ids, q_lens, parents.empty() ? ConstView{} : ConstView{parents});
}

bool fits(const Sequences& sequences, const List& ids, const List& q_lens) {
  return sequences.fits(ids, q_lens);
}

SlotCopies accept(Sequences& sequences, const List& ids, const List& last_tokens) {
  return sequences.accept(ids, last_tokens);
}

int64_t add_of_length(Sequences& sequences, int64_t length) {
  const int64_t id = sequences.add();
  extend(sequences, {id}, {length});
  return id;
}

List counting(int64_t first, int64_t count) {
  List tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

void finish_request(Sequences& sequences, const List& tokens) {
  const int64_t id = add_of_length(sequences, std::ssize(tokens));
  sequences.keep_prefix(id, tokens);
  sequences.free(id);
}

int64_t find_prefix(const Sequences& sequences, const List& prompt) {
  return sequences.find_prefix(prompt);
}

TEST(Sequences, AStepGivesItsBatchSlotsAndPositions) {
  Sequences sequences(8, 4);
  const int64_t first = add_of_length(sequences, 3);
  const int64_t second = sequences.add();
  const Step step = extend(sequences, {second, first}, {2, 3});
  EXPECT_EQ(step.kv_lens, (List{2, 6}));
  EXPECT_EQ(elements(step.batch().page_table), (std::vector<double>{1, -1, 0, 2}));
  EXPECT_EQ(step.positions, (List{0, 1, 3, 4, 5}));
  EXPECT_EQ(step.slots, (List{4, 5, 3, 8, 9}));
  EXPECT_EQ(sequences.num_free_pages(), 5);
}

TEST(Sequences, ForksCopyASharedPageOnlyWhenTheyWriteToIt) {
  Sequences sequences(4, 4);
  const int64_t parent = add_of_length(sequences, 7);
  const int64_t within = sequences.fork(parent, 5);
  const int64_t at_edge = sequences.fork(parent, 4);
  EXPECT_EQ(sequences.num_free_pages(), 2);

  // Of the two that share page 1, the second finds it its own. So two free pages are enough.
  const Step step = extend(sequences, {parent, within, at_edge}, {1, 1, 1});
  EXPECT_EQ(step.page_copies.sources, List{1});
  EXPECT_EQ(step.page_copies.targets, List{2});
  EXPECT_EQ(step.slots, (List{11, 5, 12}));
}

TEST(Sequences, RunningOutOfPagesChangesNothing) {
  Sequences sequences(3, 4);
  const List ids = {add_of_length(sequences, 4), add_of_length(sequences, 4)};
  Step step = extend(sequences, ids, {0, 0});
  const List q_lens = {1, 1};
  EXPECT_FALSE(fits(sequences, ids, q_lens));
  EXPECT_TRUE(refuses<OutOfPages>([&] { sequences.extend(ids, q_lens, {}, step); },
                                  {"needs 2", "1 of num_pages (3)"}));
  EXPECT_EQ(step.kv_lens, (List{4, 4}));
  EXPECT_EQ(sequences.length(ids[0]), 4);
  EXPECT_TRUE(fits(sequences, ids, {4, 0}));
}

TEST(Sequences, ACopyGrowsAndGoesOnByItself) {
  Sequences original(2, 4);
  const int64_t id = add_of_length(original, 8);
  Sequences copy = original;
  copy.grow(3);
  EXPECT_EQ(extend(copy, {id}, {1}).slots, List{8});
  EXPECT_FALSE(fits(original, {id}, {1}));
  EXPECT_EQ(original.length(id), 8);
  EXPECT_TRUE(refuses([&] { copy.grow(2); }, {"num_pages is 2", "from 3"}));
}

TEST(Sequences, StepsShareNoMemory) {
  Sequences sequences(8, 4);
  const List ids = {sequences.add(), sequences.add()};
  const Step verify = extend(sequences, ids, {4, 4});
  const Batch batch = verify.batch();
  const Step draft = extend(sequences, ids, {1, 1});
  EXPECT_EQ(elements(batch.q_lens), (std::vector<double>{4, 4}));
  EXPECT_EQ(elements(batch.kv_lens), (std::vector<double>{4, 4}));
  EXPECT_EQ(draft.kv_lens, (List{5, 5}));
}

TEST(Sequences, AReusedStepKeepsItsAddressesAndMayBeItsOwnInput) {
  Sequences sequences(8, 4);
  const List ids = {add_of_length(sequences, 5), sequences.add()};
  Step step = extend(sequences, ids, {1, 1});
  const int32_t* table = step.page_table.data();
  const int64_t* slots = step.slots.data();
  sequences.extend(ids, step.q_lens, {}, step);
  EXPECT_EQ(step.kv_lens, (List{7, 2}));
  EXPECT_EQ(step.page_table.data(), table);
  EXPECT_EQ(step.slots.data(), slots);
}

TEST(Sequences, DraftStepsFollowTheLastAcceptedToken) {
  Sequences sequences(3, 4);
  const int64_t id = add_of_length(sequences, 6);
  extend(sequences, {id}, {4});
  EXPECT_TRUE(accept(sequences, {id}, {1}).sources.empty());
  for (const int64_t position : {8, 9}) {
    const Step step = extend(sequences, {id}, {1});
    EXPECT_EQ(step.positions, List{position});
    EXPECT_EQ(step.kv_lens, List{position + 1});
    EXPECT_EQ(step.slots, List{position});
  }
}

TEST(Sequences, ATreeKeepsOneBranch) {
  Sequences sequences(4, 4);
  const int64_t id = add_of_length(sequences, 3);
  const Step step = extend(sequences, {id}, {6}, {-1, 0, 0, 1, 2, 4});
  EXPECT_EQ(step.positions, (List{3, 4, 4, 5, 5, 6}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id}, {1}); }, {"accept one branch"}));
  EXPECT_TRUE(refuses([&] { sequences.fork(id); }, {"accept one branch"}));
  EXPECT_TRUE(refuses([&] { sequences.truncate(id, 5); }, {"accept one branch"}));
  EXPECT_TRUE(refuses([&] { sequences.keep_prefix(id, consecutive({4})); }, {"only 3 tokens"}));

  const SlotCopies copies = accept(sequences, {id}, {5});
  EXPECT_EQ(copies.sources, (List{5, 7, 8}));
  EXPECT_EQ(copies.targets, (List{4, 5, 6}));
  EXPECT_EQ(sequences.length(id), 7);
  EXPECT_EQ(sequences.num_free_pages(), 2);
}

TEST(Sequences, PrefixesAreWholePagesAndLeaveATokenToCompute) {
  Sequences sequences(8, 4);
  finish_request(sequences, counting(0, 10));
  EXPECT_EQ(sequences.num_free_pages(), 8);
  EXPECT_EQ(find_prefix(sequences, counting(0, 12)), 8);
  EXPECT_EQ(find_prefix(sequences, counting(0, 8)), 4);
  EXPECT_EQ(find_prefix(sequences, {0, 1, 2, 3, 4, 5, 6, 99, 8}), 4);
  EXPECT_EQ(find_prefix(sequences, counting(4, 6)), 0);
  EXPECT_EQ(find_prefix(sequences, {}), 0);

  const int64_t id = sequences.add(consecutive({9}));
  EXPECT_EQ(sequences.length(id), 8);
  EXPECT_TRUE(refuses([&] { sequences.keep_prefix(id, consecutive({8}, 1)); }, {"other ids"}));
  sequences.truncate(id, 6);
  EXPECT_EQ(extend(sequences, {id}, {1}).page_copies.sources, List{1});
  sequences.drop_prefixes();
  EXPECT_EQ(find_prefix(sequences, counting(0, 12)), 0);
}

TEST(Sequences, TheLongestUnusedPrefixLosesItsLastPageFirst) {
  Sequences sequences(5, 4);
  finish_request(sequences, counting(0, 8));
  finish_request(sequences, counting(100, 8));
  sequences.free(sequences.add(consecutive({9})));
  const int64_t id = add_of_length(sequences, 4);
  EXPECT_EQ(find_prefix(sequences, counting(100, 9)), 8);
  extend(sequences, {id}, {4});
  EXPECT_EQ(find_prefix(sequences, counting(100, 9)), 4);
  extend(sequences, {id}, {4});
  EXPECT_EQ(find_prefix(sequences, counting(100, 9)), 0);
  EXPECT_EQ(find_prefix(sequences, counting(0, 9)), 8);
}

TEST(Sequences, APrefixComputedTwiceIsKeptOnce) {
  Sequences sequences(5, 4);
  finish_request(sequences, counting(0, 8));
  finish_request(sequences, counting(0, 12));
  add_of_length(sequences, 8);
  EXPECT_EQ(find_prefix(sequences, counting(0, 13)), 12);
}

TEST(Sequences, AVeryLongPrefixNeedsNoDeepStack) {
  Sequences sequences(200'000, 1);
  finish_request(sequences, counting(0, 200'000));
  EXPECT_EQ(find_prefix(sequences, counting(0, 200'001)), 200'000);
}

TEST(Sequences, AWindowedRequestRunsInAFewPagesAndRollsBack) {
  constexpr int64_t kBound = (20 + 3 + 1 + 7) / 8 + 2;
  Sequences sequences(kBound, 8, {.window = 20, .max_rollback = 3});
  const int64_t id = sequences.add();
  Random random(0);
  while (sequences.length(id) < 5000) {
    for (int token = 0; token < 4; ++token) extend(sequences, {id}, {1});
    sequences.truncate(id, sequences.length(id) - random.between(0, 3));
  }
  EXPECT_LE(sequences.num_held_pages(id), kBound);
  EXPECT_TRUE(refuses([&] { sequences.truncate(id, 4900); }, {"window", "max_rollback (3)"}));
  EXPECT_EQ(sequences.resumable_length(id, 4900), 0);
  sequences.truncate(id, 0);
  EXPECT_EQ(extend(sequences, {id}, {9}).table_width, 2);
}

TEST(Sequences, AWindowedRequestLeavesAPrefix) {
  for (int64_t length = 40; length < 48; ++length) {
    Sequences sequences(4, 8, {.window = 10});
    const int64_t id = sequences.add();
    while (sequences.length(id) < length) extend(sequences, {id}, {1});
    sequences.keep_prefix(id, consecutive({length}));
    sequences.free(id);
    EXPECT_EQ(find_prefix(sequences, counting(0, 50)), 40);
    EXPECT_EQ(find_prefix(sequences, counting(0, 20)), 0);
  }
}

TEST(Sequences, ShardsShareATableAndSplitTheSlots) {
  // Pages of 4 on 3 ranks, in runs of 2: position 15 is rank 1's sixth, and 22 rank 2's seventh.
  std::vector<Step> steps;
  for (int64_t rank = 0; rank < 3; ++rank) {
    Sequences sequences(4, 4, {.shard = {rank, 3, 2}});
    add_of_length(sequences, 1);
    steps.push_back(extend(sequences, {sequences.add()}, {23}));
    EXPECT_EQ(steps.back().page_table, (std::vector<int32_t>{1, 2}));
    EXPECT_EQ(steps.back().batch().shard.index, rank);
  }
  EXPECT_EQ((List{steps[0].slots[15], steps[1].slots[15], steps[2].slots[15]}), (List{-1, 9, -1}));
  EXPECT_EQ((List{steps[0].slots[22], steps[1].slots[22], steps[2].slots[22]}), (List{-1, -1, 10}));
}

TEST(Sequences, TheConvolutionStateLimitsWhereASequenceResumes) {
  Sequences sequences(
      16, 4, {.max_rollback = 1, .conv_width = 3, .num_state_rows = 7, .state_interval = 8});
  const int64_t id = add_of_length(sequences, 22);
  EXPECT_EQ(sequences.num_free_state_rows(), 0);  // Positions 6, 7, 14, 15 and 19 to 21.
  EXPECT_EQ(sequences.resumable_length(id, 21), 21);
  EXPECT_EQ(sequences.resumable_length(id, 20), 16);
  EXPECT_EQ(sequences.resumable_length(id, 7), 0);
  EXPECT_TRUE(refuses([&] { sequences.fork(id, 20); }, {"convolution state", "go back to 16"}));
  EXPECT_TRUE(refuses([&] { accept(sequences, {id}, {18}); }, {"convolution state"}));
  EXPECT_TRUE(refuses<OutOfPages>([&] { extend(sequences, {id}, {1}); }, {"num_state_rows (7)"}));

  sequences.keep_prefix(id, consecutive({22}));
  sequences.free(id);
  EXPECT_EQ(find_prefix(sequences, counting(0, 22)), 16);
  add_of_length(sequences, 10);  // Takes the three rows that are not kept, and one that is.
  EXPECT_EQ(find_prefix(sequences, counting(0, 22)), 8);
}

TEST(Sequences, RefusesBadOptions) {
  const auto refused = [](const SequencesOptions& options, std::string_view word) {
    return refuses([&] { Sequences(4, 4, options); }, {word});
  };
  EXPECT_TRUE(refuses([] { Sequences(0, 4); }, {"num_pages is 0"}));
  EXPECT_TRUE(refuses([] { Sequences(4, 0); }, {"page_size is 0"}));
  EXPECT_TRUE(refused({.window = 0}, "window is 0"));
  EXPECT_TRUE(refused({.max_rollback = -1}, "max_rollback is -1"));
  EXPECT_TRUE(refused({.shard = {2, 2, 1}}, "shard.index is 2"));
  EXPECT_TRUE(refused({.shard = {0, 2, 3}}, "shard.interleave"));
  EXPECT_TRUE(refused({.conv_width = 3}, "num_state_rows is 0"));
  EXPECT_TRUE(refused({.conv_width = 65, .num_state_rows = 1}, "conv_width is 65"));
  EXPECT_TRUE(refused({.state_interval = 0}, "state_interval is 0"));
  EXPECT_EQ(Sequences(limits::kMaxPages, 1).num_free_pages(), limits::kMaxPages);
}

TEST(Sequences, RefusesBadCallsAndStaysAsItWas) {
  Sequences sequences(4, 4);
  const int64_t id = add_of_length(sequences, 5);
  const int64_t other = add_of_length(sequences, 2);
  const int64_t freed = sequences.add();
  sequences.free(freed);
  EXPECT_NE(sequences.add(), freed);

  EXPECT_TRUE(refuses([&] { sequences.free(freed); }, {"id is 2", "freed"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id, freed}, {1, 1}); }, {"id is 2"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id, id}, {1, 1}); }, {"ids", "twice"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id}, {1, 1}); }, {"q_lens has shape [2]"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id, other}, {1, -1}); }, {"q_lens[1] is -1"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id}, {INT64_MAX}); }, {"q_lens[0]"}));
  EXPECT_TRUE(refuses([&] { extend(sequences, {id}, {2}, {-1, 1}); }, {"parents[1] is 1"}));
  EXPECT_TRUE(refuses([&] { accept(sequences, {id, other}, {0, 2}); }, {"last_tokens[1] is 2"}));
  EXPECT_TRUE(refuses([&] { sequences.truncate(id, 6); }, {"length is 6"}));
  EXPECT_TRUE(refuses([&] { sequences.fork(id, -1); }, {"length is -1"}));
  EXPECT_TRUE(refuses<TypeError>([&] { sequences.add(Array(DType::kFloat32, {2})); }, {"prompt"}));
  EXPECT_EQ(sequences.length(id), 5);
  EXPECT_EQ(sequences.num_free_pages(), 1);
  EXPECT_EQ(sequences.num_sequences(), 3);
}

}  // namespace
}  // namespace splitfuse::test
