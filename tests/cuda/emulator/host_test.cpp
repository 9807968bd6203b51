// What only the emulator can show: other GPUs, and what the host code asks of CUDA.

#include "cuda/schedule.hpp"
#include "emulator/runtime.hpp"
#include "on_gpu.hpp"

namespace splitfuse::test {
namespace {

KVCache cache_on(int gpu) { return {1, 16, 1, 64, "float16", {.device = Device::cuda(gpu)}}; }

TEST(SelfCheck, PassesOnASoundGpu) { EXPECT_NO_THROW(cache_on(0)); }

TEST(SelfCheck, AGpuThatFailsIsRefusedForGood) {
  const auto use = [] { cache_on(emulator::kMisreadGpu); };
  EXPECT_TRUE(refuses(use, {"cuda:2", "failed the self-check", "differs from the CPU"}));
  const int64_t executed = emulator::counts().executed;
  EXPECT_TRUE(refuses(use, {"failed the self-check"}));
  EXPECT_EQ(emulator::counts().executed, executed);
  EXPECT_TRUE(refuses([] { cache_on(emulator::kOldGpu); }, {"7.5", "8.0 or later"}));
}

TEST(Host, AnotherGpuGivesTheSameBitsAndTheCurrentOneStays) {
  const GpuCase drawn({.requests = {{.q_len = 1, .kv_len = 9000}, {.q_len = 20, .kv_len = 30}},
                       .q_type = DType::kFloat16,
                       .cache_type = DType::kFloat16,
                       .float32_out = true});
  drawn.attend_on_gpu();
  const auto on_first = drawn.row_bits();
  runtime::set_device(1);
  drawn.attend_on_gpu();
  EXPECT_TRUE(drawn.row_bits() == on_first);

  GpuRamp ramp(1, 8, 1);
  runtime::set_device(0);
  Plan plan(ramp.batch_of({1}, {8}), ramp.cache.geometry(), 1, {.device = Device::cuda(1)});
  ramp.run(plan);
  EXPECT_EQ(runtime::current_device(), 0);
  EXPECT_TRUE(refuses([&] { plan.run(ramp.q, cache_on(0), ramp.out); }, {"cuda:0", "cuda:1"}));
  runtime::set_device(1);
  EXPECT_TRUE(ramp.saw({{3.5, 8}}));
  runtime::set_device(0);
}

TEST(Host, ARunNeitherAllocatesNorWaitsAndAttentionReusesItsMemory) {
  GpuRamp ramp(1, 600, 1);
  const Batch batch = ramp.batch_of({1}, {600});
  Plan plan(batch, ramp.cache, 1);
  attention(ramp.q, ramp.cache, batch, ramp.out);
  const emulator::Counts before = emulator::counts();
  ramp.cache.write(ramp.q, ramp.q, indices({0}));
  ramp.run(plan);
  EXPECT_EQ(emulator::counts().executed, before.executed);
  attention(ramp.q, ramp.cache, batch, ramp.out);
  EXPECT_EQ(emulator::counts().allocations, before.allocations);
  EXPECT_EQ(emulator::counts().frees, before.frees);
  EXPECT_TRUE(ramp.saw({{299.5, 600}}));
}

TEST(Host, AnUpdateThatFindsNoMemoryLeavesThePlanAsItWas) {
  GpuRamp ramp(1, 8, 1);
  Plan plan(ramp.batch_of({1}, {8}), ramp.cache, 1);
  emulator::limit_allocations(0);
  EXPECT_THROW(plan.update(ramp.batch_of({1 << 21}, {8})), std::bad_alloc);
  emulator::limit_allocations(INT64_MAX);
  ramp.run(plan);
  EXPECT_TRUE(ramp.saw({{3.5, 8}}));
}

TEST(Host, NoBatchNeedsMoreThanItsCapacity) {
  for_each_seed(3000, [](uint64_t seed) {
    Random random(seed);
    const int64_t kv_heads = random.pick({1, 2, 3, 8, 200});
    const int64_t page_size = random.pick({7, 16, 4096});
    const int64_t max_kv_len = random.between(1, random.pick({300, 3000, 200000}));
    std::vector<int32_t> q_lens(random.between(1, 6));
    std::vector<int32_t> kv_lens;
    const int64_t longest = random.pick({1, 16, 70, 400});
    for (int32_t& q_len : q_lens) {
      q_len = static_cast<int32_t>(random.between(0, longest));
      kv_lens.push_back(static_cast<int32_t>(random.between(max_kv_len * 9 / 10, max_kv_len)));
    }
    const int32_t zero = 0;
    const int32_t offset = static_cast<int32_t>(page_size) - 1;
    const Batch batch{.q_lens = q_lens,
                      .kv_lens = kv_lens,
                      .page_table = {&zero, {std::ssize(q_lens), max_kv_len + 1}, {0, 0}},
                      .kv_offsets = {&offset, {std::ssize(q_lens)}, {0}}};
    const detail::BatchRules rules = detail::rules_for({1, page_size, kv_heads, 64, 64},
                                                       kv_heads * random.pick({1, 3, 4, 16, 19}),
                                                       {.max_requests = q_lens.size(),
                                                        .max_tokens = batch.num_tokens(),
                                                        .max_kv_len = max_kv_len});
    detail::CheckedBatch checked;
    checked.causal.assign(true, 0);
    checked.assign(batch, rules);
    detail::cuda::Schedule schedule(rules);
    const detail::cuda::StepSizes most = schedule.reserve(rules);
    schedule.assign(checked);
    const detail::cuda::StepSizes needed = schedule.sizes();
    EXPECT_LE(needed.items[0], most.items[0]);
    EXPECT_LE(needed.items[1], most.items[1]);
    EXPECT_LE(needed.split_tokens, most.split_tokens);
    EXPECT_LE(needed.pages, most.pages);
    EXPECT_LE(needed.partials, most.partials);
  });
}

TEST(Emulator, TheHostCannotReadDeviceMemory) {
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const auto memory = runtime::allocate(16);
  EXPECT_DEATH(static_cast<void>(*reinterpret_cast<volatile char*>(memory.get())), "");
}

}  // namespace
}  // namespace splitfuse::test
