// Faults that other attention backends have had, each cut down to an input and its right answer.

#include <sys/mman.h>

#include <cmath>

#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// Merges `other` into `ramp`.
void join(const Ramp& ramp, const Ramp& other) {
  const std::vector<ConstView> outs{ramp.out, other.out};
  const std::vector<ConstView> lses{ramp.lse, other.lse};
  merge(outs, lses, ramp.out, ramp.lse);
}

TEST(KnownAnswers, AnEmptyContextHasNoInfluence) {
  for_each_isa([] {
    const Ramp context({2, 2}, {0, 8});
    context.attend({.causal = false});
    EXPECT_TRUE(context.saw({{0, 0}, {0, 0}, {3.5, 8}, {3.5, 8}}));

    Ramp own({2, 2}, {2, 10});
    const Array lengths = indices({2, 2});
    const Array offsets = indices({0, 8});
    own.batch.kv_lens = lengths;
    own.batch.kv_offsets = offsets;
    own.attend();
    join(own, context);
    EXPECT_TRUE(own.saw({{0, 1}, {0.5, 2}, {4, 9}, {4.5, 10}}));
  });
}

TEST(KnownAnswers, RowsThatBeginWithHiddenTilesStayFinite) {
  const Ramp ramp({640}, {640}, {.head_dim = 4});
  std::vector<Ramp::Seen> rows;
  for (int position = 0; position < 640; ++position) {
    const double count = std::min(position + 1, 10);
    rows.push_back({position - (count - 1) / 2, count});
  }
  for_each_isa([&] {
    ramp.attend({.window = 10});
    EXPECT_TRUE(ramp.saw(rows));
    EXPECT_TRUE(ramp.saw({{634.5, 10}}, 639));
  });
}

TEST(KnownAnswers, DeadSlotsAndPagesDoNotReachTheResult) {
  const Ramp spare_slots({1}, {13}, {.page_size = 4});
  const Ramp freed_pages({1}, {48});
  fill(freed_pages.keys.slice(0, 0, 2), {kNaN});
  fill(freed_pages.values.slice(0, 0, 2), {kNaN});
  for_each_isa([&] {
    spare_slots.attend();
    EXPECT_TRUE(spare_slots.saw({{6, 13}}));
    freed_pages.attend({.window = 16});
    EXPECT_TRUE(freed_pages.saw({{39.5, 16}}));
  });
}

TEST(KnownAnswers, NoFiniteScoreStandsForMinusInfinity) {
  for (const double size : {32.0, 0x1p40}) {
    for (const int64_t q_len : {1, 70}) {
      const Ramp ramp({q_len}, {2});
      fill(ramp.q, {size});
      fill(ramp.keys.slice(1, 0, 2), {-size});
      fill(ramp.values.slice(1, 0, 1), {1});
      fill(ramp.values.slice(1, 1, 2), {3});
      const std::vector<double> lse(q_len, -8 * size * size + std::log(2));  // -8191.307 for 32.
      for_each_isa([&] {
        ramp.attend({.causal = false}, {.scale = 0.125F});
        EXPECT_TRUE(is_close(ramp.out, ramp.lse, {Tensor(q_len, 1, 64, 2), lse}, 2e-5)) << size;
      });
    }
  }
}

TEST(KnownAnswers, AHiddenNanChangesNoBitOfARowThatSeesAnInfinity) {
  Random random(5);
  const Array q = normal_array(DType::kFloat32, {2, 1, 16}, random);
  const Array k = normal_array(DType::kFloat32, {1, 1, 12, 16}, random);
  const Array v = normal_array(DType::kFloat32, {1, 1, 12, 16}, random);
  const Array out(DType::kFloat32, {2, 1, 16});
  set(v, {0, 0, 5, 0}, INFINITY);
  const auto first_row = [&](double last_value) {
    set(v, {0, 0, 11, 3}, last_value);
    attention(q, KVCache::wrap(k, v), {indices({2}), indices({12})}, out);
    return elements(out.slice(0, 0, 1));
  };
  for_each_isa([&] { EXPECT_EQ(first_row(1), first_row(kNaN)); });
}

TEST(KnownAnswers, DraftsSeeTheirOwnKeysAndNoLaterNanAtAnyLength) {
  for (const int64_t drafts : {1, 2, 5, 8}) {
    for (int64_t length = drafts; length < 150; ++length) {
      SCOPED_TRACE(std::to_string(drafts) + " of " + std::to_string(length));
      const Ramp ramp({drafts}, {length}, {.head_dim = 16});
      std::vector<Ramp::Seen> rows;
      for (auto count = static_cast<double>(length - drafts + 1); std::ssize(rows) < drafts;
           ++count)
        rows.push_back({(count - 1) / 2, count});
      const auto check = [&] {
        ramp.attend();
        EXPECT_TRUE(ramp.saw(rows));
      };
      for_each_isa(check);
      const int64_t page = (length - 1) / 16;
      const int64_t row = (length - 1) % 16;
      fill(ramp.values.slice(0, page, page + 1).slice(1, row, row + 1), {kNaN});
      rows.back().mean = kNaN;
      for_each_isa(check);
    }
  }
}

TEST(KnownAnswers, ANanQueryGivesNanAndHarmsNoOtherRow) {
  for (const int64_t length : {4, 16, 80}) {
    const Ramp ramp({length}, {length}, {.head_dim = 8});
    fill(ramp.q.slice(0, 2, 3), {kNaN});
    std::vector<Ramp::Seen> rows(length);
    for (int row = 0; row < length; ++row) rows[row] = {row / 2.0, row + 1.0};
    rows[2] = {kNaN, kNaN};
    for_each_isa([&] {
      ramp.attend();
      EXPECT_TRUE(ramp.saw(rows));
    });
  }
}

TEST(KnownAnswers, AWindowCountsTheQuerysOwnKey) {
  for_each_isa([] {
    for (const int64_t q_len : {1, 3, 8, 100}) {
      const Ramp ramp({q_len}, {8});
      ramp.attend({.window = 4});
      EXPECT_TRUE(ramp.saw({{5.5, 4}}, q_len - 1));
      ramp.attend({.window = {3, 0}});
      EXPECT_TRUE(ramp.saw({{5.5, 4}}, q_len - 1));
    }
  });
}

TEST(KnownAnswers, ShardsFollowGlobalPositions) {
  for_each_isa([] {
    const Ramp even({4}, {6}, {.shard = {0, 2, 1}});
    const Ramp odd({4}, {6}, {.shard = {1, 2, 1}});
    even.attend();
    odd.attend();
    EXPECT_TRUE(even.saw({{1, 2}, {1, 2}, {2, 3}, {2, 3}}));
    EXPECT_TRUE(odd.saw({{1, 1}, {2, 2}, {2, 2}, {3, 3}}));
    join(even, odd);
    EXPECT_TRUE(even.saw({{1, 3}, {1.5, 4}, {2, 5}, {2.5, 6}}));
  });
}

TEST(KnownAnswers, ASinkCountsOnceAcrossPartials) {
  for_each_isa([] {
    const Ramp first({1}, {4}, {.shard = {0, 2, 2}});
    const Ramp second({1}, {4}, {.shard = {1, 2, 2}});
    fill(first.values.slice(1, 0, 2), {1});
    fill(second.values.slice(1, 0, 2), {1});
    const Array sink = array_of(kFloat32, {1, 1, 64}, {0});
    first.attend({}, {.sink_keys = sink, .sink_values = sink});
    second.attend();
    join(first, second);
    EXPECT_TRUE(first.saw({{0.8, 5}}));
  });
}

TEST(KnownAnswers, SinksOfAnyCountStayVisibleInEveryKindOfStep) {
  // A fresh prefill, a prefix hit, a decode and a one-token prompt, in one batch.
  const Ramp ramp({6, 70, 1, 1}, {6, 301, 6, 1}, {.head_dim = 192});
  for (const int64_t count : {0, 2, 15, 16, 17, 128}) {
    const Array keys = array_of(kFloat32, {count, 1, 192}, {1});
    const Array values = array_of(kFloat32, {count, 1, 192}, {10});
    const auto with_sinks = [&](double sum, double real_keys) -> Ramp::Seen {
      const auto sinks = static_cast<double>(count);
      return {(10 * sinks + sum) / (sinks + real_keys), sinks + real_keys};
    };
    for_each_isa([&] {
      ramp.attend({.window = 4}, {.sink_keys = keys, .sink_values = values});
      EXPECT_TRUE(ramp.saw({with_sinks(2 + 3 + 4 + 5, 4)}, 5)) << count;
      EXPECT_TRUE(ramp.saw({with_sinks(4 * 298.5, 4), with_sinks(14, 4), with_sinks(0, 1)}, 75));
    });
  }
}

TEST(KnownAnswers, NewSinksTakeEffectInAnOldPlan) {
  const Ramp ramp({1}, {3});
  Plan plan(ramp.batch, ramp.cache, 1);
  const Array sink(kFloat32, {1, 1, 64});
  for (const double value : {1.0, 9.0}) {
    fill(sink, {value});
    plan.run(ramp.q, ramp.cache, ramp.out,
             {.sink_keys = sink, .sink_values = sink, .lse = ramp.lse});
    EXPECT_TRUE(ramp.saw({{(3 + value) / 4, 4}}));
  }
}

TEST(KnownAnswers, PaddingRequestsAndRowsGiveTheEmptyResult) {
  const Ramp ramp({1, 1, 1, 1}, {5, 5, 5, 0}, {.padding = 2});
  fill(ramp.q.slice(0, 4, 6), {kNaN});
  for_each_isa([&] {
    ramp.attend();
    EXPECT_TRUE(ramp.saw({{2, 5}, {2, 5}, {2, 5}, {0, 0}, {0, 0}, {0, 0}}));
  });
}

TEST(KnownAnswers, OneTokenChunksAndDraftsShareABatchWithPrefills) {
  const Ramp ramp({1, 3, 5}, {9, 12, 5});
  for_each_isa([&] {
    ramp.attend();
    EXPECT_TRUE(ramp.saw({{4, 9}, {4.5, 10}, {5, 11}, {5.5, 12}}));
    EXPECT_TRUE(ramp.saw({{0, 1}, {0.5, 2}, {1, 3}, {1.5, 4}, {2, 5}}, 4));
  });
}

TEST(KnownAnswers, ADraftSeesItsBranchAtItsDepth) {
  Ramp ramp({4}, {7});  // Keys 3 and 4 are roots; 5 follows 3, and 6 follows 4.
  const Array parents = indices({-1, -1, 0, 1});
  ramp.batch.parents = parents;
  for_each_isa([&] {
    ramp.attend({.window = 3});
    EXPECT_TRUE(ramp.saw({{2, 3}, {7.0 / 3, 3}, {10.0 / 3, 3}, {4, 3}}));
  });
}

TEST(KnownAnswers, QueryHeadsTakeKvHeadsInGroups) {
  const Array k = array_of(kFloat32, {1, 2, 1}, {1});
  const Array v = array_of(kFloat32, {1, 2, 1}, {0, 1});
  const Array q = array_of(kFloat32, {1, 32, 1}, {0});
  const Array out(kFloat32, {1, 32, 1});
  const Array one = indices({1});
  attention(q, KVCache::wrap(k, v, {.layout = Layout::kNHD}), {one, one}, out);
  std::vector<double> expected(16, 0);
  expected.resize(32, 1);
  EXPECT_EQ(elements(out), expected);
}

TEST(KnownAnswers, Int8ScalesApplyOnceBesideNewKeys) {
  const Array half = array_of(kFloat32, {1}, {0.5});
  KVCache cache(1, 16, 1, 64, kInt8, {.key_quantization = {half}, .value_quantization = {half}});
  const Array cached = array_of(kFloat32, {2, 1, 64}, {4});
  const Array fresh = array_of(kFloat32, {1, 1, 64}, {1});
  cache.write(cached, cached, indices({0, 1}));
  const Ramp ramp({1}, {3});
  for_each_isa([&] {
    attention(ramp.q, cache, ramp.batch, ramp.out, {},
              {.new_keys = fresh, .new_values = fresh, .lse = ramp.lse});
    EXPECT_TRUE(ramp.saw({{3, 3}}));
  });
  cache.write(fresh, fresh, indices({2}));
  for_each_isa([&] {
    attention(ramp.q, cache, ramp.batch, ramp.out, {}, {.lse = ramp.lse});
    EXPECT_TRUE(ramp.saw({{3, 3}}));
  });
}

TEST(KnownAnswers, APageBeyond32BitOffsetsActsLikeTheFirst) {
  // Address space only: two pages of it are ever touched.
  constexpr int64_t kFarPage = 131072;
  constexpr int64_t kElements = (kFarPage + 1) * 8 * 16 * 128;
  constexpr int64_t kBytes = 2 * kElements * sizeof(BFloat16);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* first = static_cast<BFloat16*>(memory);
  KVCache cache = KVCache::wrap({first, {kFarPage + 1, 8, 16, 128}},
                                {first + kElements, {kFarPage + 1, 8, 16, 128}});
  Random random(1);
  const Array k = normal_array(kBFloat16, {16, 8, 128}, random);
  const Array v = normal_array(kBFloat16, {16, 8, 128}, random);
  cache.write(k, v, consecutive({16}, kFarPage * 16));
  cache.copy_pages(indices({kFarPage}), indices({0}));
  for (const int64_t q_len : {1, 16}) {
    const Array q = normal_array(kBFloat16, {q_len, 32, 128}, random);
    const Array out(kBFloat16, shape_of(q));
    const auto on_page = [&](int64_t page) {
      attention(q, cache, {indices({q_len}), indices({16}), array_of(kInt32, {1, 1}, {1.0 * page})},
                out);
      return elements(out);
    };
    const Result expected = attend(Tensor(q), Tensor(k), Tensor(v));
    for_each_isa([&] {
      EXPECT_TRUE(on_page(0) == on_page(kFarPage));
      EXPECT_TRUE(is_close(out, {}, expected, epsilon({kBFloat16})));
    });
  }
  munmap(memory, kBytes);
}

TEST(KnownAnswers, PositionsBeyondFloat32sIntegersStayExact) {
  // The last keys of the longest request, all in one page, under a steep ALiBi slope.
  constexpr int64_t kPageSize = 1 << 16;
  const Array page = array_of(kFloat32, {1, 1, kPageSize, 1}, {0, 1, 2, 3, 4, 5, 6, 7});
  const Array table = array_of(kInt32, {1, limits::kMaxLength / kPageSize}, {0});
  const Array slope = array_of(kFloat32, {1}, {1});
  for (const int64_t q_len : {2, 70}) {
    const Array q = array_of(kFloat32, {q_len, 1, 1}, {0});
    const Array out(kFloat32, shape_of(q));
    const Array lse(kFloat32, {q_len, 1});
    const Tensor last(array_of(kFloat32, {80, 1, 1}, {0, 1, 2, 3, 4, 5, 6, 7}));
    const Result expected = attend(Tensor(q), last, last, {.window = 5, .alibi_slopes = {1}});
    for_each_isa([&] {
      attention(q, KVCache::wrap_read_only(page, page),
                {indices({q_len}), indices({limits::kMaxLength}), table}, out, {.window = 5},
                {.alibi_slopes = slope, .lse = lse});
      EXPECT_TRUE(is_close(out, lse, expected, 2e-5));
    });
  }
}

}  // namespace
}  // namespace splitfuse::test
