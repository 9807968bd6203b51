// Sketches and skipped keys on ranks. Selected keys are part of every `Trial`.

#include <cmath>

#include "ranks/ranks.hpp"
#include "support/formats.hpp"

namespace splitfuse::test {
namespace {

constexpr int64_t kDim = 64;

TEST(Ranks, EachShardSkipsItsShareOfTheMass) {
  constexpr int64_t kLength = 6000;
  Random random(0);
  const Array k = normal_array(DType::kFloat32, {kLength, 1, kDim}, random);
  const Array v = normal_array(DType::kFloat32, {kLength, 1, kDim}, random);
  const Array q(DType::kFloat32, {1, 2, kDim});
  fill_normal(q, random, 0, 4);  // A few keys get most of the weight.
  const Result exact = attend(Tensor(q), Tensor(k), Tensor(v));

  for (const int64_t threshold : {0, 16}) {
    on_ranks(2, [&](Communicator& communicator) {
      const Grid grid{.pcp = 2};
      KVCache cache(1, kLength / 2, 1, kDim, DType::kFloat32, {.sketch = true});
      std::vector<int64_t> slots(kLength, -1);
      for (int64_t slot = 0; slot < kLength / 2; ++slot)
        slots[grid.shard(communicator.rank()).position(slot)] = slot;
      cache.write(k, v, slots);
      const Array q_lens = indices({1});
      const Array kv_lens = indices({kLength});
      ParallelPlan plan(communicator, grid, {q_lens, kv_lens}, cache, 2, {}, {threshold});

      const Array rows = rows_of(q, plan.row_tokens());
      const Array out(DType::kFloat32, shape_of(rows));
      const Array all(DType::kFloat32, shape_of(q));
      const auto is_within = [&](float skip_mass, double error) {
        plan.run(rows, {}, {}, cache, out, {.skip_mass = skip_mass});
        plan.gather(out, all);
        return is_close(all, {}, exact, error);
      };
      const double rounding = epsilon({DType::kFloat32});
      EXPECT_TRUE(is_within(0, rounding));
      EXPECT_TRUE(is_within(0.01F, 0.05));
      EXPECT_FALSE(is_within(0.01F, rounding)) << "nothing was skipped";
      EXPECT_TRUE(refuses([&] { is_within(communicator.rank() == 0 ? 0.01F : 0, 1); },
                          {"disagree about skip_mass"}));
    });
  }
}

TEST(Ranks, ASketchMovesWithItsKey) {
  on_ranks(2, [](Communicator& communicator) {
    Random random(0);
    const Array k = normal_array(DType::kFloat32, {2, 2, kDim}, random);
    const Formats formats{.keys = kCacheFormats[1], .values = kCacheFormats[2], .sketch = true};
    const auto cache_in = [&](std::vector<Array>& arrays) {
      return wrap_formatted(formats, {2, 32, {0, 2}, kDim, kDim},
                            [&](DType dtype, const Shape& shape, bool /*rows*/) -> View {
                              return arrays.emplace_back(dtype, shape);
                            });
    };
    std::vector<Array> copied;
    std::vector<Array> written;
    KVCache cache = cache_in(copied);
    KVCache expected = cache_in(written);
    const int64_t rank = communicator.rank();
    const ConstView own = k.slice(0, rank, rank + 1);
    const ConstView other = k.slice(0, 1 - rank, 2 - rank);
    for (KVCache* each : {&cache, &expected}) each->write(own, own, indices({3}));
    expected.write(other, other, indices({53}));

    const Array one = indices({1});
    ParallelPlan plan(communicator, {.pcp = 2}, {one, one}, cache, 2);
    plan.copy_slots(
        cache,
        {.sources = {3, 3}, .targets = {53, 53}, .source_shards = {0, 1}, .target_shards = {1, 0}});
    EXPECT_TRUE(std::ranges::equal(copied, written, {}, &Array::snapshot, &Array::snapshot));
  });
}

}  // namespace
}  // namespace splitfuse::test
