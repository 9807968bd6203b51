// Each bad argument of a batch, a plan or a run is refused by name, with nothing written.

#include <cmath>
#include <utility>

#include "support/allocations.hpp"
#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;
using Words = std::initializer_list<std::string_view>;

/// A valid call: 2 requests of 2 and 1 tokens with 6 and 9 keys, 4 query and 2 KV heads of size 8.
class BadInput : public ::testing::Test {
 protected:
  /// Sets one argument for the length of one call.
  template <class Exception = Error, class Field, class Value>
  ::testing::AssertionResult refused(Field& field, const Value& value, Words words) {
    const Field before = std::exchange(field, value);
    ::testing::AssertionResult result = refuses<Exception>([&] { call.attend(); }, words);
    field = before;
    if (result &&
        (call.out_array.snapshot() != blank_out_ || call.lse_array.snapshot() != blank_lse_)) {
      return ::testing::AssertionFailure() << "an output was written";
    }
    return result;
  }

  void TearDown() override {
    call.attend();
    EXPECT_TRUE(is_close(call.out, call.run.lse, expected_result(call), call.epsilon()));
  }

  static Array zeros(const Shape& shape, DType dtype = kFloat32) {
    return array_of(dtype, shape, {0});
  }

  Case call{{.requests = {{2, 6, 1}, {1, 9, 2}},
             .num_kv_heads = 2,
             .group = 2,
             .head_dim = 8,
             .value_dim = 8,
             .page_size = 4,
             .num_sinks = 2}};
  Batch& batch = call.batch;
  PlanOptions& plan = call.plan;
  RunOptions& run = call.run;

 private:
  std::vector<std::byte> blank_out_ = call.out_array.snapshot();
  std::vector<std::byte> blank_lse_ = call.lse_array.snapshot();
};

TEST_F(BadInput, Lengths) {
  EXPECT_TRUE(refused(batch.q_lens, Array(), {"q_lens"}));
  EXPECT_TRUE(refused(batch.q_lens, indices({2, -1}), {"q_lens[1]", "-1"}));
  EXPECT_TRUE(refused(batch.q_lens, indices({INT64_MAX, INT64_MAX}), {"q_lens[0]"}));
  EXPECT_TRUE(refused(batch.q_lens, indices({2, 1}, {2, 1}), {"q_lens", "[2, 1]"}));
  EXPECT_TRUE(refused<TypeError>(batch.q_lens, zeros({2}), {"q_lens", "float32", "int32"}));
  EXPECT_TRUE(refused(batch.kv_lens, indices({6}), {"kv_lens", "[1]", "[2]"}));
  EXPECT_TRUE(refused(batch.kv_lens, indices({-6, 9}), {"kv_lens[0]", "-6"}));
  EXPECT_TRUE(refused(batch.kv_lens, indices({6, (int64_t{1} << 32) + 9}), {"kv_lens[1]"}));
  EXPECT_TRUE(refused(batch.q_starts, indices({0, INT64_MIN}), {"q_starts[1]"}));
  EXPECT_TRUE(refused(batch.kv_offsets, indices({-1, 0}), {"kv_offsets[0]", "-1"}));
  EXPECT_TRUE(refused(batch.kv_offsets, indices({0, INT64_MAX}), {"kv_offsets[1]"}));
}

TEST_F(BadInput, Pages) {
  const int64_t num_pages = call.keys.shape[0];
  for (const int64_t page : {int64_t{-1}, num_pages, int64_t{1} << 32}) {
    EXPECT_TRUE(refused(batch.page_table, indices({0, 1, 0, 2, 3, page}, {2, 3}),
                        {"page_table[1", std::to_string(page)}));
  }
  EXPECT_TRUE(refused(batch.page_table, indices({0, 1, 0, 2, INT64_MIN, -1}, {2, 3}),
                      {"page_table[1][1]", std::to_string(INT64_MIN)}));
  EXPECT_TRUE(refused(batch.page_table, zeros({2, 2}, kInt32), {"page_table"}));
  EXPECT_TRUE(refused(batch.page_table, zeros({1, 3}, kInt32), {"page_table", "[1, 3]"}));
  EXPECT_TRUE(refused<TypeError>(batch.page_table, zeros({2, 3}), {"page_table", "float32"}));
  EXPECT_TRUE(refused(batch.page_table, Array(), {"kv_lens[0]"}));  // More keys than a page holds.
  EXPECT_TRUE(refused(batch.kv_offsets, indices({0, 1000}), {"page_table"}));
}

TEST_F(BadInput, TreesAndShards) {
  EXPECT_TRUE(refused(batch.parents, indices({-1, 1, -1}), {"parents[1]"}));
  EXPECT_TRUE(refused(batch.parents, indices({-1, 0, 0}), {"parents[2]"}));
  EXPECT_TRUE(refused(batch.parents, indices({-2, 0, -1}), {"parents[0]", "-2"}));
  EXPECT_TRUE(refused(batch.parents, indices({-1, 0}), {"parents", "[2]"}));
  plan.causal = false;
  EXPECT_TRUE(refused(batch.parents, indices({-1, -1, -1}), {"parents", "causal"}));
  EXPECT_TRUE(refused(batch.shard, Shard{2, 2, 1}, {"shard", "index"}));
  EXPECT_TRUE(refused(batch.shard, Shard{0, 0, 1}, {"shard", "count"}));
  EXPECT_TRUE(refused(batch.shard, Shard{0, 2, 0}, {"shard", "interleave"}));
  EXPECT_TRUE(refused(batch.shard, Shard{0, INT64_MAX, INT64_MAX}, {"shard"}));
}

TEST_F(BadInput, PlanOptions) {
  EXPECT_TRUE(refused(plan.window, Window(0), {"window", "0"}));
  EXPECT_TRUE(refused(plan.causal.per_request, indices({1}), {"causal", "1", "2"}));
  EXPECT_TRUE(refused<TypeError>(plan.causal.per_request, zeros({2}), {"causal", "float32"}));
  EXPECT_TRUE(refused(plan.max_requests, 1, {"max_requests"}));
  EXPECT_TRUE(refused(plan.max_tokens, 2, {"max_tokens"}));
  EXPECT_TRUE(refused(plan.max_kv_len, 8, {"max_kv_len"}));
  EXPECT_TRUE(refused(plan.max_tokens, limits::kMaxTokens + 1, {"max_tokens"}));
  EXPECT_TRUE(refused(plan.window, Window(2, -3), {"window", "-3"}));
  plan.window = 4;
  EXPECT_TRUE(refused(plan.causal, false, {"window", "causal"}));
  EXPECT_TRUE(refused(plan.causal.per_request, indices({1, 0}), {"window", "causal"}));
}

TEST_F(BadInput, QueriesAndOutputs) {
  EXPECT_TRUE(refused(call.q, Array(), {"q "}));
  EXPECT_TRUE(refused(call.q, zeros({2, 4, 8}), {"q ", "3"}));
  EXPECT_TRUE(refused(call.q, zeros({3, 4, 7}), {"q ", "[3, 4, 7]"}));
  EXPECT_TRUE(refused(call.q, zeros({3, 3, 8}), {"heads", "3", "2"}));
  EXPECT_TRUE(refused(call.q, zeros({2, 1, 4, 8}), {"q "}));
  EXPECT_TRUE(refused(call.q, Array(kFloat32, {3, 4, 8}, {1, 3, 12}), {"q ", "stride"}));
  EXPECT_TRUE(refused(call.q, ConstView(nullptr, kFloat32, {3, 4, 8}), {"q "}));
  EXPECT_TRUE(refused(call.q, ConstView(call.q.data + 1, kFloat32, {3, 4, 8}), {"q ", "aligned"}));
  EXPECT_TRUE(
      refused(call.q, ConstView(call.q.data, kFloat32, {3, 4, 8}, {INT64_MAX, 8, 1}), {"q "}));
  EXPECT_TRUE(refused<TypeError>(call.q, zeros({3, 4, 8}, kInt8), {"q ", "int8"}));
  EXPECT_TRUE(refused(run.q_rope, zeros({3, 4, 2}), {"q"}));
  EXPECT_TRUE(refused(call.out, zeros({3, 4, 9}), {"out", "[3, 4, 9]"}));
  EXPECT_TRUE(refused(call.out, Array(kFloat32, {3, 4, 8}, {0, 8, 1}), {"out", "overlap"}));
  EXPECT_TRUE(refused<TypeError>(call.out, zeros({3, 4, 8}, kFloat16), {"out", "float16"}));
  EXPECT_TRUE(refused(run.lse, zeros({4, 3}), {"lse", "[4, 3]"}));
  EXPECT_TRUE(refused<TypeError>(run.lse, zeros({3, 4}, kBFloat16), {"lse", "bfloat16"}));
}

TEST_F(BadInput, OutputsThatOverlapInputs) {
  const View heads_first(writable(call.q).data, kFloat32, {3, 4, 8}, {8, 24, 1});
  EXPECT_TRUE(refused(call.out, heads_first, {"out", "overlaps", "q"}));
  EXPECT_TRUE(refused(call.out, View(call.keys.data, kFloat32, {3, 4, 8}), {"out", "overlaps"}));
  EXPECT_TRUE(refused(run.lse, View(call.out.data, kFloat32, {3, 4}), {"lse", "overlaps"}));
}

TEST_F(BadInput, RunOptions) {
  EXPECT_TRUE(refused(run.scale, NAN, {"scale"}));
  EXPECT_TRUE(refused(run.scale, INFINITY, {"scale"}));
  EXPECT_TRUE(refused(run.softcap, 0.0F, {"softcap"}));
  EXPECT_TRUE(refused(run.softcap, -1.0F, {"softcap", "-1"}));
  EXPECT_TRUE(refused(run.alibi_slopes, zeros({2}), {"alibi_slopes", "[2]", "[4]"}));
  EXPECT_TRUE(refused(run.sink_logits, zeros({5}), {"sink_logits", "[5]"}));
  EXPECT_TRUE(refused<TypeError>(run.sink_logits, zeros({4}, kInt32), {"sink_logits", "int32"}));
  EXPECT_TRUE(refused(run.sink_keys, Array(), {"sink_keys"}));
  EXPECT_TRUE(refused(run.sink_values, Array(), {"sink_values"}));
  EXPECT_TRUE(refused(run.sink_keys, zeros({2, 4, 8}), {"sink_keys", "[2, 4, 8]"}));
  EXPECT_TRUE(refused(run.sink_values, zeros({3, 2, 8}), {"sink_values", "[3, 2, 8]"}));
  EXPECT_TRUE(refused(run.mask, zeros({3, 8}, kBool), {"mask", "[3, 8]"}));
  EXPECT_TRUE(refused(run.mask, zeros({2, 9}, kBool), {"mask", "[2, 9]"}));
  EXPECT_TRUE(refused(run.mask, zeros({3, 2, 9}, kBool), {"mask", "[3, 2, 9]"}));
  EXPECT_TRUE(refused<TypeError>(run.mask, zeros({3, 9}), {"mask", "float32"}));
  EXPECT_TRUE(refused(run.bias, zeros({2, 3, 2, 9}), {"bias", "[2, 3, 2, 9]"}));
  EXPECT_TRUE(refused<TypeError>(run.bias, zeros({3, 9}, kBool), {"bias", "bool"}));
  EXPECT_TRUE(refused(run.new_keys, zeros({3, 2, 8}), {"new_values"}));
  EXPECT_TRUE(refused(run.new_values, zeros({3, 2, 8}), {"new_keys"}));
}

TEST_F(BadInput, ARunThatDoesNotFitItsPlan) {
  const KVCache cache = call.cache();
  const auto run_with = [&](const KVCache& planned_for, int64_t num_q_heads, bool separate) {
    return [=, this] {
      Plan(batch, planned_for, num_q_heads, {.separate_new_kv = separate})
          .run(call.q, cache, call.out, run);
    };
  };
  EXPECT_TRUE(refuses(run_with(KVCache(100, 4, 2, 8, kFloat32), 4, false), {"cache"}));
  EXPECT_TRUE(refuses(run_with(cache, 2, false), {"q ", "[3, 4, 8]"}));
  EXPECT_TRUE(refuses(run_with(cache, 0, false), {"num_q_heads", "0"}));
  EXPECT_TRUE(refuses(run_with(cache, limits::kMaxHeads + 2, false), {"num_q_heads"}));
  EXPECT_TRUE(refuses(run_with(cache, 4, true), {"new_keys"}));
  const Array rows = zeros({3, 2, 8});
  run.new_keys = run.new_values = rows;
  EXPECT_TRUE(refuses(run_with(cache, 4, false), {"new_keys", "separate_new_kv"}));
  EXPECT_TRUE(refused(batch.kv_lens, indices({1, 9}), {"kv_lens[0]"}));
  run.new_keys = run.new_values = {};
  EXPECT_TRUE(refuses([&] { Plan(batch, CacheGeometry{9, 0, 2, 8, 8}, 4); }, {"page_size"}));
}

TEST_F(BadInput, HugeSizesAreRefusedBeforeMemoryIsTakenForThem) {
  const int64_t before = allocations().bytes;
  const Array many(kInt32, {limits::kMaxRequests + 1}, {0});
  EXPECT_TRUE(refuses([&] { Plan({many, many}, call.cache(), 4); }, {"requests"}));
  EXPECT_TRUE(refused(batch.q_lens, indices({limits::kMaxTokens, 1}), {"tokens"}));
  EXPECT_TRUE(refused(batch.q_lens, indices({limits::kMaxTokens - 1, 1}), {"q "}));
  EXPECT_TRUE(refused(batch.kv_lens, indices({6, limits::kMaxLength}), {"page_table"}));
  EXPECT_LT(allocations().bytes - before, 32 << 20);
}

}  // namespace
}  // namespace splitfuse::test
