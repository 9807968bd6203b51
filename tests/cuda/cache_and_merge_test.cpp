#include <cmath>
#include <deque>

#include "on_gpu.hpp"

namespace splitfuse::test {
namespace {

DType any_float(Random& random) {
  return random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

Array random_indices(Random& random, int64_t count, int64_t least, int64_t most) {
  Array array =
      scattered_array(random.pick({DType::kInt32, DType::kInt64}), {count}, random, false);
  for (int64_t at = 0; at < count; ++at) set_integer(array, {at}, random.between(least, most));
  return array;
}

Array random_rows(Random& random, const Shape& shape) {
  Array array = scattered_array(any_float(random), shape, random);
  fill_normal(array, random);
  return array;
}

TEST(Cache, WritesCopiesAndReadsGiveTheBitsOfTheCpu) {
  for_each_seed(20, [](uint64_t seed) {
    Random random(seed);
    const DType dtype = random.pick({DType::kBFloat16, DType::kFloat16});
    const int64_t pages = random.between(1, 12);
    const int64_t page_size = random.between(1, 20);
    const int64_t heads = random.between(1, 5);
    const int64_t dim = random.pick({64, 128, 256});
    KVCache on_cpu(pages, page_size, heads, dim, dtype);
    KVCache on_gpu(pages, page_size, heads, dim, dtype, {.device = current_gpu()});
    const int64_t last = pages * page_size - 1;
    // Some take several launches, and have repeats within one and between them.
    const auto count = [&] { return random.between(0, random.pick({10, 500})); };
    const auto anywhere = [&](const GpuArray& array) -> ConstView {
      return random.one_in(2) ? View(array.host) : View(array);
    };

    const Array slots = random_indices(random, count(), -1, last);
    const GpuArray k(random_rows(random, {slots.shape[0], heads, dim}));
    const GpuArray v(random_rows(random, {slots.shape[0], heads, dim}));
    on_cpu.write(k.host, v.host, slots);
    on_gpu.write(k, v, slots);
    for (const auto copy : {&KVCache::copy_slots, &KVCache::copy_pages}) {
      const bool by_page = copy == &KVCache::copy_pages;
      const int64_t most = by_page ? pages - 1 : last;
      const GpuArray sources(random_indices(random, by_page ? 3 : count(), 0, most));
      const GpuArray targets(random_indices(random, sources.shape[0], 0, most));
      (on_cpu.*copy)(sources.host, targets.host);
      (on_gpu.*copy)(anywhere(sources), anywhere(targets));
    }

    const GpuArray wanted(random_indices(random, 230, -1, last));
    const GpuArray got_k(random_rows(random, {230, heads, dim}));
    const GpuArray got_v(random_rows(random, {230, heads, dim}));
    on_cpu.read(wanted.host, got_k.host, got_v.host);
    const auto expected = std::pair(got_k.host.snapshot(), got_v.host.snapshot());
    on_gpu.read(anywhere(wanted), got_k, {});
    on_gpu.read(anywhere(wanted), {}, got_v);
    EXPECT_TRUE(std::pair(got_k.download().snapshot(), got_v.download().snapshot()) == expected);
  });
}

TEST(Cache, IndicesOnTheGpuAreSkippedIfOutOfRange) {
  KVCache cache(5, 16, 1, 64, DType::kBFloat16, {.device = current_gpu()});
  const GpuArray ones(array_of(DType::kFloat32, {5, 1, 64}, {1}));
  cache.write(ones, ones, GpuArray(indices({3, -1, 80, -2, int64_t{1} << 40})));
  cache.copy_pages(GpuArray(indices({0, 5, 0, -1})), GpuArray(indices({5, 0, -1, 0})));
  const GpuArray all(Array(DType::kFloat32, {82, 1, 64}));
  cache.read(GpuArray(consecutive({82}, -1)), {}, all);
  std::vector<double> expected(82 * 64);
  std::fill_n(expected.begin() + 4 * 64, 64, 1);
  EXPECT_EQ(elements(all.download()), expected);
  EXPECT_TRUE(refuses(
      [&] {
        cache.write(ones, ones, indices({3, -1, 80, 0, 1}));
      },
      {"slots[2] is 80"}));
}

TEST(Merge, AgreesWithTheOracleAndNeverReadsAnEmptyPart) {
  for_each_seed(40, [](uint64_t seed) {
    Random random(seed);
    Shape rows(random.between(1, 3));
    for (int64_t& size : rows) size = random.between(1, 4);
    Shape shape = rows;
    shape.push_back(random.pick({33, 64, 128, 300}));
    const double offset = random.pick({0, 0, -8000, 8000});
    std::deque<GpuArray> arrays;
    std::vector<ConstView> outs;
    std::vector<ConstView> lses;
    std::vector<Result> parts;
    for (int64_t left = random.pick({1, 2, 3, 32}); left > 0; --left) {
      const Array out = random_rows(random, shape);
      const Array lse = scattered_array(DType::kFloat32, rows, random, false);
      fill_normal(lse, random, offset, 3);
      if (random.one_in(3)) {
        fill(lse, {-kInf});
        out.reset();
      }
      parts.push_back({Tensor(out), elements(lse)});
      outs.push_back(arrays.emplace_back(out));
      lses.push_back(arrays.emplace_back(lse));
    }
    const bool in_place = random.one_in(2);
    const GpuArray out = in_place ? arrays[0] : GpuArray(random_rows(random, shape));
    const GpuArray lse = in_place ? arrays[1] : GpuArray(Array(DType::kFloat32, rows));
    merge(outs, lses, out, lse);
    EXPECT_TRUE(is_close(out.download(), lse.download(), merged(parts), epsilon({out.dtype})));
  });
}

}  // namespace
}  // namespace splitfuse::test
