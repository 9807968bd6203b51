// The three promises (accuracy, hidden keys, invariance) on cases with every option drawn at once.

#include <cmath>

#include "on_gpu.hpp"

namespace splitfuse::test {
namespace {

using Rows = std::vector<std::vector<uint64_t>>;

TEST(Property, EveryOptionMeetsTheAccuracyPromise) {
  for_each_seed(150, [](uint64_t seed) {
    Random random(seed);
    const Recipe recipe = draw_gpu_recipe(random);
    SCOPED_TRACE(describe(recipe));
    const GpuCase drawn(recipe, recipe.strided);
    EXPECT_TRUE(drawn.attend_on_gpu()) << "a gap was written";
    EXPECT_TRUE(is_close(drawn.out, drawn.run.lse, expected_result(drawn), drawn.epsilon()));
  });
}

TEST(Property, HiddenKeysChangeNoBitAndSeenOnesAreNotLost) {
  int64_t rows_of_both_kinds = 0;
  for_each_seed(60, [&](uint64_t seed) {
    Random random(seed, {1});
    const Recipe recipe = draw_gpu_recipe(random);
    const bool in_values = !random.one_in(3);
    // A tensor core aligns its products to the largest, so even 0 times this might show.
    const double huge = recipe.cache_type == DType::kFloat16 ? 6e4 : 3e38;
    const double number = random.pick({kNaN, kNaN, kInf, -kInf, huge, -huge});
    SCOPED_TRACE(describe(recipe) + (in_values ? " values=" : " keys=") + std::to_string(number));
    const GpuCase drawn(recipe);
    drawn.attend_on_gpu();
    const Rows before = drawn.row_bits();

    // The newest keys, which causality hides, or those at the far end of a window.
    const auto spoil = [&](double with) {
      for (int64_t index = 0; index < std::ssize(recipe.requests); ++index) {
        const Recipe::Request& request = recipe.requests[index];
        Random choice(seed, {index});
        const int64_t reach = recipe.window.size().value_or(recipe.window.left().value_or(0));
        const int64_t first =
            request.kv_len - choice.between(0, request.q_len) - (choice.one_in(2) ? reach : 0);
        const int64_t end = std::min(request.kv_len, first + choice.pick({1, 3, 1000}));
        for (int64_t place = std::max<int64_t>(first, 0); place < end; ++place) {
          drawn.overwrite(index, place, in_values, with);
        }
      }
    };
    spoil(kNaN);
    const Tensor with_nan = expected_result(drawn).out;
    spoil(number);
    drawn.attend_on_gpu();
    const Rows after = drawn.row_bits();
    const Tensor out(drawn.out);
    // An infinite key can give a score of -inf, or be capped.
    const bool must_show = std::isnan(number) || (std::isinf(number) && in_values);
    int64_t seeing = 0;
    for (int64_t row = 0; row < std::ssize(before); ++row) {
      if (!std::isnan(*with_nan.row(0, row))) {
        ASSERT_TRUE(before[row] == after[row]) << "row " << row << " sees none, yet changed";
      } else if (++seeing; must_show) {
        ASSERT_TRUE(std::none_of(out.row(0, row), out.row(0, row + 1),
                                 [](double channel) { return std::isfinite(channel); }))
            << "row " << row << " sees one";
      }
    }
    rows_of_both_kinds += std::min(seeing, std::ssize(before) - seeing);
  });
  if (scaled(60) >= 60 && std::getenv("SPLITFUSE_TEST_SEEDS") == nullptr) {
    EXPECT_GT(rows_of_both_kinds, 1000);
  }
}

Rows rows_of(const Case& from, int64_t request) {
  const Rows all = from.row_bits();
  const auto first = all.begin() + from.first_row(request);
  return {first, first + from.recipe.requests[request].q_len * from.num_q_heads()};
}

TEST(Property, ResultsDependOnNeitherBatchNorPagesNorCapacity) {
  for_each_seed(50, [](uint64_t seed) {
    Random random(seed, {2});
    Recipe recipe = draw_gpu_recipe(random);
    if (recipe.requests.empty()) return;
    for (Recipe::Request& request : recipe.requests) request.shared_pages = 0;
    // `Case` picks gentler slopes for a batch with such a request.
    recipe.alibi &=
        std::ranges::all_of(recipe.requests, [](auto r) { return r.q_len <= r.kv_len; });
    recipe.float32_out = true;  // It shows the last bits.
    const int64_t chosen = random.between(0, std::ssize(recipe.requests) - 1);
    SCOPED_TRACE(describe(recipe) + " request " + std::to_string(chosen));
    const GpuCase in_batch(recipe);
    in_batch.attend_on_gpu();

    recipe.requests = {recipe.requests[chosen]};
    recipe.placement_seed += 1;
    recipe.padding = 0;
    recipe.capacity = !recipe.capacity;
    const GpuCase alone(recipe, true);
    alone.attend_on_gpu();
    EXPECT_TRUE(rows_of(alone, 0) == rows_of(in_batch, chosen));
  });
}

TEST(Property, ALongDecodeHasTheSameBitsAmongManyOthers) {
  Recipe recipe{.requests = {{.q_len = 1, .kv_len = 2000, .seed = 1}},
                .q_type = DType::kBFloat16,
                .cache_type = DType::kBFloat16,
                .float32_out = true};
  const GpuCase alone(recipe);
  alone.attend_on_gpu();
  recipe.requests.resize(300, {.q_len = 1, .kv_len = 2});
  const GpuCase in_batch(recipe);
  in_batch.attend_on_gpu();
  EXPECT_TRUE(rows_of(alone, 0) == rows_of(in_batch, 0));
}

}  // namespace
}  // namespace splitfuse::test
