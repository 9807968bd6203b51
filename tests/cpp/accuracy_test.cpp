// The accuracy promise at the shapes of real models, where the tuned kernels run at full size, on
// the numbers that tempt a kernel to cut corners.

#include <array>
#include <cmath>

#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

void expect_accurate(const Case& drawn) {
  SCOPED_TRACE(describe(drawn.recipe));
  const Result expected = expected_result(drawn);
  for_each_isa([&] {
    drawn.attend();
    EXPECT_TRUE(is_close(drawn.out, drawn.run.lse, expected, drawn.epsilon()));
  });
}

/// A decode, a draft and a chunk, with each pair of types that hosts use.
void for_each_model_case(const std::function<void(Recipe)>& body) {
  const std::vector<std::pair<DType, DType>> types{
      {kFloat32, kFloat32},  {kBFloat16, kBFloat16}, {kFloat16, kFloat16}, {kFloat32, kBFloat16},
      {kFloat16, kBFloat16}, {kBFloat16, kInt8},     {kFloat32, kInt8}};
  for (const auto& [q_type, cache_type] : types) {
    body({.requests = {{1, 700, 1}, {4, 300, 2}, {40, 200, 3}},
          .layer_seed = 77,
          .q_type = q_type,
          .cache_type = cache_type,
          .group = 4,
          .head_dim = 128,
          .value_dim = 128,
          .threads = 2});
  }
}

TEST(Accuracy, EveryCountOfRowsAndOfVectors) {
  // Each has its own way to fill the registers, and the kernels take over from each other.
  constexpr std::array kTypes{kFloat32, kBFloat16, kFloat16, kInt8};
  for (int64_t rows = 1; rows <= 68; ++rows) {
    for (int64_t turn = 0; turn < 4; ++turn) {
      // The first rows meet all sizes, and the others one of them.
      for (int64_t dim = 16; dim <= 176; dim += 16) {
        if (rows > 9 && dim / 16 - 1 != (rows + 3 * turn) % 11) continue;
        const DType type = kTypes.at(turn);
        expect_accurate(Case({.requests = {{1, 150, 1}},
                              .q_type = type == kInt8 ? kBFloat16 : type,
                              .cache_type = type,
                              .group = rows,
                              .head_dim = dim,
                              .value_dim = dim}));
      }
    }
  }
}

TEST(Accuracy, OutlierChannels) {
  for_each_model_case([](Recipe recipe) {
    recipe.numbers = Recipe::Numbers::kOutlierChannels;
    expect_accurate(Case(recipe));
  });
}

TEST(Accuracy, SharplyPeakedScores) {
  for_each_model_case([](Recipe recipe) {
    recipe.numbers = Recipe::Numbers::kPeakedScores;
    expect_accurate(Case(recipe));
  });
}

TEST(Accuracy, ValuesOfVeryDifferentSizes) {
  // A huge value with a tiny weight matters as much as the others, and a tiny one with nearly all
  // the weight, as a first token's is, does not.
  for_each_model_case([](const Recipe& recipe) {
    for (const double score : {-9.0, 9.0}) {
      Case drawn(recipe);
      const Array bias = array_of(kFloat32, {1, 700}, {0});
      set(bias, {0, 5}, score);
      drawn.run.bias = bias;
      for (const int64_t request : {0, 1, 2})
        drawn.overwrite(request, 5, true, score < 0 ? 3e4 : 0);
      expect_accurate(drawn);
    }
  });
}

TEST(Accuracy, ScoresThatRiseOrFallThroughEveryWeightsRange) {
  // Scores are exact integers. Rising, the running maximum moves at each key; falling, the weights
  // pass through the subnormal numbers to zero.
  constexpr int64_t kKeys = 256;
  Random random(1);
  for (const DType dtype : {kFloat32, kBFloat16, kFloat16}) {
    const Array k = array_of(dtype, {kKeys, 1, 32}, {0});
    fill(k.slice(2, 0, 1), elements(consecutive({kKeys})));
    const Array v = normal_array(dtype, {kKeys, 1, 32}, random);
    for (const int64_t q_len : {2, 100}) {
      const Array q = array_of(dtype, {q_len, 2, 32}, {0});
      fill(q.slice(2, 0, 1), {1, -1});
      const Array out(dtype, shape_of(q));
      const Array lse(kFloat32, {q_len, 2});
      const Result expected = attend(Tensor(q), Tensor(k), Tensor(v), {.scale = 1});
      for_each_isa([&] {
        attention(q, KVCache::wrap(k, v, {Layout::kNHD}), {indices({q_len}), indices({kKeys})}, out,
                  {}, {.scale = 1.0F, .lse = lse});
        EXPECT_TRUE(is_close(out, lse, expected, epsilon({dtype}))) << to_string(dtype) << q_len;
      });
    }
  }
}

TEST(Accuracy, ASinkLogitFarAboveEveryScore) {
  Random random(2);
  const Array k = normal_array(kFloat32, {50, 1, 32}, random);
  const Array logits = array_of(kFloat32, {2}, {75, -kInf});
  for (const int64_t q_len : {1, 40}) {
    const Array q = normal_array(kBFloat16, {q_len, 2, 32}, random);
    const Array out(kFloat32, shape_of(q));
    const Array lse(kFloat32, {q_len, 2});
    const Result expected =
        attend(Tensor(q), Tensor(k), Tensor(k), {.sink_logits = elements(logits)});
    for_each_isa([&] {
      attention(q, KVCache::wrap(k, k, {Layout::kNHD}), {indices({q_len}), indices({50})}, out, {},
                {.sink_logits = logits, .lse = lse});
      EXPECT_TRUE(is_close(out, lse, expected, epsilon({kBFloat16}))) << q_len;
    });
  }
}

TEST(Accuracy, LatentAttentionWithItsRotaryPartApart) {
  for (const DType cache_type : {kBFloat16, kInt8}) {
    expect_accurate(Case({.requests = {{1, 600, 1}, {5, 90, 2}},
                          .q_type = kBFloat16,
                          .cache_type = cache_type,
                          .group = 16,
                          .head_dim = 576,
                          .value_dim = 512,
                          .key_rope_dim = 64,
                          .q_rope_dim = 64,
                          .values_in_keys = true}));
  }
}

TEST(Accuracy, NestedSharedPrefixesWithEveryScoreOption) {
  for_each_seed(12, [](uint64_t seed) {
    Random random(seed);
    Recipe recipe{.layer_seed = seed, .group = 2, .head_dim = 32, .value_dim = 32};
    recipe.q_type = recipe.cache_type = random.pick({kFloat32, kBFloat16});
    recipe.share_prefixes = true;
    recipe.alibi = random.one_in(3);
    recipe.tree = random.one_in(3);
    recipe.new_keys = random.one_in(3);
    recipe.mask_axes = random.pick({0, 0, 2});
    recipe.num_sinks = random.pick({0, 3});
    if (random.one_in(4)) recipe.window = 1500;
    for (int request = 0; request < 12; ++request) {
      const int64_t pages = random.pick({0, 40, 80, 80, 80, 120});
      const int64_t q_len = random.pick({1, 1, 1, 3, 20});
      const int64_t kv_len = (request == 0 ? 120 : pages) * 16 + q_len + random.between(0, 40);
      // A seed that every index divides takes its pages from the first request.
      recipe.requests.push_back({.q_len = q_len,
                                 .kv_len = kv_len,
                                 .seed = 27720 * (seed + request),
                                 .shared_pages = pages});
    }
    expect_accurate(Case(recipe));
  });
}

}  // namespace
}  // namespace splitfuse::test
