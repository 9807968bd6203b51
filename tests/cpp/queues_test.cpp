// Which worker takes which item. No result depends on it, so these tests look at the queues.

#include <set>

#include "backend/item_queue.hpp"
#include "plan/schedule.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using detail::ItemQueue;
using detail::WorkItem;

constexpr int64_t kRequests = 64;
constexpr int64_t kPages = 64;  ///< Of each request, which follow those of the one before.

/// All requests decode but the first, which has `q_len` tokens.
detail::Schedule schedule_for(int num_threads, int64_t q_len) {
  const CacheGeometry geometry{kRequests * kPages, 64, 8, 128, 128};
  std::vector<int64_t> q_lens(kRequests, 1);
  q_lens[0] = q_len;
  detail::CheckedBatch batch;
  batch.causal.assign(true, kRequests);
  batch.assign({indices(q_lens), indices(std::vector<int64_t>(kRequests, kPages * 64)),
                consecutive({kRequests, kPages})},
               detail::rules_for(geometry, 32, {}));
  detail::Schedule schedule(geometry, 32, false);
  schedule.assign(batch, num_threads);
  return schedule;
}

TEST(Queues, AnyOneWorkerTakesEveryItemOnce) {
  const detail::Schedule work = schedule_for(192, 300);
  for (const int worker : {0, 1, 100, 191}) {
    detail::QueueHeads heads(work);
    ItemQueue queue(work, heads, worker, 192);
    std::set<const WorkItem*> taken;
    while (const WorkItem* item = queue.take()) EXPECT_TRUE(taken.insert(item).second);
    EXPECT_EQ(taken.size(), work.items.size());
  }
}

TEST(Queues, WorkersOfEqualSpeedReadOnlyTheirOwnPartOfTheCache) {
  const detail::Schedule work = schedule_for(64, 1);
  detail::QueueHeads heads(work);
  std::vector<ItemQueue> workers;
  workers.reserve(64);
  for (int worker = 0; worker < 64; ++worker) workers.emplace_back(work, heads, worker, 64);
  for (size_t turn = 0; turn < work.items.size(); ++turn) {
    const WorkItem* item = workers[turn % 64].take();
    ASSERT_NE(item, nullptr);
    EXPECT_EQ(work.spans[item->span].request / 16, turn % 64 / 16);
  }
}

TEST(Queues, AFewWorkersEachHaveTheirOwnItemsInWhateverOrderTheyAsk) {
  const detail::Schedule work = schedule_for(4, 1);
  const auto items_of_last = [&](const std::vector<int>& order) {
    detail::QueueHeads heads(work);
    std::vector<const WorkItem*> items;
    for (const int worker : order) {
      ItemQueue queue(work, heads, worker, 4);
      items = {queue.take(), queue.take(), queue.take()};
    }
    return items;
  };
  EXPECT_EQ(items_of_last({2}), items_of_last({3, 0, 1, 2}));
}

TEST(Queues, WhatIsPutBackComesNextAndOnlyToThatWorker) {
  const detail::Schedule work = schedule_for(2, 1);
  detail::QueueHeads heads(work);
  ItemQueue queue(work, heads, 0, 2);
  WorkItem rest = *queue.take();
  rest.key_split = 77;
  queue.put_back(rest);
  ItemQueue other(work, heads, 1, 2);
  while (const WorkItem* item = other.take()) EXPECT_NE(item->key_split, 77);
  EXPECT_EQ(queue.take()->key_split, 77);
  EXPECT_FALSE(queue.was_foreseen());
  EXPECT_EQ(queue.take(), nullptr);
}

TEST(Queues, OneWorkerPrefillsWhileTheNextDecodes) {
  const detail::Schedule work = schedule_for(2, 300);
  detail::QueueHeads heads(work);
  EXPECT_EQ(work.spans[ItemQueue(work, heads, 0, 2).take()->span].num_tokens, 300);
  EXPECT_EQ(work.spans[ItemQueue(work, heads, 1, 2).take()->span].num_tokens, 1);
}

}  // namespace
}  // namespace splitfuse::test
