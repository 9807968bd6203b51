#include <algorithm>
#include <new>
#include <numeric>
#include <optional>

#include "support/allocations.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

constexpr int64_t kMiB = 1 << 20;

TEST(Memory, TheCounterSeesAllocations) {
  const Allocations before = allocations();
  const std::vector<int64_t> costs =
      Plan({indices({1}), indices({1})}, CacheGeometry{1, 1, 1, 1, 1}, 1).work_costs();
  EXPECT_GT(allocations().count, before.count);
  EXPECT_GT(allocations().bytes, before.bytes);
}

/// A server's buffers at their largest, and steps that use random parts of them.
class Server {
 public:
  static constexpr int64_t kRequests = 4;
  static constexpr int64_t kTokens = 96;
  static constexpr int64_t kLength = 4096;
  static constexpr int64_t kPages = kLength / 16;

  Server(DType dtype, PlanOptions options, bool extras)
      : cache_(kPages, 16, 2, 16, dtype), extras_(extras) {
    options.max_requests = kRequests;
    options.max_tokens = kTokens;
    options.max_kv_len = kLength;
    plan_.emplace(batch(0, 0), cache_, 4, options);
    run_.lse = lse_;
    if (options.separate_new_kv) run_.new_keys = run_.new_values = kv_;
    if (extras) run_.sink_keys = run_.sink_values = kv_.slice(0, 0, 3);
  }

  void step() {
    const int64_t requests = random_.between(0, kRequests);
    int64_t tokens = 0;
    for (int64_t request = 0; request < requests; ++request) {
      const int64_t most = std::min(kTokens - tokens, random_.pick<int64_t>({1, 1, 5, kTokens}));
      const int64_t q_len = random_.one_in(2) ? most : random_.between(0, most);
      const int64_t longest = random_.pick<int64_t>({200, 200, 1000, kLength});
      set_integer(q_lens_, {request}, q_len);
      set_integer(kv_lens_, {request},
                  random_.one_in(4) ? longest : random_.between(q_len, longest));
      for (int64_t token = 0; token < q_len; ++token, ++tokens) {
        set_integer(slots_, {tokens}, random_.between(-1, kLength - 1));
        set_integer(parents_, {tokens}, random_.between(-1, token - 1));
      }
    }
    cache_.write(kv_.slice(0, 0, tokens), kv_.slice(0, 0, tokens), slots_.slice(0, 0, tokens));
    plan_->update(batch(requests, tokens));
    plan_->run(q_, cache_, out_, run_);
  }

 private:
  [[nodiscard]] Batch batch(int64_t requests, int64_t tokens) const {
    return {.q_lens = q_lens_.slice(0, 0, requests),
            .kv_lens = kv_lens_.slice(0, 0, requests),
            .page_table = table_.slice(0, 0, requests),
            .parents = extras_ ? parents_.slice(0, 0, tokens) : View{}};
  }

  Random random_{1};
  Array q_lens_{kInt32, {kRequests}};
  Array kv_lens_{kInt32, {kRequests}};
  Array table_ = array_of(kInt32, {kRequests, kPages}, elements(consecutive({kPages})));
  Array slots_{kInt64, {kTokens}};
  Array parents_{kInt32, {kTokens}};
  Array q_ = normal_array(kBFloat16, {kTokens, 4, 16}, random_);
  Array kv_ = normal_array(kBFloat16, {kTokens, 2, 16}, random_);
  Array out_{kBFloat16, {kTokens, 4, 16}};
  Array lse_{kFloat32, {kTokens, 4}};
  KVCache cache_;
  bool extras_;
  std::optional<Plan> plan_;
  RunOptions run_;
};

TEST(Memory, AThousandStepsWithinCapacityAllocateNothing) {
  const ScopedThreads threads(2);
  const auto count_allocations = [](DType dtype, const PlanOptions& options, bool extras) {
    // The OpenMP runtime starts its threads. The plan that is measured gets no warming up.
    Server other(dtype, options, extras);
    for (int step = 0; step < 10; ++step) other.step();

    Server server(dtype, options, extras);
    const int64_t steps = scaled(1000);
    const int64_t before = allocations().count;
    for (int64_t step = 0; step < steps; ++step) server.step();
    return allocations().count - before;
  };
  EXPECT_EQ(count_allocations(kBFloat16, {}, false), 0);
  EXPECT_EQ(count_allocations(kInt8, {.window = 700, .separate_new_kv = true}, true), 0);
  EXPECT_EQ(count_allocations(kFloat32, {.share_prefixes = true}, false), 0);
}

TEST(Memory, OnlyASmallCallOfAttentionLeavesItsMemoryToTheNext) {
  const auto allocations_of_third = [](const Ramp& ramp) {
    ramp.attend();
    ramp.attend();
    const int64_t before = allocations().count;
    ramp.attend();
    return allocations().count - before;
  };
  EXPECT_EQ(allocations_of_third(Ramp({1}, {100})), 0);
  EXPECT_GT(allocations_of_third(Ramp({300}, {300})), 0);
}

TEST(Memory, AShortShardedRequestCostsLittleWhateverTheLongestMayBe) {
  const ScopedThreads threads(2);
  const KVCache cache(1, 16, 1, 64, kBFloat16);
  const Array q = array_of(kBFloat16, {5, 1, 64}, {0});
  const Array out(kBFloat16, shape_of(q));
  const int64_t before = allocations().bytes;
  attention(q, cache,
            {.q_lens = indices({5}),
             .kv_lens = indices({5}),
             .page_table = array_of(kInt32, {1, 262144 / 16 / 8}, {0}),
             .shard = {3, 8, 1}},
            out, {.max_requests = 1, .max_tokens = 2048, .max_kv_len = 262144});
  EXPECT_LT(allocations().bytes - before, 64 * kMiB);
}

TEST(OutOfMemory, ACapacityThatNoMachineHoldsIsRefused) {
  const Array none = indices({});
  const PlanOptions options{.max_requests = limits::kMaxRequests,
                            .max_tokens = limits::kMaxTokens,
                            .max_kv_len = limits::kMaxLength};
  try {
    const Plan plan({none, none}, CacheGeometry{1, 1, 4096, 1024, 1024}, 4096, options);
    ADD_FAILURE() << "it was accepted";
  } catch (const std::bad_alloc&) {
    SUCCEED();
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find("bytes"), std::string_view::npos);
  }
}

TEST(OutOfMemory, AtAnyAllocationLeavesThePlanAndTheOutputAsTheyWere) {
  const ScopedThreads threads(1);  // An OpenMP runtime aborts when it has no memory.
  const Ramp ramp({1, 70}, {3000, 100});
  const Array small = indices({1, 1});
  const std::vector<std::byte> blank = ramp.out.snapshot();
  int failures = 0;
  for (bool failed = true; failed; failures += failed ? 1 : 0) {
    Plan plan({small, small, ramp.page_table}, ramp.cache, 1, {.share_prefixes = true});
    const auto run = [&] { plan.run(ramp.q, ramp.cache, ramp.out, {.lse = ramp.lse}); };
    bool updated = false;
    ramp.out.reset();
    fail_allocation(failures);
    try {
      plan.update(ramp.batch);
      updated = true;
      run();
      failed = false;
    } catch (const std::bad_alloc&) {
      EXPECT_TRUE(ramp.out.snapshot() == blank);
    }
    fail_allocation(-1);
    run();
    EXPECT_TRUE(updated ? ramp.saw({{1499.5, 3000}, {15, 31}})
                        : ramp.saw({{0, 1}, {0, 1}, {0, 0}}));
  }
  EXPECT_GT(failures, 3);
}

TEST(LongRequest, Of131072TokensIsRightAndNeedsUnder64MiB) {
  constexpr int64_t kLength = 131072;
  constexpr int64_t kDecodes = 4;
  constexpr int64_t kChunk = 4096;
  constexpr int64_t kDim = 16;
  const ScopedThreads threads(2);
  Random random(1);
  const Array q = normal_array(kBFloat16, {kLength, 1, kDim}, random);
  const Array k = normal_array(kBFloat16, shape_of(q), random);
  const Array v = normal_array(kBFloat16, shape_of(q), random);
  const Array out(kBFloat16, shape_of(q));
  const Array lse(kFloat32, {kLength, 1});
  const Array keys(kBFloat16, {kLength / 16, 1, 16, kDim});
  const Array values(kBFloat16, shape_of(keys));
  KVCache cache = KVCache::wrap(keys, values);
  std::vector<int64_t> pages(kLength / 16);
  std::iota(pages.begin(), pages.end(), 0);
  random.shuffle(pages);
  const Array table = indices(pages, {1, std::ssize(pages)});
  const Array slots(kInt64, {kLength});
  for (int64_t token = 0; token < kLength; ++token) {
    set_integer(slots, {token}, pages[token / 16] * 16 + token % 16);
  }

  const int64_t allocated = allocations().bytes;
  const int64_t resident = resident_bytes();
  Plan plan({indices({0}), indices({0}), table}, cache, 1);
  for (int64_t begin = 0, end = 0; begin < kLength; begin = end) {
    end = std::clamp(kLength - kDecodes, begin + 1, begin + kChunk);
    const auto step = [&](const View& all) { return all.slice(0, begin, end); };
    cache.write(step(k), step(v), step(slots));
    plan.update({indices({end - begin}), indices({end}), table});
    plan.run(step(q), cache, step(out), {.lse = step(lse)});
  }
  EXPECT_LT(allocations().bytes - allocated, 64 * kMiB);
  EXPECT_LT(resident_bytes() - resident, 64 * kMiB);

  const Tensor all_keys(k);
  const Tensor all_values(v);
  const auto check = [&](int64_t token) {
    const auto row = [&](const View& all) { return all.slice(0, token, token + 1); };
    const Result expected = attend(Tensor(row(q)), all_keys, all_values, {.q_positions = {token}});
    EXPECT_TRUE(is_close(row(out), row(lse), expected, epsilon({kBFloat16}))) << token;
  };
  for (int64_t begin = 0; begin < kLength; begin += kChunk) {
    for (const int64_t offset : {int64_t{0}, random.between(1, kChunk - 2), kChunk - 1}) {
      check(begin + offset);
    }
  }
  for (int64_t token = kLength - kDecodes - 1; token < kLength; ++token) check(token);
}

}  // namespace
}  // namespace splitfuse::test
