// What CUDA cannot do is refused by name, and nothing on the CPU reads a GPU's memory.

#include "on_gpu.hpp"
#include "splitfuse.h"

namespace splitfuse::test {
namespace {

class Refusals : public ::testing::Test {
 protected:
  [[nodiscard]] ::testing::AssertionResult refuses_run(const RunOptions& options,
                                                       std::string_view words) const {
    return refuses([&] { attention(ramp_.q, ramp_.cache, batch_, ramp_.out, {}, options); },
                   {words});
  }

  GpuRamp ramp_{1, 8, 2};
  Batch batch_ = ramp_.batch_of({2}, {8});
  Device gpu_ = current_gpu();
  GpuArray numbers_{array_of(DType::kFloat32, {1}, {1})};
};

TEST_F(Refusals, Caches) {
  const auto refuses_cache = [&](int64_t dim, std::string_view dtype, CacheOptions options,
                                 std::string_view words) {
    options.device = gpu_;
    // It would not fit, so the refusal comes before the allocation.
    return refuses([&] { KVCache(1 << 30, 1024, 8, dim, dtype, options); }, {words, "CUDA"});
  };
  for (const char* dtype : {"float32", "int8", "int4", "float8_e4m3fn", "q8_0"}) {
    EXPECT_TRUE(refuses_cache(64, dtype, {}, dtype));
  }
  EXPECT_TRUE(refuses_cache(80, "float16", {}, "head_dim is 80"));
  EXPECT_TRUE(refuses_cache(128, "float16", {.value_dim = 64}, "value_dim is 64"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.values_in_keys = true}, "values_in_keys"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.key_quantization = {numbers_}}, "key_scale"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.value_dtype = "bfloat16"}, "value_dtype"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.rotate = true}, "rotate"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.key_center = numbers_}, "key_center"));
  EXPECT_TRUE(refuses_cache(64, "float16", {.sketch = true}, "sketch"));
  EXPECT_TRUE(refuses([&] { KVCache::wrap(ramp_.keys, ramp_.values, {.key_rope = ramp_.keys}); },
                      {"key_rope", "CUDA"}));
  EXPECT_TRUE(refuses([&] { KVCache::wrap(ramp_.keys, ramp_.values, {.rotate = true}); },
                      {"rotate", "CUDA"}));
  EXPECT_TRUE(refuses(
      [&] {
        ramp_.cache.write(ramp_.q.slice(2, 0, 32), ramp_.q, indices({0, 1}),
                          ramp_.q.slice(2, 32, 64));
      },
      {"k_rope", "CUDA"}));
  EXPECT_TRUE(refuses([] { KVCache(1, 1, 1, 64, "float16", {.device = Device::cuda(200)}); },
                      {"cuda:200", "finds"}));
}

TEST_F(Refusals, PlansAndRuns) {
  EXPECT_TRUE(refuses([&] { Plan(batch_, ramp_.cache, 1, {.separate_new_kv = true}); },
                      {"separate_new_kv", "CUDA"}));
  EXPECT_TRUE(refuses([&] { Plan(batch_, ramp_.cache, 1, {.share_prefixes = true}); },
                      {"share_prefixes", "CUDA"}));
  const Array parents = indices({-1, -1});
  Batch tree = batch_;
  tree.parents = parents;
  EXPECT_TRUE(refuses([&] { Plan(tree, ramp_.cache, 1); }, {"parents", "CUDA"}));

  EXPECT_TRUE(refuses_run({.mask = numbers_}, "mask is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.bias = numbers_}, "bias is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.q_rope = numbers_}, "q_rope is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.new_keys = numbers_}, "new_keys"));
  EXPECT_TRUE(refuses_run({.bias_scales = numbers_}, "bias_scales is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.selected = numbers_}, "selected is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.skip_mass = 0.1F}, "skip_mass is not supported on CUDA"));
  EXPECT_TRUE(refuses_run({.products = Products::kInt8}, "products is not supported on CUDA"));

  const GpuArray wide(Array(DType::kFloat32, {2, 1, 64}));
  EXPECT_TRUE(refuses_run({.sink_keys = wide, .sink_values = wide}, "sink_keys is float32"));
  EXPECT_TRUE(refuses<TypeError>([&] { attention(wide, ramp_.cache, batch_, ramp_.out); },
                                 {"q is float32", "float16"}));
  const std::vector<ConstView> outs(33, wide);
  const std::vector<ConstView> lses(33, ramp_.lse);
  EXPECT_TRUE(refuses([&] { merge(outs, lses, ramp_.out); }, {"33 parts", "at most 32"}));
}

TEST_F(Refusals, RowsThatAreNotAligned) {
  const GpuArray shifted(Array(GpuRamp::kType, {2, 1, 72}));
  const GpuArray odd_stride(Array(GpuRamp::kType, {2, 1, 68}));
  for (const View& rows : {shifted.slice(2, 4, 68), odd_stride.slice(2, 0, 64)}) {
    EXPECT_TRUE(refuses([&] { attention(rows, ramp_.cache, batch_, ramp_.out); },
                        {"q has rows", "16 bytes"}));
    EXPECT_TRUE(refuses_run({.sink_keys = ramp_.q, .sink_values = rows}, "sink_values has rows"));
    EXPECT_TRUE(refuses([&] { KVCache::wrap(ramp_.q, rows); }, {"values has rows"}));
  }
}

TEST_F(Refusals, MixedDevices) {
  const auto is_misplaced = [](const std::string& name, const std::function<void()>& call) {
    return refuses<TypeError>(call, {name + " is on ", "the CPU", "cuda:"});
  };
  const GpuRamp& r = ramp_;
  const KVCache on_cpu = KVCache::wrap(r.keys.host, r.values.host);
  EXPECT_TRUE(is_misplaced("q", [&] { attention(r.q.host, r.cache, batch_, r.out); }));
  EXPECT_TRUE(is_misplaced("q", [&] { attention(r.q, on_cpu, batch_, r.out.host); }));
  EXPECT_TRUE(is_misplaced("out", [&] { attention(r.q, r.cache, batch_, r.out.host); }));
  EXPECT_TRUE(refuses_run({.lse = r.lse.host}, "lse is on the CPU"));
  EXPECT_TRUE(refuses_run({.alibi_slopes = numbers_.host}, "alibi_slopes is on the CPU"));
  EXPECT_TRUE(refuses_run({.sink_logits = numbers_.host}, "sink_logits is on the CPU"));
  EXPECT_TRUE(
      refuses_run({.sink_keys = r.q, .sink_values = r.q.host}, "sink_values is on the CPU"));
  EXPECT_TRUE(is_misplaced("cache", [&] { Plan(batch_, on_cpu, 1).run(r.q, r.cache, r.out); }));
  EXPECT_TRUE(is_misplaced("cache", [&] { Plan(batch_, r.cache, 1).run(r.q, on_cpu, r.out); }));
  EXPECT_TRUE(refuses([&] { Plan(batch_, on_cpu, 1, {.device = gpu_}); }, {"device is cuda:"}));
  EXPECT_TRUE(is_misplaced("values", [&] { KVCache::wrap(r.keys, r.values.host); }));
  const GpuArray slots(indices({0, 1}));
  EXPECT_TRUE(is_misplaced("v", [&] { ramp_.cache.write(r.q, r.q.host, slots); }));
  EXPECT_TRUE(is_misplaced("k", [&] { r.cache.read(slots, r.q.host, {}); }));
  EXPECT_TRUE(is_misplaced("slots", [&] { on_cpu.read(slots, r.q.host, {}); }));
  EXPECT_TRUE(is_misplaced("lses", [&] { merge({{r.out}}, {{r.lse.host}}, r.out); }));
  const GpuArray table(r.page_table);
  EXPECT_TRUE(is_misplaced("page_table", [&] { Plan({r.q_lens, r.kv_lens, table}, r.cache, 1); }));
}

/// A group of one rank.
class Alone final : public Communicator {
 public:
  Alone() : Communicator(0, 1) {}

 private:
  void start_send(int, int, std::span<const std::byte>) override {}
  void start_receive(int, int, std::span<std::byte>) override {}
  void wait(int) override {}
};

TEST_F(Refusals, CallsThatOnlyTheCpuHas) {
  const GpuRamp& r = ramp_;
  const auto needs_cpu = [](const std::string& name, const std::function<void()>& call) {
    return refuses<TypeError>(call, {name + " is on cuda:", "must be on the CPU"});
  };
  EXPECT_TRUE(needs_cpu("cache", [&] { r.cache.save(::testing::TempDir() + "gpu.safetensors"); }));
  EXPECT_TRUE(needs_cpu("cache", [&] { select_keys(r.q, r.cache, batch_, r.lse, r.out); }));
  EXPECT_TRUE(needs_cpu("q_lens", [&] { attention_state({GpuArray(r.q_lens), r.kv_lens}); }));
  EXPECT_TRUE(needs_cpu("x", [&] { convolve(r.lse, r.lse.host, batch_, {}, r.lse.host); }));

  Alone rank;
  KVCache on_cpu = KVCache::wrap(r.keys.host, r.values.host);
  EXPECT_TRUE(needs_cpu("cache", [&] { ParallelPlan(rank, {}, batch_, r.cache, 1); }));
  EXPECT_TRUE(refuses([&] { ParallelPlan(rank, {}, batch_, on_cpu, 1, {.device = gpu_}); },
                      {"device is cuda:"}));
  ParallelPlan plan(rank, {}, batch_, on_cpu, 1);
  const View& q = r.q.host;
  EXPECT_TRUE(needs_cpu("q", [&] { plan.run(r.q, q, q, on_cpu, r.out.host); }));
  EXPECT_TRUE(needs_cpu("v", [&] { plan.run(q, q, r.q, on_cpu, r.out.host); }));
  EXPECT_TRUE(needs_cpu("cache", [&] { plan.run(q, q, q, ramp_.cache, r.out.host); }));
  EXPECT_TRUE(needs_cpu("x", [&] { plan.gather(r.q, q); }));
}

TEST_F(Refusals, TheCApiKnowsDeviceMemoryByItsAddress) {
  EXPECT_EQ(device_of(ramp_.keys.data), gpu_);
  EXPECT_EQ(device_of(ramp_.keys.host.data), Device());
  const splitfuse_view keys =
      splitfuse_dense_view(ramp_.keys.data, SPLITFUSE_FLOAT16, 4, ramp_.keys.shape.data());
  splitfuse_kv_cache* cache = nullptr;
  EXPECT_EQ(splitfuse_kv_cache_wrap(&keys, &keys, nullptr, &cache), SPLITFUSE_TYPE_ERROR);
  EXPECT_TRUE(std::string_view(splitfuse_last_error()).find(" is on cuda:") != std::string::npos)
      << splitfuse_last_error();
}

}  // namespace
}  // namespace splitfuse::test
