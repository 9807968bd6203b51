// Block formats, and keys and values in different formats.

#include <array>
#include <cmath>

#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

constexpr std::array<std::string_view, 8> kFormats{"q8_0",    "q4_0",     "q8_0",    "q4_0",
                                                   "float32", "bfloat16", "float16", "int8"};

double epsilon_of(std::string_view format) {
  return epsilon({format.starts_with('q') ? kInt8 : parse_dtype(format)});
}

/// Moves the case's float32 keys and values into a cache, and leaves it those that were stored.
KVCache stored_as(const Case& step, std::string_view keys, std::string_view values) {
  KVCache plain = step.cache();
  const auto [pages, page_size, heads, head_dim, value_dim, packed] = plain.geometry();
  const bool shared = step.recipe.values_in_keys;
  KVCache cache(pages, page_size, heads, head_dim, keys,
                {.value_dim = value_dim, .values_in_keys = shared, .value_dtype = values});
  const Array slots = consecutive({pages * page_size});
  const Array k(kFloat32, {pages * page_size, heads, head_dim});
  const Array v = shared ? Array() : Array(kFloat32, {pages * page_size, heads, value_dim});
  plain.read(slots, k, v);
  cache.write(k, v, slots);
  cache.read(slots, k, v);
  plain.write(k, v, slots);
  return cache;
}

TEST(Formats, AnyPairMeetsThePromisesWithEveryOption) {
  for_each_seed(160, [](uint64_t seed) {
    Random random(seed, {8});
    Recipe recipe = draw_recipe(random, 5'000'000);
    recipe.storage = Recipe::Storage::kWrapped;
    recipe.cache_type = kFloat32;
    recipe.strided = false;
    recipe.key_rope_dim = 0;
    recipe.head_dim = (recipe.head_dim + 31) / 32 * 32;
    recipe.value_dim = (recipe.value_dim + 31) / 32 * 32;
    const std::string_view keys = kFormats.at(seed % 8);
    const std::string_view values = recipe.values_in_keys ? keys : kFormats.at(seed / 8 % 8);
    SCOPED_TRACE(describe(recipe) + " " + std::string(keys) + " " + std::string(values));
    const Case step(recipe);
    if (step.cache().geometry().num_pages == 0) return;
    const KVCache cache = stored_as(step, keys, values);
    const Result expected = expected_result(step);
    const double allowed = std::max({step.epsilon(), epsilon_of(keys), epsilon_of(values)});
    for_each_isa([&] {
      const auto on_threads = [&](int count) {
        const ScopedThreads threads(count);
        attention(step.q, cache, step.batch, step.out, step.plan, step.run);
        return step.row_bits();
      };
      EXPECT_TRUE(on_threads(1) == on_threads(3));
      EXPECT_TRUE(is_close(step.out, step.run.lse, expected, allowed));
    });
  });
}

TEST(Formats, BlocksHoldGgmlsBytes) {
  const Array keys(kInt8, {1, 1, 34});
  const Array values(kInt8, {1, 1, 18});
  KVCache cache = KVCache::wrap(keys, values, {.dtype = "q8_0", .value_dtype = "q4_0"});
  const Array k = array_of(kFloat32, {1, 1, 32}, {-254, 1.2, -1.2, 3.8});
  const Array v = array_of(kFloat32, {1, 1, 32}, {0});
  fill(v.slice(2, 0, 3), {16, -15.9, 3.2});
  set(v, {0, 0, 17}, -4.9);
  cache.write(k, v, indices({0}));
  // The scales are 2 and -2: 0x4000 and 0xC000.
  EXPECT_EQ(elements(keys.slice(2, 0, 6)), (std::vector<double>{0, 0x40, -127, 1, -1, 2}));
  EXPECT_EQ(elements(values.slice(2, 0, 6)),
            (std::vector<double>{0, 0xC0 - 256, 0x80 - 256, 0xAF - 256, 0x86 - 256, 0x88 - 256}));
  cache.read(indices({0}), k, v);
  EXPECT_EQ(elements(k.slice(2, 0, 4)), (std::vector<double>{-254, 2, -2, 4}));
  EXPECT_EQ(elements(v.slice(2, 0, 3)), (std::vector<double>{16, -14, 4}));
  EXPECT_EQ(get(v, {0, 0, 17}), -4);
}

TEST(Formats, ABlockOfZerosHasNoScaleToDivideByAndNaNShows) {
  for (const std::string_view format : {"q8_0", "q4_0"}) {
    KVCache cache(1, 32, 1, 32, format);
    const Array zeros = array_of(kFloat32, {32, 1, 32}, {0});
    const Array v = array_of(kFloat32, {32, 1, 32}, {0});
    fill(v.slice(0, 16, 32), {127});
    const Array out(kFloat32, {1, 1, 32});
    for_each_isa([&] {
      for (const double last : {127.0, kNaN, kInf}) {
        set(v, {31, 0, 5}, last);
        cache.write(zeros, v, consecutive({32}));
        attention(zeros.slice(0, 0, 1), cache, {indices({1}), indices({32})}, out);
        EXPECT_TRUE(last == 127 ? get(out, {0, 0, 5}) == 63.5 : std::isnan(get(out, {0, 0, 5})));
      }
    });
  }
}

TEST(Formats, RowsMustBeWholeBlocksOfAKnownFormat) {
  const Array bytes(kInt8, {4, 1, 35});
  const Array floats(kFloat32, {4, 1, 34});
  EXPECT_TRUE(refuses([] { KVCache(1, 1, 1, 80, "q8_0"); }, {"head_dim", "80", "32", "q8_0"}));
  EXPECT_TRUE(refuses([] { KVCache(1, 1, 1, 64, "q5_1"); }, {"dtype", "q5_1", "q4_0"}));
  EXPECT_TRUE(
      refuses([&] { KVCache::wrap(bytes, bytes, {.dtype = "q8_0"}); }, {"keys", "34 bytes"}));
  EXPECT_TRUE(refuses([&] { KVCache::wrap(floats, floats, {.dtype = "q8_0"}); }, {"keys", "int8"}));
  EXPECT_TRUE(
      refuses([] { KVCache(1, 1, 1, 64, "q8_0", {.values_in_keys = true, .value_dtype = "q4_0"}); },
              {"value_dtype", "values_in_keys"}));
}

}  // namespace
}  // namespace splitfuse::test
