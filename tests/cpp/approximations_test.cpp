// `skip_mass` and `Products::kInt8` on the numbers that real models have, and that could fool them.
// The property tests draw both with every other option.

#include <cmath>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

constexpr int64_t kDim = 64;

/// One request with one KV head, of normal numbers until a test changes them.
struct Request {
  Request(int64_t q_len, int64_t kv_len, int64_t heads)
      : q(normal_array(kFloat32, {q_len, heads, kDim}, random)),
        k(normal_array(kFloat32, {kv_len, 1, kDim}, random)),
        v(normal_array(kFloat32, {kv_len, 1, kDim}, random)),
        out(kFloat32, shape_of(q)),
        lse(kFloat32, {q_len, heads}) {}

  [[nodiscard]] KVCache cache(const ConstView& key_center = {}) const {
    KVCache made(1, k.shape[0], 1, kDim, kFloat32, {.key_center = key_center, .sketch = true});
    made.write(k, v, consecutive({k.shape[0]}));
    return made;
  }

  /// Returns the output.
  std::vector<double> run(const KVCache& from,
                          RunOptions options) const {  // NOLINT(modernize-use-nodiscard)
    options.lse = lse;
    reset_stats();
    attention(q, from, {indices({q.shape[0]}), indices({k.shape[0]})}, out, {}, options);
    return elements(out);
  }

  [[nodiscard]] ::testing::AssertionResult is_within(double bound) const {
    return is_close(out, lse, attend(Tensor(q), Tensor(k), Tensor(v)), bound);
  }

  /// Raises a key's score for all queries, and no other key's.
  void favour(int64_t key, double score) const {
    fill(q.slice(2, 0, 1), {8});
    fill(k.slice(0, key, key + 1).slice(2, 0, 1), {score});
  }

  Random random{17};
  Array q, k, v, out, lse;
};

constexpr RunOptions kSkipping{.skip_mass = 0.02F};
constexpr RunOptions kInt8Products{.products = Products::kInt8};

TEST(SkipMass, ReadsFewKeysAndFindsOneThatMattersAnywhere) {
  for (const int64_t needle : {100, 2047, 2048, 3333, 4900}) {
    const Request request(1, 5000, 3);
    request.favour(0, 15);
    request.favour(needle, 15);
    const KVCache cache = request.cache();
    for_each_isa([&] {
      request.run(cache, kSkipping);
      EXPECT_TRUE(request.is_within(0.02)) << needle;
      EXPECT_EQ(stats()["sketch"].tokens, 1);
      EXPECT_LT(stats()["sketch"].bytes_read, cache.num_bytes() / 5);
    });
  }
}

TEST(SkipMass, CountsTheSkippedWeightInTheLse) {
  const Request request(1, 4000, 1);
  fill(request.k, {0});
  request.favour(0, std::log(3999 * 99));  // The others have 1% together.
  for_each_isa([&] {
    request.run(request.cache(), kSkipping);
    EXPECT_NEAR(get(request.lse, {0, 0}), std::log(3999 * 100), 3e-3);
    EXPECT_GT(stats()["sketch"].calls, 0);
  });
}

TEST(SkipMass, TheSkippedWeightDoesNotGoToASink) {
  const Request request(1, 4000, 1);
  fill(request.k, {0});
  fill(request.v, {1});
  fill(request.v.slice(0, 0, 1), {0});
  request.favour(0, std::log(95 * 4000));  // 95%, and the others have 4% and 1% together.
  for (int64_t key = 50; key < 4000; key += 100) request.favour(key, std::log(400));
  for_each_isa([&] {
    request.run(request.cache(), kSkipping);
    EXPECT_TRUE(request.is_within(0.02));
    EXPECT_TRUE(stats().contains("sketch"));
  });
}

TEST(SkipMass, StaysExactWhereItCannotHelpAndSaysWhy) {
  const auto is_exact = [](const Request& request, std::string_view reason,
                           const ConstView& bias = {}) {
    request.run(request.cache(), {.bias = bias, .skip_mass = 0.02F});
    EXPECT_TRUE(request.is_within(2e-5));
    const auto all = stats();
    EXPECT_FALSE(all.contains("sketch"));
    if (isa() == "portable" || reason.empty()) return;
    ASSERT_EQ(all.begin()->second.slow_paths.size(), 1);
    EXPECT_NE(all.begin()->second.slow_paths.begin()->first.find(reason), std::string::npos);
  };
  is_exact(Request(1, 4000, 2), "too even");
  for (const auto& [q_len, kv_len, heads] : {std::array{1, 2047, 2}, {2, 3000, 2}, {1, 3000, 33}}) {
    const Request request(q_len, kv_len, heads);
    request.favour(0, 15);
    is_exact(request, heads > 32 ? "over 32" : "");
  }
  const Request request(1, 3000, 2);
  request.favour(0, 15);
  is_exact(request, "mask", array_of(kFloat32, {1, 3000}, {0, 1e-9}));
}

TEST(SkipMass, AKeyBiasThatSwampsTheSketchNeedsACenter) {
  Request request(1, 4000, 2);
  request.favour(0, 15);
  request.favour(1234, 15);
  const Array center = array_of(kFloat32, {1, kDim}, {0});
  set(center, {0, 5}, 300);
  fill_normal(request.k.slice(2, 5, 6), request.random, 300);
  for_each_isa([&] {
    request.run(request.cache(), kSkipping);
    EXPECT_TRUE(request.is_within(1e-4));
    EXPECT_FALSE(stats().contains("sketch"));
    request.run(request.cache(center), kSkipping);
    EXPECT_TRUE(request.is_within(0.02));
    EXPECT_TRUE(stats().contains("sketch"));
  });
}

TEST(SkipMass, ZeroIsExactAndCopiesKeepTheSketch) {
  const Request request(1, 3000, 4);
  request.favour(0, 15);
  request.favour(7, 15);
  KVCache cache = request.cache();
  const KVCache plain = KVCache::wrap(request.k, request.v, {.layout = Layout::kNHD});
  EXPECT_EQ(request.run(cache, {}), request.run(plain, {}));
  cache.copy_slots(indices({7}), indices({1500}));
  const std::vector<double> copied = request.run(cache, kSkipping);
  cache.read(consecutive({3000}), request.k, request.v);
  EXPECT_EQ(copied, request.run(request.cache(), kSkipping));
}

TEST(SkipMass, RefusesWhatItCannotHonour) {
  const Request request(1, 10, 1);
  const KVCache plain = KVCache::wrap(request.k, request.v, {.layout = Layout::kNHD});
  EXPECT_TRUE(refuses([&] { request.run(plain, kSkipping); }, {"skip_mass", "sketch"}));
  for (const double mass : {-0.1, 0.6, kNaN}) {
    EXPECT_TRUE(
        refuses([&] { request.run(request.cache(), {.skip_mass = static_cast<float>(mass)}); },
                {"skip_mass", "0.5"}));
  }
  const Array selected = indices({0}, {1, 1, 1});
  EXPECT_TRUE(
      refuses([&] { request.run(request.cache(), {.selected = selected, .skip_mass = 0.1F}); },
              {"skip_mass", "selected"}));
  EXPECT_TRUE(refuses([] { KVCache(1, 1, 1, 40, kFloat32, {.sketch = true}); },
                      {"head_dim", "16", "sketch"}));
  const auto wrap = [&](const View& sketch) {
    return [&] { KVCache::wrap(request.k, request.v, {.layout = Layout::kNHD, .sketch = sketch}); };
  };
  EXPECT_TRUE(refuses(wrap(Array(kInt8, {1, 1, 10, 36})), {"sketch", "16, 36"}));
  EXPECT_TRUE(
      refuses(wrap(Array(kInt8, {1, 1, 16, 37}).slice(3, 0, 36)), {"sketch", "contiguous"}));
  EXPECT_TRUE(refuses([] { parse_products("int4"); }, {"products", "int4", "int8"}));
}

TEST(Int8Prefill, RoundsWhereThatIsFasterAndElseSaysSo) {
  const Request request(64, 600, 4);
  const KVCache cache = request.cache();
  for_each_isa([&] {
    const std::vector<double> exact = request.run(cache, {});
    const bool is_rounded = request.run(cache, kInt8Products) != exact;
    EXPECT_TRUE(request.is_within(0.04));
    EXPECT_EQ(is_rounded, has_int8_products(isa()));
    EXPECT_EQ(is_rounded, stats().contains("int8_matrix"));
    EXPECT_EQ(is_rounded, stats().begin()->second.slow_paths.empty());
  });
}

TEST(Int8Prefill, SurvivesAKeyBiasOutlierValuesAndASink) {
  const auto is_accurate = [](const std::function<void(Request&)>& change) {
    Request request(64, 600, 2);
    change(request);
    request.run(request.cache(), kInt8Products);
    return request.is_within(0.04);
  };
  EXPECT_TRUE(is_accurate([](Request& r) { fill_normal(r.k.slice(2, 5, 7), r.random, 300); }));
  EXPECT_TRUE(is_accurate([](Request& r) { fill_normal(r.v.slice(2, 5, 6), r.random, 1000); }));
  EXPECT_TRUE(is_accurate([](Request& r) {
    r.favour(200, 10);
    fill_normal(r.v.slice(0, 200, 201), r.random, 0, 0.01);
  }));
}

TEST(Int8Prefill, NaNInAQueryStaysInItsRow) {
  const Request request(64, 600, 2);
  const KVCache cache = request.cache();
  const std::vector<double> before = request.run(cache, kInt8Products);
  set(request.q, {0, 0, 3}, kNaN);
  const std::vector<double> after = request.run(cache, kInt8Products);
  EXPECT_TRUE(std::isnan(after[0]) && std::isnan(get(request.lse, {0, 0})));
  EXPECT_TRUE(std::equal(after.begin() + kDim, after.end(), before.begin() + kDim));
}

}  // namespace
}  // namespace splitfuse::test
