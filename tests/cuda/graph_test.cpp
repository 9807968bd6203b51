// Streams, and graphs that are replayed after updates.

#include <cmath>

#include "on_gpu.hpp"
#include "streams.hpp"

namespace splitfuse::test {
namespace {

class Graph : public ::testing::Test {
 protected:
  void* capture(const std::function<void()>& calls) const {
    splitfuse_test_begin_capture(stream_);
    EXPECT_NO_THROW(calls());
    return splitfuse_test_end_capture(stream_);
  }
  void replay(void* graph) const { splitfuse_test_replay(graph, stream_); }

  void* stream_ = splitfuse_test_make_stream();
  ScopedStream scope_{stream_};
};

TEST_F(Graph, NoLengthFromCaptureTimeSurvives) {
  GpuRamp ramp(2, 14, 2);
  Plan plan(ramp.batch_of({1, 1}, {8, 8}), ramp.cache, 1, ramp.capacity);
  void* graph = capture([&] { ramp.run(plan); });
  plan.update(ramp.batch_of({1, 1}, {2, 14}));
  replay(graph);
  EXPECT_TRUE(ramp.saw({{0.5, 2}, {6.5, 14}}));
}

TEST_F(Graph, OneCaptureServesEveryBatchWithinTheCapacityWithTheSameBits) {
  constexpr int64_t kRows = 40;
  GpuRamp ramp(4, 2048, kRows);
  Random numbers(0);
  for (const GpuArray* array : {&ramp.q, &ramp.keys, &ramp.values}) {
    fill_normal(array->host, numbers);
    array->upload();
  }
  Plan plan(ramp.batch_of({}, {}), ramp.cache, 1, ramp.capacity);
  void* graph = capture([&] { ramp.run(plan); });
  const auto results = [&] {
    auto bits = std::pair(ramp.out.download().snapshot(), ramp.lse.download().snapshot());
    ramp.out.host.reset();
    ramp.out.upload();
    return bits;
  };
  for_each_seed(15, [&](uint64_t seed) {
    Random random(seed);
    std::vector<int64_t> q_lens(random.between(0, 4));
    std::vector<int64_t> kv_lens;
    int64_t rows_left = kRows;
    for (int64_t& q_len : q_lens) {
      rows_left -= q_len = std::min<int64_t>(rows_left, random.pick({0, 1, 1, 4, 17, 40}));
      kv_lens.push_back(random.one_in(4) ? 2048 : random.between(0, 700));
    }
    const Batch batch = ramp.batch_of(q_lens, kv_lens);
    plan.update(batch);
    replay(graph);
    const auto replayed = results();
    attention(ramp.q, ramp.cache, batch, ramp.out, {}, {.lse = ramp.lse});
    EXPECT_TRUE(results() == replayed);
  });
}

TEST_F(Graph, AWriteIsReplayedWithTheSlotsOfTheDay) {
  GpuRamp ramp(1, 4, 1);
  const GpuArray slot(indices({-1}));
  const GpuArray value(array_of(DType::kFloat32, {1, 1, GpuRamp::kDim}, {10}));
  Plan plan(ramp.batch_of({1}, {4}), ramp.cache, 1, ramp.capacity);
  void* graph = capture([&] {
    ramp.cache.write(ramp.q, value, slot);
    ramp.run(plan);
  });
  replay(graph);
  EXPECT_TRUE(ramp.saw({{1.5, 4}}));
  fill(slot.host, {0});
  slot.upload();
  replay(graph);
  EXPECT_TRUE(ramp.saw({{4, 4}}));
}

TEST_F(Graph, ABatchBeyondTheCapturedRowsGivesNaNAndWritesNothingElse) {
  GpuRamp ramp(3, 8, 3);
  Plan plan(ramp.batch_of({1}, {8}), ramp.cache, 1, ramp.capacity);
  fill(ramp.out.host, {7});
  ramp.out.upload();
  void* graph =
      capture([&] { plan.run(ramp.q.slice(0, 0, 2), ramp.cache, ramp.out.slice(0, 0, 2)); });
  plan.update(ramp.batch_of({1, 1, 1}, {8, 8, 8}));
  replay(graph);
  const std::vector<double> out = elements(ramp.out.download());
  for (int64_t at = 0; at < std::ssize(out); ++at) {
    ASSERT_TRUE(at < 2 * GpuRamp::kDim ? std::isnan(out[at]) : out[at] == 7) << at;
  }
}

TEST_F(Graph, ARefusedUpdateLeavesTheGraphAsItWas) {
  GpuRamp ramp(2, 14, 2);
  Plan plan(ramp.batch_of({1, 1}, {2, 14}), ramp.cache, 1, ramp.capacity);
  void* graph = capture([&] { ramp.run(plan); });
  EXPECT_TRUE(refuses([&] { plan.update(ramp.batch_of({1, 1}, {3, 15})); }, {"max_kv_len"}));
  Batch sharded = ramp.batch_of({1}, {4});
  sharded.shard = {0, 2, 1};
  EXPECT_TRUE(refuses([&] { plan.update(sharded); }, {"shard", "CUDA"}));
  replay(graph);
  EXPECT_TRUE(ramp.saw({{0.5, 2}, {6.5, 14}}));
  EXPECT_EQ(plan.num_tokens(), 2);
}

TEST_F(Graph, WhatAReplayWouldGetWrongIsRefusedAndTheCaptureGoesOn) {
  GpuRamp ramp(1, 8, 1);
  const Batch batch = ramp.batch_of({1}, {8});
  Plan plan(batch, ramp.cache, 1, ramp.capacity);
  Plan growing(batch, ramp.cache, 1);
  const Array slot = indices({0});
  void* graph = capture([&] {
    EXPECT_TRUE(refuses([&] { plan.update(batch); }, {"update", "CUDA graph"}));
    EXPECT_TRUE(refuses([&] { ramp.run(growing); }, {"capacity", "max_kv_len"}));
    EXPECT_TRUE(refuses([&] { attention(ramp.q, ramp.cache, batch, ramp.out); }, {"attention"}));
    EXPECT_TRUE(refuses([&] { ramp.cache.write(ramp.q, ramp.q, slot); }, {"slots", "frozen"}));
    EXPECT_TRUE(refuses([&] { ramp.cache.copy_slots(slot, slot); }, {"sources", "frozen"}));
    EXPECT_TRUE(refuses([&] { KVCache(1, 1, 1, 64, "float16", {.device = current_gpu()}); },
                        {"allocating a cache"}));
    ramp.run(plan);
  });
  replay(graph);
  EXPECT_TRUE(ramp.saw({{3.5, 8}}));
}

TEST_F(Graph, TheHostMayRunStepsAheadOfTheGpu) {
  GpuRamp ramp(1, 600, 4);
  const std::vector<int64_t> lengths{2, 600, 5, 31};
  for (const PlanOptions& options : {ramp.capacity, PlanOptions()}) {
    Plan plan(ramp.batch_of({}, {}), ramp.cache, 1, options);
    for (int64_t step = 0; step < 4; ++step) {
      plan.update(ramp.batch_of({1}, {lengths[step]}));
      plan.run(ramp.q.slice(0, 0, 1), ramp.cache, ramp.out.slice(0, step, step + 1),
               {.lse = ramp.lse.slice(0, step, step + 1)});
    }
    EXPECT_TRUE(ramp.saw({{0.5, 2}, {299.5, 600}, {2, 5}, {15, 31}}));
  }
}

TEST_F(Graph, APlanMayMoveToAnotherStream) {
  GpuRamp ramp(1, 8, 1);
  void* other = splitfuse_test_make_stream();
  Plan plan(ramp.batch_of({1}, {8}), ramp.cache, 1, ramp.capacity);
  {
    const ScopedStream inner(other);
    ramp.run(plan);
  }
  plan.update(ramp.batch_of({1}, {2}));
  runtime::synchronize(stream_);
  runtime::synchronize(other);
  EXPECT_TRUE(ramp.saw({{3.5, 8}}));
}

}  // namespace
}  // namespace splitfuse::test
