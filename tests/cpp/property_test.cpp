// The three promises (accuracy, hidden keys, invariance) on cases with every option drawn at once.

#include <array>
#include <cmath>

#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using Rows = std::vector<std::vector<uint64_t>>;

/// Whether caches are plain arrays or of any format, or either with an option that changes the
/// work. Plain decodes have a kernel of their own, which a free draw seldom reaches.
enum class Drawn : uint8_t {
  kPlainArrays,
  kPlainDecodes,
  kAnyFormat,
  kSelectedKeys,
  kInt8Products,
  kSkippedKeys
};

/// What docs/sparse.md states for every row, on normal numbers.
constexpr double kApproximationBound = 0.05;

class Property : public ::testing::TestWithParam<Drawn> {
 protected:
  static Recipe draw(Random& random, int64_t budget) {
    const bool any_format =
        GetParam() > Drawn::kAnyFormat ? random.one_in(4) : GetParam() == Drawn::kAnyFormat;
    Recipe recipe = draw_recipe(random, any_format ? budget / 3 : budget);
    if (any_format) draw_formats(recipe, Random(random.bits()));
    if (GetParam() == Drawn::kPlainDecodes) draw_plain_decodes(recipe, Random(random.bits()));
    if (GetParam() == Drawn::kSelectedKeys) draw_selection(recipe, Random(random.bits()));
    if (GetParam() == Drawn::kInt8Products) draw_int8_products(recipe, Random(random.bits()));
    if (GetParam() == Drawn::kSkippedKeys) draw_skipping(recipe, Random(random.bits()));
    return recipe;
  }

  static bool is_approximate() { return GetParam() >= Drawn::kInt8Products; }
  /// The cases of an approximation are larger, and fewer.
  static int64_t cases(int64_t count) {
    return count / (is_approximate() ? 6 : GetParam() == Drawn::kPlainArrays ? 1 : 2);
  }

  void SetUp() override { reset_stats(); }
  void TearDown() override {
    if (!is_approximate() || scaled(100) < 100) return;
    const bool has_int8 = std::ranges::any_of(tested_isas(), has_int8_products);
    if (GetParam() == Drawn::kInt8Products && !has_int8) return;
    EXPECT_GT(stats()[GetParam() == Drawn::kSkippedKeys ? "sketch" : "int8_matrix"].calls, 10)
        << "too few cases were approximated";
  }
};

std::string name_of(const ::testing::TestParamInfo<Drawn>& test) {
  return std::array{"PlainArrays",  "PlainDecodes", "AnyFormat",
                    "SelectedKeys", "Int8Products", "SkippedKeys"}[test.index];
}

INSTANTIATE_TEST_SUITE_P(, Property,
                         ::testing::Values(Drawn::kPlainArrays, Drawn::kPlainDecodes,
                                           Drawn::kAnyFormat, Drawn::kSelectedKeys,
                                           Drawn::kInt8Products, Drawn::kSkippedKeys),
                         name_of);

TEST_P(Property, EveryOptionMeetsTheAccuracyPromise) {
  for_each_seed(cases(400), [](uint64_t seed) {
    Random random(seed);
    const Recipe recipe = draw(random, seed % 8 == 7 ? 60'000'000 : 12'000'000);
    SCOPED_TRACE(describe(recipe));
    const ScopedThreads threads(recipe.threads);
    std::optional<Case> drawn;
    ASSERT_NO_THROW(drawn.emplace(recipe));
    const Result expected = expected_result(*drawn);
    const double epsilon = is_approximate() ? kApproximationBound : drawn->epsilon();
    for_each_isa([&] {
      drawn->attend();
      EXPECT_TRUE(is_close(drawn->out, drawn->run.lse, expected, epsilon));
      if (!recipe.strided) return;
      EXPECT_TRUE(drawn->out_array.gaps_untouched() && drawn->lse_array.gaps_untouched());
    });
  });
}

/// Keys to spoil in one request: its newest, its oldest, or any few.
std::vector<int64_t> draw_places(const Recipe::Request& request, Random& random) {
  std::vector<int64_t> places;
  const int64_t pattern = random.between(0, 3);
  const int64_t newest = request.kv_len - random.between(1, std::max<int64_t>(1, request.q_len));
  const int64_t oldest = random.between(0, request.kv_len);
  for (int64_t place = 0; place < request.kv_len; ++place) {
    const bool chosen = pattern == 0   ? place >= newest
                        : pattern == 1 ? place == newest
                        : pattern == 2 ? place <= oldest && oldest - place < 3
                                       : random.one_in(request.kv_len / 2 + 1);
    if (chosen) places.push_back(place);
  }
  return places;
}

TEST_P(Property, HiddenKeysChangeNoBitAndSeenOnesAreNotLost) {
  int64_t rows_of_both_kinds = 0;
  for_each_seed(cases(120), [&](uint64_t seed) {
    Random random(seed, {1});
    Recipe recipe = draw(random, 6'000'000);
    if (recipe.storage == Recipe::Storage::kOwned && !recipe.formats)
      recipe.storage = Recipe::Storage::kWrapped;
    recipe.scales = Recipe::Scales::kDynamic;  // Static ones cannot stand for NaN.
    const bool in_values = random.one_in(2) && !recipe.values_in_keys;
    const double number = random.pick({kNaN, kNaN, kInf, -kInf, 6e4});
    SCOPED_TRACE(describe(recipe) + (in_values ? " values=" : " keys=") + std::to_string(number));
    const ScopedThreads threads(recipe.threads);
    const Case clean(recipe);
    const Case spoilt(recipe);
    const auto spoil = [&](double with) {
      for (int64_t request = 0; request < std::ssize(recipe.requests); ++request) {
        Random choice(seed, {request});
        for (const int64_t place : draw_places(recipe.requests[request], choice)) {
          spoilt.overwrite(request, place, in_values, with);
        }
      }
    };
    spoil(kNaN);
    const Tensor with_nan = expected_result(spoilt).out;
    spoil(number);
    // An infinite key can give a score of -inf, or be capped. fp8 saturates.
    const bool saturates = recipe.formats && recipe.formats->values.is_float8();
    const bool may_be_skipped = in_values && recipe.skip_mass != 0;
    const bool must_show =
        !may_be_skipped && (std::isnan(number) || (std::isinf(number) && in_values && !saturates));

    for_each_isa([&] {
      clean.attend();
      spoilt.attend();
      const Rows before = clean.row_bits();
      const Rows after = spoilt.row_bits();
      const Tensor out(spoilt.out);
      int64_t seeing = 0;
      for (int64_t row = 0; row < std::ssize(before); ++row) {
        if (!std::isnan(*with_nan.row(0, row))) {
          ASSERT_TRUE(before[row] == after[row]) << "row " << row << " sees none, yet changed";
        } else if (++seeing; must_show) {
          ASSERT_FALSE(std::isfinite(*out.row(0, row))) << "row " << row << " sees one";
        }
      }
      rows_of_both_kinds += std::min(seeing, std::ssize(before) - seeing);
    });
  });
  if (scaled(120) >= 120 && std::getenv("SPLITFUSE_TEST_SEEDS") == nullptr &&
      GetParam() != Drawn::kSkippedKeys) {
    const int64_t least = GetParam() == Drawn::kPlainDecodes ? 30 : 500;  // They have few rows.
    EXPECT_GT(rows_of_both_kinds, least * std::ssize(tested_isas()));
  }
}

Rows rows_of(const Case& from, int64_t request) {
  const Rows all = from.row_bits();
  const auto first = all.begin() + from.first_row(request);
  return {first, first + from.recipe.requests[request].q_len * from.num_q_heads()};
}

TEST_P(Property, ResultsDependOnNeitherBatchNorPagesNorThreads) {
  for_each_seed(cases(120), [](uint64_t seed) {
    Random random(seed, {2});
    Recipe recipe = draw(random, 20'000'000);
    if (recipe.requests.empty()) return;
    recipe.share_prefixes = false;
    for (Recipe::Request& request : recipe.requests) request.shared_pages = 0;
    // `Case` picks gentler slopes for a batch with such a request.
    recipe.alibi &=
        std::ranges::all_of(recipe.requests, [](auto r) { return r.q_len <= r.kv_len; });
    const int64_t chosen = random.between(0, std::ssize(recipe.requests) - 1);
    SCOPED_TRACE(describe(recipe) + " request " + std::to_string(chosen));
    const Case in_batch(recipe);

    recipe.requests = {recipe.requests[chosen]};
    recipe.placement_seed += 1;
    recipe.padding = 0;
    recipe.capacity = !recipe.capacity;
    const Case alone(recipe);

    for_each_isa([&] {
      const ScopedThreads threads(1);
      in_batch.attend();
      const Rows on_one_thread = in_batch.row_bits();
      alone.attend();
      EXPECT_TRUE(rows_of(alone, 0) == rows_of(in_batch, chosen)) << "alone, on other pages";
      set_num_threads(random.pick({2, 3, 7}));
      in_batch.attend();
      EXPECT_TRUE(in_batch.row_bits() == on_one_thread) << "on " << num_threads() << " threads";
    });
  });
}

}  // namespace
}  // namespace splitfuse::test
