// The kernels pick faster ways by what they see of a call. Those must all give the same bits.

#include "support/case.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

/// Only x86 has a target that asks where its keys are.
void evict([[maybe_unused]] const Case& from) {
#ifdef __x86_64__
  for (const Array& array : from.arrays()) {
    for (size_t at = 0; at < array.memory().size(); at += 64)
      __builtin_ia32_clflush(&array.memory()[at]);
  }
  __builtin_ia32_mfence();
#endif
}

Recipe draw_long_decode(Random& random) {
  using enum DType;
  Recipe recipe;
  recipe.cache_type = recipe.q_type = random.pick({kFloat32, kBFloat16, kFloat16});
  recipe.float32_out = true;
  recipe.num_kv_heads = random.pick({1, 2, 2, 3, 3, 4, 5, 8, 11});
  recipe.group = random.pick({1, 1, 2, 3, 4, 4, 5, 6, 7, 8});
  recipe.head_dim = 16 * random.between(2, recipe.num_kv_heads > 3 ? 8 : 17);
  recipe.value_dim = random.one_in(3) ? 16 * random.between(2, 11) : recipe.head_dim;
  if (random.one_in(6)) recipe.value_dim += 8;  // Whole vectors on AVX2, but not whole lines.
  recipe.page_size = random.pick({16, 16, 128, 5, 48});
  recipe.kv_offsets = random.one_in(3);
  recipe.requests = {{.q_len = random.between(1, 8 / recipe.group),
                      .kv_len = random.between(270, recipe.num_kv_heads > 1 ? 700 : 2500),
                      .seed = random.bits(),
                      .kv_offset = random.one_in(4) ? 16 : random.between(0, 20)}};
  return recipe;
}

TEST(SameBits, ForCachedKeysAndThoseInMemoryInEitherLayout) {
  const ScopedThreads threads(1);  // So that a work item has all the heads.
  for_each_seed(90, [](uint64_t seed) {
    Random random(seed);
    Recipe recipe = draw_long_decode(random);
    SCOPED_TRACE(describe(recipe));
    const Case heads_first(recipe);
    recipe.layout = Layout::kNHD;
    const Case tokens_first(recipe);
    const Result expected = expected_result(heads_first);
    for_each_isa([&] {
      evict(heads_first);
      heads_first.attend();
      EXPECT_TRUE(is_close(heads_first.out, heads_first.run.lse, expected, heads_first.epsilon()));
      const auto from_memory = heads_first.row_bits();
      evict(tokens_first);
      for (const Case* each :
           {&heads_first, &heads_first, &tokens_first, &tokens_first, &tokens_first}) {
        each->attend();
        EXPECT_TRUE(each->row_bits() == from_memory) << "tokens first: " << (each == &tokens_first);
      }
    });
  });
}

TEST(SameBits, WithAndWithoutTheLse) {
  for_each_seed(60, [](uint64_t seed) {
    using enum DType;
    Random random(seed);
    Recipe recipe;
    recipe.cache_type = recipe.q_type = random.pick({kFloat32, kBFloat16, kFloat16});
    recipe.num_kv_heads = random.between(1, 2);
    recipe.group = random.pick({1, 3, 4});
    recipe.head_dim = recipe.value_dim = random.pick({32, 64, 80, 96});
    recipe.strided = random.one_in(2);
    recipe.four_axes = random.one_in(2);
    for (int request = 0; request < 2; ++request) {  // Some rows see no key.
      recipe.requests.push_back({.q_len = random.between(1, 260 / recipe.group),
                                 .kv_len = random.between(30, 150),
                                 .seed = random.bits()});
    }
    SCOPED_TRACE(describe(recipe));
    Case drawn(recipe);
    const View lse = drawn.run.lse;
    for_each_isa([&] {
      drawn.run.lse = lse;
      drawn.attend();
      const std::vector<std::byte> with_lse = drawn.out_array.snapshot();
      drawn.run.lse = {};
      drawn.attend();
      EXPECT_TRUE(drawn.out_array.snapshot() == with_lse);
    });
  });
}

}  // namespace
}  // namespace splitfuse::test
