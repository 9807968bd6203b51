#include <cmath>
#include <memory>
#include <new>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;
using Numbers = std::vector<double>;

/// Keys and then values of some slots.
Numbers read(const KVCache& cache, const Array& slots, DType dtype = kFloat32) {
  const CacheGeometry& geometry = cache.geometry();
  const Array k(dtype, {slots.shape[0], geometry.num_kv_heads, geometry.head_dim});
  const Array v(dtype, {slots.shape[0], geometry.num_kv_heads, geometry.value_dim});
  cache.read(slots, k, v);
  Numbers numbers = elements(k);
  for (const double number : elements(v)) numbers.push_back(number);
  return numbers;
}

/// A cache of single numbers: slot s holds s as its key and -s as its value.
KVCache numbered_cache(int64_t num_pages, int64_t page_size) {
  KVCache cache(num_pages, page_size, 1, 1, kFloat32);
  const Array slots = consecutive({num_pages * page_size});
  Numbers numbers = elements(slots);
  const Array k = array_of(kFloat32, {slots.shape[0], 1, 1}, numbers);
  for (double& number : numbers) number = -number;
  cache.write(k, array_of(kFloat32, shape_of(k), numbers), slots);
  return cache;
}

TEST(KVCache, WritesEachTypeWhereTheLayoutSays) {
  for_each_seed(36, [](uint64_t seed) {
    Random random(seed);
    const std::vector<DType> floats{kFloat32, kBFloat16, kFloat16};
    const DType given = floats[seed % 3];
    const DType stored = floats[seed / 3 % 3];
    const bool heads_first = seed / 9 % 2 == 0;
    const int64_t page_size = random.between(1, 9);
    const int64_t dim = random.between(1, 100);
    const auto place = [&](int64_t page, int64_t row, int64_t head, int64_t channel) {
      return heads_first ? Index{page, head, row, channel} : Index{page, row, head, channel};
    };
    const Index ends = place(5, page_size, 3, dim);
    const Array keys = scattered_array(stored, {ends.begin(), ends.end()}, random);
    const Array values = scattered_array(stored, shape_of(keys), random);
    KVCache cache = KVCache::wrap(keys, values, {heads_first ? Layout::kHND : Layout::kNHD});

    const Array k = scattered_array(given, {7, 3, dim}, random);
    const Array v = scattered_array(given, {7, 3, dim}, random);
    fill_normal(k, random, 0, 100);
    fill_normal(v, random, 0, 1e-4);  // Subnormal in float16, in part.
    std::vector<int64_t> slots(7);
    for (int64_t& slot : slots) slot = random.between(-1, 5 * page_size - 1);

    const auto expected = [&](const Array& pages, const Array& rows) {
      const Array copy(stored, shape_of(pages), {pages.strides.begin(), pages.strides.end()});
      for (int64_t number = 0; number < 7 * 3 * dim; ++number) {
        const Index index{number / dim / 3, number / dim % 3, number % dim};
        const int64_t slot = slots[index[0]];
        if (slot == -1) continue;
        set(copy, place(slot / page_size, slot % page_size, index[1], index[2]), get(rows, index));
      }
      return copy.snapshot();
    };
    for_each_isa([&] {
      keys.reset();
      values.reset();
      cache.write(k, v, indices(slots));
      EXPECT_TRUE(keys.snapshot() == expected(keys, k));
      EXPECT_TRUE(values.snapshot() == expected(values, v));
    });
  });
}

TEST(KVCache, WriteRoundsSpecialNumbersAsTheScalarTypesDo) {
  const Numbers special{kInf,    -kInf,   65519, 65520,    3.4e38,   0x1p-24,
                        0x1p-25, 0x3p-25, 1e-30, 0x101p-8, 0x103p-8, 0x801p-11};
  const Array row = array_of(kFloat32, {1, 1, 37}, special);
  const Array nan(kFloat32, {1, 1, 37});
  for (const DType dtype : {kBFloat16, kFloat16}) {
    for_each_isa([&] {
      KVCache cache(1, 1, 1, 37, dtype);
      cache.write(row, nan, indices({0}));
      const Numbers stored = read(cache, indices({0}));
      EXPECT_EQ(Numbers(stored.begin(), stored.begin() + 37),
                elements(array_of(dtype, {37}, elements(row))));
      EXPECT_TRUE(std::all_of(stored.begin() + 37, stored.end(), [](double x) { return x != x; }));
    });
  }
}

TEST(KVCache, CopiesAndReadsBackKeysAndValuesOfDifferentWidths) {
  Random random(1);
  const Array k = normal_array(kBFloat16, {17, 2, 192}, random);
  const Array v = normal_array(kBFloat16, {17, 2, 128}, random);
  for (const DType dtype : {kFloat32, kBFloat16, kInt8}) {
    KVCache cache(4, 16, 2, 192, dtype, {.value_dim = 128});
    EXPECT_TRUE(cache.geometry() == (CacheGeometry{4, 16, 2, 192, 128}) && cache.dtype() == dtype);
    cache.write(k, v, consecutive({17}));
    cache.copy_pages(indices({0}), indices({2}));
    cache.copy_slots(indices({16}), indices({48}));
    EXPECT_TRUE(read(cache, consecutive({17}, 32)) == read(cache, consecutive({17})));
    if (dtype == kInt8) continue;
    const Array values(kBFloat16, shape_of(v));
    cache.read(consecutive({17}, 32), {}, values);
    EXPECT_TRUE(values.snapshot() == v.snapshot());
  }
}

TEST(KVCache, SlotMinusOneIsSkippedAndReadsAsZeros) {
  KVCache cache = numbered_cache(5, 16);
  Numbers expected = read(cache, consecutive({80}));
  const Array rows = array_of(kFloat32, {4, 1, 1}, {100, 101, 102, 103});
  cache.write(rows, rows, indices({3, -1, -1, -1}));
  expected[3] = expected[80 + 3] = 100;
  EXPECT_EQ(read(cache, consecutive({80})), expected);
  EXPECT_EQ(read(cache, indices({79, -1})), (Numbers{79, 0, -79, 0}));
}

TEST(KVCache, OfTokensWithOneSlotTheLastStaysOnAnyThreadCount) {
  const ScopedThreads threads(4);
  Random random(1);
  const Array rows = normal_array(kFloat32, {600, 2, 128}, random);
  const Array slots = array_of(kInt32, {600}, {0, 1, 2, 3, 4, 5});
  for (const DType dtype : {kBFloat16, kInt8}) {
    KVCache cache(3, 2, 2, 128, dtype);
    KVCache last(3, 2, 2, 128, dtype);
    cache.write(rows, rows, slots);
    last.write(rows.slice(0, 594, 600), rows.slice(0, 594, 600), consecutive({6}));
    EXPECT_TRUE(read(cache, consecutive({6})) == read(last, consecutive({6})));
  }
}

TEST(KVCache, CopiesActOnePairAfterAnother) {
  KVCache cache = numbered_cache(3, 2);
  cache.copy_slots(indices({0, 1, 5, 3}), indices({1, 2, 0, 3}));
  EXPECT_EQ(read(cache, consecutive({6})), (Numbers{5, 0, 0, 3, 4, 5, -5, 0, 0, -3, -4, -5}));
  cache.copy_pages(indices({1, 2, 0}), indices({2, 0, 0}));
  EXPECT_EQ(read(cache, consecutive({6})), (Numbers{0, 3, 0, 3, 0, 3, 0, -3, 0, -3, 0, -3}));

  // A chain that is long enough to be spread over threads.
  const ScopedThreads threads(4);
  KVCache large(64, 16, 4, 128, kFloat32);
  const Array ones = array_of(kFloat32, {16, 4, 128}, {1});
  large.write(ones, ones, consecutive({16}));
  large.copy_pages(consecutive({63}), consecutive({63}, 1));
  EXPECT_TRUE(read(large, consecutive({16}, 63 * 16)) == read(large, consecutive({16})));
}

TEST(KVCache, StaticScalesRoundToTheNearestAndSaturate) {
  const Array one = array_of(kFloat32, {1}, {1});
  const Array scale = array_of(kFloat32, {2, 1}, {0.5, 2});
  const Array offset = array_of(kFloat32, {4}, {0, 10, -10, 0});
  KVCache cache(1, 1, 2, 4, kInt8,
                {.key_quantization = {one}, .value_quantization = {scale, offset}});
  fill(scale, {kNaN});  // Static scales are copied.
  const Array k = array_of(kFloat32, {1, 2, 4}, {127, 0.6, -0.6, 1.9, 1e30, -1e30, 0.4, -127.2});
  const Array v = array_of(kFloat32, {1, 2, 4}, {4});
  const Array slot = indices({0});
  for_each_isa([&] {
    cache.write(k, v, slot);
    EXPECT_EQ(read(cache, slot, kInt8),
              (Numbers{127, 1, -1, 2, 127, -128, 0, -127, 8, -2, 18, 8, 2, -8, 12, 2}));
    EXPECT_EQ(read(cache, slot),
              (Numbers{127, 1, -1, 2, 127, -128, 0, -127, 4, 4, 4, 4, 4, 4, 4, 4}));
  });
  const Array integers = array_of(kInt8, {1, 2, 4}, {-128, 127});
  cache.write(integers, integers, slot);
  EXPECT_EQ(read(cache, slot, kInt8), elements(array_of(kInt8, {16}, {-128, 127})));
}

TEST(KVCache, DynamicScalesFitEachTokenAndHead) {
  Random random(1);
  const Array rows(kFloat32, {6, 2, 77});
  const Numbers sizes{1, 1e-20, 1e20, 0, 300, 1};
  for (int64_t token = 0; token < 6; ++token) {
    fill_normal(rows.slice(0, token, token + 1), random, 0, sizes[token]);
  }
  set(rows, {0, 1, 76}, -50);
  set(rows, {5, 0, 3}, kNaN);
  set(rows, {5, 1, 70}, kInf);
  const Array keys(kInt8, {2, 2, 3, 77});
  const Array values(kInt8, shape_of(keys));
  const Array key_scale(kFloat32, {2, 2, 3});
  const Array value_scale(kFloat32, {2, 2, 3});
  KVCache cache = KVCache::wrap(
      keys, values, {.key_quantization = {key_scale}, .value_quantization = {value_scale}});
  for_each_isa([&] {
    cache.write(rows, rows, consecutive({6}));
    const Array back(kFloat32, shape_of(rows));
    cache.read(consecutive({6}), back, {});
    for (int64_t row = 0; row < 5 * 2; ++row) {
      const auto [token, head] = std::div(row, int64_t{2});
      const double scale = get(key_scale, {token / 3, head, token % 3});
      double largest = 0;
      double error = 0;
      for (int64_t channel = 0; channel < 77; ++channel) {
        const double number = get(back, {token, head, channel});
        ASSERT_EQ(number,
                  static_cast<float>(scale * get(keys, {token / 3, head, token % 3, channel})));
        largest = std::max(largest, std::abs(get(rows, {token, head, channel})));
        error = std::max(error, std::abs(number - get(rows, {token, head, channel})));
      }
      EXPECT_LE(error, largest / 253.9) << "token " << token;
    }
    // A number that is not finite must not come back as an ordinary one.
    EXPECT_FALSE(std::isfinite(get(back, {5, 0, 3})) || std::isfinite(get(back, {5, 1, 70})));
  });
}

TEST(KVCache, Int8TakesAtMost54PercentOfBFloat16) {
  for (const int64_t dim : {64, 80, 128, 576}) {
    const int64_t wide = KVCache(3, 16, 2, dim, kBFloat16).num_bytes();
    EXPECT_EQ(wide, 3 * 16 * 2 * dim * 2 * 2);
    EXPECT_LE(KVCache(3, 16, 2, dim, kInt8).num_bytes() * 100, wide * 54);
  }
}

TEST(KVCache, LatentValuesTakeNoMemoryAndTheRotaryPartMayComeApart) {
  Random random(1);
  const Array k = normal_array(kBFloat16, {3, 1, 576}, random);
  Numbers expected = elements(k);
  for (const double number : elements(k.slice(2, 0, 512))) expected.push_back(number);

  const KVCache owned(1, 4, 1, 576, kBFloat16, {.value_dim = 512, .values_in_keys = true});
  EXPECT_EQ(owned.num_bytes(), 4 * 576 * 2);
  const Array latent(kBFloat16, {1, 1, 4, 512});
  const Array rope(kBFloat16, {1, 1, 4, 64});
  for (KVCache cache : {owned, KVCache::wrap(latent, latent, {.key_rope = rope})}) {
    cache.write(k, {}, consecutive({3}));
    EXPECT_TRUE(read(cache, consecutive({3})) == expected);
    cache.write(k.slice(2, 0, 512), k.slice(2, 0, 512), consecutive({3}, 1), k.slice(2, 512, 576));
    EXPECT_TRUE(read(cache, consecutive({3}, 1)) == expected);
    const Array other = normal_array(kBFloat16, {3, 1, 512}, random);
    EXPECT_TRUE(refuses([&] { cache.write(k, other, consecutive({3})); }, {"v "}));
  }
}

TEST(KVCache, CopiesSharePagesAndKeepTheOwnerAlive) {
  auto memory = std::make_shared<Array>(kFloat32, Shape{2, 1, 1, 1});
  const std::weak_ptr<Array> watcher = memory;
  std::optional<KVCache> first =
      KVCache::wrap(memory->slice(0, 0, 1), memory->slice(0, 1, 2), {.owner = memory});
  memory.reset();
  std::optional<KVCache> second = first;
  const Array row = array_of(kFloat32, {1, 1, 1}, {5});
  first->write(row, row, indices({0}));
  first.reset();
  EXPECT_EQ(read(*second, indices({0})), (Numbers{5, 5}));
  second.reset();
  EXPECT_TRUE(watcher.expired());
}

TEST(KVCache, AReadOnlyCacheIsNeverWritten) {
  const Array keys = array_of(kFloat32, {2, 1, 1, 1}, {1, 2});
  const Array values = array_of(kFloat32, {2, 1, 1, 1}, {3, 4});
  const Array row = array_of(kFloat32, {1, 1, 1}, {5});
  for (KVCache cache :
       {KVCache::wrap_read_only(keys, values), KVCache::wrap(keys, values, {.read_only = true})}) {
    EXPECT_TRUE(refuses([&] { cache.write(row, row, indices({0})); }, {"read-only"}));
    EXPECT_TRUE(refuses([&] { cache.copy_pages(indices({0}), indices({1})); }, {"read-only"}));
    EXPECT_TRUE(refuses([&] { cache.copy_slots(indices({0}), indices({1})); }, {"read-only"}));
    EXPECT_EQ(read(cache, indices({0, 1})), (Numbers{1, 2, 3, 4}));
  }
}

TEST(KVCache, ABadCallChangesNothing) {
  KVCache cache = numbered_cache(3, 2);
  const Numbers before = read(cache, consecutive({6}));
  const Array rows = array_of(kFloat32, {2, 1, 1}, {9});
  const Array good = indices({0, 1});
  const auto write = [&](const Array& k, const Array& v, const Array& slots) {
    return [&cache, k, v, slots] { cache.write(k, v, slots); };
  };
  EXPECT_TRUE(refuses(write(rows, rows, indices({0, 6})), {"slots[1]", "6", "5"}));
  EXPECT_TRUE(refuses(write(rows, rows, indices({0, -2})), {"slots[1]", "-2"}));
  EXPECT_TRUE(refuses(write(rows, rows, indices({0, int64_t{1} << 32})), {"slots[1]"}));
  EXPECT_TRUE(refuses(write(rows, rows, indices({0})), {"[1", "2"}));
  EXPECT_TRUE(refuses(write({kFloat32, {2, 2, 1}}, rows, good), {"k ", "[2, 2, 1]"}));
  EXPECT_TRUE(refuses(write(rows, {kFloat32, {2, 1, 3}}, good), {"v ", "[2, 1, 3]"}));
  EXPECT_TRUE(refuses(write(rows, {}, good), {"v "}));
  EXPECT_TRUE(refuses<TypeError>(write(rows, {kInt8, {2, 1, 1}}, good), {"v ", "int8"}));
  EXPECT_TRUE(refuses<TypeError>(write(rows, rows, {kFloat32, {2}}), {"slots", "float32"}));
  EXPECT_TRUE(refuses([&] { cache.copy_pages(good, indices({2, 3})); }, {"targets[1]", "3"}));
  EXPECT_TRUE(refuses([&] { cache.copy_slots(indices({2, 6}), good); }, {"sources[1]", "6"}));
  EXPECT_TRUE(refuses([&] { cache.copy_slots(indices({2}), good); }, {"targets"}));
  EXPECT_TRUE(refuses([&] { cache.read(indices({0, 6}), rows, {}); }, {"slots[1]", "6"}));
  EXPECT_EQ(read(cache, consecutive({6})), before);
  EXPECT_EQ(elements(rows), (Numbers{9, 9}));
}

TEST(KVCache, RefusesSizesBeyondTheLimitsAndTheMachine) {
  const auto make = [](int64_t pages, int64_t page_size, int64_t heads, int64_t dim,
                       DType dtype = kFloat32, const CacheOptions& options = {}) {
    return [=] { KVCache(pages, page_size, heads, dim, dtype, options); };
  };
  EXPECT_TRUE(refuses(make(-1, 16, 1, 8), {"num_pages", "-1"}));
  EXPECT_TRUE(refuses(make(limits::kMaxPages + 1, 1, 1, 1), {"num_pages"}));
  EXPECT_TRUE(refuses(make(1, 0, 1, 8), {"page_size", "0"}));
  EXPECT_TRUE(refuses(make(1, INT64_MAX, 1, 8), {"page_size"}));
  EXPECT_TRUE(refuses(make(1, 1, limits::kMaxHeads + 1, 8), {"num_kv_heads", "4097"}));
  EXPECT_TRUE(refuses(make(1, 1, 1, limits::kMaxHeadDim + 1), {"head_dim", "1025", "1024"}));
  EXPECT_TRUE(refuses(make(1, 1, 1, 8, kFloat32, {.value_dim = 1025}), {"value_dim", "1025"}));
  EXPECT_TRUE(refuses(make(1, 1, 1, 8, kFloat32, {9, true}), {"value_dim", "9"}));
  EXPECT_TRUE(refuses<TypeError>(make(1, 1, 1, 8, kInt32), {"int32"}));
  EXPECT_TRUE(refuses(make(limits::kMaxPages, 1 << 20, 4096, 1024), {"bytes"}));
  EXPECT_THROW(make(1 << 30, 1 << 10, 8, 128)(), std::bad_alloc);  // 8 PiB
}

TEST(KVCache, RefusesArraysAndScalesThatDoNotFit) {
  const Shape shape{2, 3, 4, 8};
  const Array keys(kInt8, shape);
  const Array values(kInt8, shape);
  const Array one = array_of(kFloat32, {1}, {1});
  const auto wrap = [&](const Array& k, const Array& v, const WrapOptions& options = {}) {
    return [=] { KVCache::wrap(k, v, options); };
  };
  const auto scaled_by = [&](const ConstView& scale, const ConstView& offset = {}) {
    return wrap(keys, values, {.key_quantization = {scale, offset}, .value_quantization = {one}});
  };
  const Array floats(kFloat32, shape);
  EXPECT_TRUE(refuses(wrap({kFloat32, {8, 8}}, {kFloat32, {8, 8}}), {"keys"}));
  EXPECT_TRUE(refuses(wrap(floats, {kFloat32, {2, 4, 3, 8}}), {"values", "[2, 4, 3, 8]"}));
  EXPECT_TRUE(refuses(wrap({kFloat32, shape, {1, 2, 6, 24}}, floats), {"keys", "stride"}));
  EXPECT_TRUE(refuses<TypeError>(wrap(floats, {kInt32, shape}), {"values", "int32"}));
  EXPECT_TRUE(refuses(wrap(floats, {kFloat32, shape}, {.key_quantization = {one}}), {"int8"}));
  EXPECT_TRUE(refuses(wrap(keys, values), {"scale"}));
  EXPECT_TRUE(refuses(scaled_by(array_of(kFloat32, {3}, {1})), {"scale", "[3]"}));
  EXPECT_TRUE(refuses(scaled_by(array_of(kFloat32, {2, 4, 3}, {1})), {"scale", "[2, 4, 3]"}));
  EXPECT_TRUE(refuses(scaled_by(array_of(kFloat32, {2, 3, 4}, {1}), one), {"offset"}));
  EXPECT_TRUE(refuses<TypeError>(scaled_by(array_of(kFloat16, {1}, {1})), {"scale", "float16"}));
  for (const double bad : {0.0, -1.0, kInf, kNaN}) {
    EXPECT_TRUE(refuses(scaled_by(array_of(kFloat32, {1}, {bad})), {"scale"})) << bad;
  }
  EXPECT_TRUE(refuses(scaled_by(one, array_of(kFloat32, {1}, {kNaN})), {"offset"}));
}

}  // namespace
}  // namespace splitfuse::test
