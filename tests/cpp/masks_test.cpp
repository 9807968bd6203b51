// Masks and biases with structure, whose hidden tiles are skipped and whose plain ones are not
// read.

#include <cmath>

#include "support/case.hpp"
#include "support/harness.hpp"
#include "support/ramp.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// A band that moves with the query and the head, with holes of whole tiles and of single keys.
Array structured(DType dtype, int64_t tokens, int64_t heads, int64_t keys, Random& random) {
  Array array(dtype, {tokens, heads, keys});
  const int64_t first = random.between(0, keys / 2);
  const int64_t width = random.between(0, keys);
  const auto slide = random.pick<int64_t>({0, 1, 5});
  const auto hole = random.pick<int64_t>({keys + 1, keys + 1, 300, 130, 7});
  const int64_t nonzero = random.one_in(2) ? -1 : random.between(0, keys);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t begin = first + token * slide + head * 40;
      for (int64_t key = 0; key < keys; ++key) {
        const bool shows = key >= begin && key < begin + width && key / hole % 2 == 0;
        const double bias = key == nonzero ? 1.5 : (key % 2 == 0 ? 0.0 : -0.0);
        set(array, {token, head, key}, dtype == kBool ? (shows ? 1 : 0) : (shows ? bias : -kInf));
      }
    }
  }
  return array;
}

TEST(Masks, WithAnyStructureAndOptionAreRightAndHideTheirKeys) {
  for_each_seed(150, [](uint64_t seed) {
    Random random(seed, {7});
    Recipe recipe = draw_recipe(random, 12'000'000);
    recipe.mask_axes = recipe.bias_axes = 2;  // Replaced below.
    recipe.storage =
        recipe.storage == Recipe::Storage::kOwned ? Recipe::Storage::kWrapped : recipe.storage;
    recipe.scales = Recipe::Scales::kDynamic;
    SCOPED_TRACE(describe(recipe));
    const ScopedThreads threads(recipe.threads);
    Case step(recipe);
    const auto draw = [&](DType dtype) {
      return structured(dtype, step.batch.num_tokens(), random.one_in(4) ? step.num_q_heads() : 1,
                        step.run.bias.shape[1], random);
    };
    const int64_t kinds = random.between(1, 3);
    const Array mask = kinds % 2 == 1 ? draw(kBool) : Array();
    const Array bias = kinds >= 2 ? draw(random.pick({kFloat32, kBFloat16, kFloat16})) : Array();
    const Array scales = array_of(kFloat32, {step.num_q_heads()}, {0.5, -2, 0});
    step.run.mask = mask;
    step.run.bias = bias;
    if (bias && random.one_in(2)) step.run.bias_scales = scales;

    const Result expected = expected_result(step);
    std::vector<std::vector<std::vector<uint64_t>>> clean;
    for_each_isa([&] {
      step.attend();
      EXPECT_TRUE(is_close(step.out, step.run.lse, expected, step.epsilon()));
      clean.push_back(step.row_bits());
    });

    for (int64_t request = 0; request < std::ssize(recipe.requests); ++request) {
      const int64_t length = recipe.requests[request].kv_len;
      if (length == 0) continue;
      step.overwrite(request, random.between(0, length - 1), !recipe.values_in_keys, kNaN);
    }
    const Tensor spoilt = expected_result(step).out;
    set_num_threads(recipe.threads + 3);
    auto before = clean.begin();
    for_each_isa([&] {
      step.attend();
      const auto after = step.row_bits();
      const Tensor out(step.out);
      for (int64_t row = 0; row < std::ssize(after); ++row) {
        ASSERT_TRUE(std::isnan(*spoilt.row(0, row)) ? std::isnan(*out.row(0, row))
                                                    : after[row] == (*before)[row])
            << "row " << row;
      }
      ++before;
    });
  });
}

TEST(Masks, ThatSayWhatPositionsWouldReadAndGiveTheSame) {
  const Ramp ramp({70}, {5000});
  const Array bias(kFloat16, {70, 5000});
  for (int64_t token = 0; token < 70; ++token) {
    for (int64_t key = 0; key < 5000; ++key) {
      set(bias, {token, key}, key <= 4930 + token && key > 4930 + token - 300 ? 0 : -kInf);
    }
  }
  for_each_isa([&] {
    reset_stats();
    ramp.attend({.window = 300});
    const std::vector<std::byte> by_position = ramp.out.snapshot();
    const int64_t bytes = stats().begin()->second.bytes_read;
    ramp.attend({.causal = false}, {.bias = bias});
    EXPECT_TRUE(ramp.out.snapshot() == by_position);
    EXPECT_EQ(stats().begin()->second.bytes_read, 2 * bytes);
  });
}

TEST(Masks, CheckFindsWhatRunWouldAndWritesNothing) {
  const Ramp ramp({1}, {20});
  const Plan plan(ramp.batch, ramp.cache, 1);
  const Array scales = array_of(kFloat32, {1}, {1});
  const std::vector<std::byte> blank = ramp.out.snapshot();
  plan.check(ramp.q, ramp.cache, ramp.out);
  EXPECT_TRUE(refuses([&] { plan.check(ramp.q, ramp.cache, ramp.out, {.bias_scales = scales}); },
                      {"bias_scales", "no bias"}));
  EXPECT_TRUE(ramp.out.snapshot() == blank);
}

}  // namespace
}  // namespace splitfuse::test
