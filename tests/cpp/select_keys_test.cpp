// The indexer, against its definition in float64.

#include <cmath>
#include <map>
#include <numeric>

#include "support/allocations.hpp"
#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// A case of the property tests, less the options that the indexer does not have.
Recipe draw_indexer(Random& random) {
  const bool any_format = random.one_in(3);
  Recipe recipe = draw_recipe(random, any_format ? 3'000'000 : 8'000'000);
  if (any_format) draw_formats(recipe, Random(random.bits()));
  recipe.group *= recipe.num_kv_heads;
  recipe.num_kv_heads = 1;
  recipe.q_rope_dim = recipe.num_sinks = recipe.mask_axes = recipe.bias_axes = 0;
  recipe.new_keys = false;
  return recipe;
}

/// The indexer's own arrays for a case.
struct Selecting {
  Selecting(const Case& drawn, int64_t count, Random& random) : of(drawn) {
    Shape shape = shape_of(of.q);
    shape.pop_back();
    weights = scattered_array(random.pick({kFloat32, kBFloat16, kFloat16}), shape, random, false);
    fill_normal(weights, random);
    shape.back() = 1;
    shape.push_back(count);
    out = scattered_array(random.pick({kInt32, kInt64}), shape, random);
    scores = scattered_array(kFloat32, shape, random);
  }

  void run() const {
    fill(out, {-7});
    scores.reset();
    select_keys(of.q, of.cache(), of.batch, weights, out, {of.plan.causal, of.plan.window, scores});
  }

  const Case& of;
  Array weights;
  Array out;
  Array scores;
};

/// A key that was left out may beat one that was taken only by their rounding.
void expect_best(const std::map<int64_t, IndexScore>& visible, const double* keys,
                 const double* scores, int64_t count) {
  constexpr double kEpsilon = 2e-5;
  const int64_t taken = std::min(count, std::ssize(visible));
  double bar = kInf;
  std::map<int64_t, IndexScore> rest = visible;
  for (int64_t at = 0; at < taken; ++at) {
    const auto key = static_cast<int64_t>(keys[at]);
    ASSERT_TRUE(at == 0 || keys[at - 1] < keys[at]) << "not ascending at " << at;
    ASSERT_EQ(rest.erase(key), 1) << "key " << key << " is not visible";
    const auto [score, size] = visible.at(key);
    ASSERT_NEAR(scores[at], score, kEpsilon * size) << "key " << key;
    bar = std::min(bar, scores[at]);
  }
  for (int64_t at = taken; at < count; ++at) ASSERT_TRUE(keys[at] == -1 && scores[at] == -kInf);
  for (const auto& [key, left_out] : rest) {
    ASSERT_LE(left_out.score, bar + kEpsilon * left_out.size) << "key " << key << " is better";
  }
}

TEST(SelectKeys, PicksTheBestVisibleKeysOnAnyCacheAndThreads) {
  for_each_seed(200, [](uint64_t seed) {
    Random random(seed, {3});
    const Recipe recipe = draw_indexer(random);
    const int64_t count = random.between(1, random.pick({3, 40, 700}));
    SCOPED_TRACE(describe(recipe) + " count=" + std::to_string(count));
    const Case drawn(recipe);
    const Selecting selecting(drawn, count, random);
    const auto expected = expected_index_scores(drawn, selecting.weights);
    for_each_isa([&] {
      const ScopedThreads threads(1);
      selecting.run();
      const std::vector<double> keys = elements(selecting.out);
      const std::vector<double> scores = elements(selecting.scores);
      for (int64_t row = 0; row < std::ssize(expected); ++row) {
        SCOPED_TRACE("row " + std::to_string(row));
        ASSERT_NO_FATAL_FAILURE(
            expect_best(expected[row], &keys[row * count], &scores[row * count], count));
      }
      EXPECT_TRUE(selecting.out.gaps_untouched() && selecting.scores.gaps_untouched());
      set_num_threads(random.pick({2, 3, 7}));
      selecting.run();
      EXPECT_TRUE(elements(selecting.out) == keys && elements(selecting.scores) == scores);
    });
  });
}

/// One request whose keys score as given, for any token: q and the weight are 1.
struct Scored {
  Scored(const std::vector<double>& numbers, int64_t q_len = 1)
      : keys(array_of(kFloat32, {1, std::ssize(numbers), 1}, numbers)),
        q_lens(indices({q_len})),
        kv_lens(indices({std::ssize(numbers)})),
        q(array_of(kFloat32, {q_len, 1, 1}, {1})),
        weights(array_of(kFloat32, {q_len, 1}, {1})) {}

  void select(const View& out, const SelectOptions& options = {}) const {
    select_keys(q, cache, {q_lens, kv_lens}, weights, out, options);
  }
  [[nodiscard]] std::vector<double> best(int64_t count) const {
    const Array out(kInt32, {q.shape[0], 1, count});
    select(out);
    return elements(out);
  }

  Array keys, q_lens, kv_lens, q, weights;
  KVCache cache = KVCache::wrap(keys, keys);
};

using Keys = std::vector<double>;

TEST(SelectKeys, TiesGoToTheLowerPositionAcrossSplits) {
  std::vector<double> numbers(3'200'000, -1);  // Long enough for two threads.
  for (const int key : {3'100'000, 5, 1'700'000}) numbers[key] = 2;
  for (const int key : {3'199'999, 900'000, 2'000'000}) numbers[key] = 1;
  const Scored scored(numbers);
  const ScopedThreads threads(2);
  for_each_isa([&] {
    EXPECT_EQ(scored.best(2), (Keys{5, 1'700'000}));
    EXPECT_EQ(scored.best(4), (Keys{5, 900'000, 1'700'000, 3'100'000}));
    EXPECT_EQ(scored.best(8), (Keys{0, 1, 5, 900'000, 1'700'000, 2'000'000, 3'100'000, 3'199'999}));
  });
}

TEST(SelectKeys, RisingAndFallingScoresLoseNothing) {
  std::vector<double> numbers(5000);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Scored scored(numbers);
  for_each_isa([&] {
    fill(scored.weights, {1});
    EXPECT_EQ(scored.best(300), Keys(numbers.end() - 300, numbers.end()));
    fill(scored.weights, {-1});
    EXPECT_EQ(scored.best(300), Keys(numbers.begin(), numbers.begin() + 300));
  });
}

TEST(SelectKeys, NaNRanksFirstForTheTokensThatSeeIt) {
  const Scored scored({3, 1, 2, -kNaN}, 3);
  for_each_isa([&] {
    EXPECT_EQ(scored.best(1), (Keys{0, 0, 3}));
    EXPECT_EQ(scored.best(3), (Keys{0, 1, -1, 0, 1, 2, 0, 2, 3}));
  });
}

TEST(SelectKeys, BadInputIsRefusedBeforeAnythingIsWritten) {
  Scored scored({1, 2, 3}, 2);
  const Array out = array_of(kInt32, {2, 1, 4}, {-7});
  const auto select = [&](const View& target, const View& scores = {}) {
    return [=, &scored] { scored.select(target, {.scores = scores}); };
  };
  EXPECT_TRUE(refuses(select(Array(kInt32, {2, 4})), {"out", "[2, 4]"}));
  EXPECT_TRUE(refuses(select(Array(kInt32, {2, 2, 4})), {"out", "[2, 2, 4]"}));
  EXPECT_TRUE(refuses(select(Array(kInt32, {2, 1, 0})), {"count", "0"}));
  EXPECT_TRUE(refuses<TypeError>(select(Array(kFloat32, {2, 1, 4})), {"out", "int32"}));
  EXPECT_TRUE(refuses(select(out, Array(kFloat32, {2, 1, 3})), {"scores", "[2, 1, 3]"}));
  EXPECT_TRUE(refuses(select(out, {out.data, kFloat32, {2, 1, 4}}), {"scores", "out"}));
  EXPECT_TRUE(refuses(select({scored.q.data, kInt32, {2, 1, 1}}), {"out", "q"}));
  scored.weights = Array(kFloat32, {2, 3});
  EXPECT_TRUE(refuses(select(out), {"weights", "[2, 3]"}));
  scored.cache = KVCache(1, 4, 2, 1, kFloat32);
  EXPECT_TRUE(refuses(select(out), {"num_kv_heads 2", "must have 1"}));
  EXPECT_EQ(elements(out), Keys(8, -7));
}

TEST(SelectKeys, MemoryFollowsTheCountAndIsKept) {
  constexpr int64_t kTokens = 256;
  constexpr int64_t kKeys = 20'000;
  const ScopedThreads threads(2);
  const Scored scored(std::vector<double>(kKeys, 1), kTokens);
  const Array out(kInt32, {kTokens, 1, 16});
  const Allocations before = allocations();
  scored.select(out);
  const Allocations after = allocations();
  EXPECT_LT(after.bytes - before.bytes, kTokens * kKeys / 8);
  scored.select(out);
  EXPECT_EQ(allocations().count, after.count);
}

}  // namespace
}  // namespace splitfuse::test
