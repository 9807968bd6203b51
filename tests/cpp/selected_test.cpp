// `selected`: known answers, refusals and memory. The property tests mix it with all else.

#include <array>

#include "support/allocations.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// For one request on pages in order: every key and value becomes NaN but these.
void keep_only(const Ramp& ramp, const std::vector<int64_t>& kept) {
  const int64_t page_size = ramp.keys.shape[1];
  for (int64_t key = 0; key < ramp.keys.shape[0] * page_size; ++key) {
    if (std::ranges::find(kept, key) != kept.end()) continue;
    for (const View& rows : {View(ramp.keys), View(ramp.values)}) {
      const int64_t page = key / page_size;
      fill(rows.slice(0, page, page + 1).slice(1, key % page_size, key % page_size + 1), {kNaN});
    }
  }
}

TEST(Selected, EntriesCountAfterALongGapAndARowMayHaveNone) {
  const Ramp ramp({2}, {64});
  keep_only(ramp, {3, 5, 10});
  std::vector<int64_t> entries(2 * 32, -1);
  std::ranges::copy(std::array{3, 5, 10}, entries.begin() + 16);
  for_each_isa([&] {
    ramp.attend({}, {.selected = indices(entries, {2, 1, 32})});
    EXPECT_TRUE(ramp.saw({{6, 3}, {0, 0}}));
  });
}

TEST(Selected, ARepeatCountsOnceAndAHiddenKeyNotAtAll) {
  const Ramp ramp({2}, {40});
  const Array selected = indices({39, 4, 38, 4, 45, 39, 4, 38, 4, 45}, {2, 1, 5});
  ramp.attend({}, {.selected = selected});
  EXPECT_TRUE(ramp.saw({{21, 2}, {27, 3}}));
  ramp.attend({.window = 10}, {.selected = selected});
  EXPECT_TRUE(ramp.saw({{38, 1}, {38.5, 2}}));
}

TEST(Selected, ABlockEndsWithTheKeys) {
  const Ramp ramp({1}, {22});
  ramp.attend({}, {.selected = indices({5, 1}, {1, 1, 2}), .selected_block = 4});
  EXPECT_TRUE(ramp.saw({{(4 + 5 + 6 + 7 + 20 + 21) / 6.0, 6}}));
}

TEST(Selected, ALongListInAnyOrderIsSplitAndLosesNothing) {
  const ScopedThreads threads(3);
  const Ramp ramp({1}, {300'000}, {.head_dim = 4});
  std::vector<int64_t> entries;
  for (int64_t key = 7; key < 300'000; key += 50) entries.insert(entries.end(), {key, key});
  Random(1).shuffle(entries);
  ramp.attend({}, {.selected = indices(entries, {1, 1, std::ssize(entries)})});
  EXPECT_TRUE(ramp.saw({{7 + 50 * 5999 / 2.0, 6000}}));
}

TEST(Selected, TokensThatGoTogetherKeepTheirOwnKeys) {
  constexpr int64_t kTokens = 300;
  const Ramp ramp({kTokens}, {kTokens});
  std::vector<int64_t> entries;
  std::vector<Ramp::Seen> expected;
  for (int64_t token = 0; token < kTokens; ++token) {
    for (int64_t key = 0; key < kTokens; ++key) entries.push_back(key < token / 2 ? -1 : key);
    const int64_t first = token / 2;
    expected.push_back(
        {static_cast<double>(first + token) / 2, static_cast<double>(token - first + 1)});
  }
  for_each_isa([&] {
    ramp.attend({}, {.selected = indices(entries, {kTokens, 1, kTokens})});
    EXPECT_TRUE(ramp.saw(expected));
  });
}

TEST(Selected, BadInputIsRefusedBeforeAnythingIsWritten) {
  const Ramp ramp({2}, {20});  // Its two pages have room for 32.
  const auto run = [&](const ConstView& selected, int64_t block = 1) {
    return [=, &ramp] { ramp.attend({}, {.selected = selected, .selected_block = block}); };
  };
  const auto entries = [](int64_t last) { return indices({0, last}, {2, 1, 1}); };
  EXPECT_NO_THROW(run(entries(31))());
  EXPECT_NO_THROW(run(entries(3), 10)());
  EXPECT_TRUE(refuses(run(entries(-2)), {"selected", "-2", "token 1", "-1 to 31"}));
  EXPECT_TRUE(refuses(run(entries(32)), {"selected", "32", "-1 to 31"}));
  EXPECT_TRUE(refuses(run(entries(4), 10), {"selected", "-1 to 3"}));
  EXPECT_TRUE(refuses(run(entries(int64_t{1} << 32)), {"selected", "4294967296"}));
  EXPECT_TRUE(std::isnan(get(ramp.out, {0, 0, 0})));
  EXPECT_TRUE(refuses(run(entries(0), 0), {"selected_block", "0"}));
  EXPECT_TRUE(refuses(run({}, 2), {"selected_block", "selected is not given"}));
  EXPECT_TRUE(refuses(run(array_of(kInt32, {2, 4}, {0})), {"selected", "[2, 4]"}));
  EXPECT_TRUE(refuses(run(array_of(kInt32, {3, 1, 4}, {0})), {"selected", "[3, 1, 4]"}));
  EXPECT_TRUE(refuses(run(array_of(kInt32, {2, 2, 4}, {0})), {"selected", "KV heads"}));
  EXPECT_TRUE(refuses<TypeError>(run(array_of(kFloat32, {2, 1, 4}, {0})), {"selected", "int32"}));
}

TEST(Selected, WithinCapacityOnlyTheFirstRunAllocates) {
  constexpr int64_t kTokens = 200;
  constexpr int64_t kLength = 30'000;
  const ScopedThreads threads(2);
  Random random(1);
  const KVCache cache(2, kLength, 2, 16, kBFloat16);
  const Array q = normal_array(kBFloat16, {kTokens, 4, 16}, random);
  const Array out(kBFloat16, shape_of(q));
  const Array selected = array_of(kInt32, {kTokens, 2, 24}, elements(consecutive({400})));
  const Array q_lens = indices({1, 0});
  const Array kv_lens = indices({1, 0});
  Plan plan({q_lens, kv_lens}, cache, 4,
            {.max_requests = 2, .max_tokens = kTokens, .max_kv_len = kLength});
  const RunOptions options{.selected = selected, .selected_block = 64};
  plan.run(q, cache, out, options);
  const int64_t before = allocations().count;
  for (int64_t step = 0; step < scaled(60); ++step) {
    for (int64_t request = 0; request < 2; ++request) {
      set_integer(q_lens, {request}, random.pick<int64_t>({1, 3, 40, kTokens / 2}));
      set_integer(kv_lens, {request}, random.pick<int64_t>({100, 2000, 20'000, kLength}));
    }
    plan.update({q_lens, kv_lens});
    plan.run(q, cache, out, options);
  }
  EXPECT_EQ(allocations().count, before);
}

}  // namespace
}  // namespace splitfuse::test
