// What each format stores. The property tests attend to them all.

#include <bit>
#include <cmath>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// What a cache gives back for these keys, each of one head.
Array stored(KVCache cache, const Array& k) {
  const Array slots = consecutive({k.shape[0]});
  Array back(kFloat32, shape_of(k));
  cache.write(k, k, slots);
  cache.read(slots, back, {});
  return back;
}

/// The root mean square of the difference.
double distance(const Array& first, const Array& second) {
  const std::vector<double> a = elements(first);
  const std::vector<double> b = elements(second);
  double squares = 0;
  for (size_t index = 0; index < a.size(); ++index) squares += std::pow(a[index] - b[index], 2);
  return std::sqrt(squares / static_cast<double>(a.size()));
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

TEST(Formats, Float8SaturatesAndRoundsTiesToEven) {
  const Array k = array_of(kFloat32, {1, 1, 21}, {448, 464, 465, 1000, -1000, kInf, 17});
  const std::vector<double> back = elements(stored(KVCache(1, 1, 1, 21, "float8_e4m3fn"), k));
  EXPECT_EQ(back, elements(array_of(kFloat32, {21}, {448, 448, 448, 448, -448, 448, 16})));
  fill(k, {57344, 1e9, -kInf, 0x1p-17, 0x3p-17, 9, 11});
  EXPECT_EQ(elements(stored(KVCache(1, 1, 1, 21, "float8_e5m2"), k)),
            elements(array_of(kFloat32, {21}, {57344, 57344, -57344, 0, 0x1p-15, 8, 12})));
}

void expect_every_float8_byte_as_read(int64_t dim) {
  // Each request has one key, whose byte fills its value and is its score.
  const Array bytes(kInt8, {256, 1, 1, dim});
  for (int64_t byte = 0; byte < 256; ++byte) fill(bytes.slice(0, byte, byte + 1), {byte - 128.0});
  const Array ones = indices(std::vector<int64_t>(256, 1));
  for (const std::string_view format : {"float8_e4m3fn", "float8_e5m2"}) {
    const KVCache cache = KVCache::wrap(bytes, bytes, {.dtype = format});
    const Array numbers(kFloat32, {256, 1, dim});
    cache.read(consecutive({256}), numbers, {});
    for (const int64_t heads : {2, 16, 64, 272}) {
      const Array q = array_of(kBFloat16, {256, heads, dim}, {1});
      const Array out(kFloat32, shape_of(q));
      const Array lse(kFloat32, {256, heads});
      for_each_isa([&] {
        attention(q, cache, {ones, ones}, out, {},
                  {.scale = 1.0F / static_cast<float>(dim), .lse = lse});
        for (int64_t byte = 0; byte < 256; ++byte) {
          const double number = get(numbers, {byte, 0, 0});
          if (!std::isfinite(number)) {
            EXPECT_FALSE(std::isfinite(get(lse, {byte, 1}))) << format << ' ' << byte;
            continue;
          }
          EXPECT_EQ(elements(out.slice(0, byte, byte + 1).slice(1, 1, 2)),
                    std::vector(dim, number));
          EXPECT_NEAR(get(lse, {byte, 1}), number, std::abs(number) * 1e-6) << format;
        }
      });
    }
  }
}

TEST(Formats, KernelsDecodeEveryFloat8ByteAsReadDoes) {
  expect_every_float8_byte_as_read(112);
  expect_every_float8_byte_as_read(128);  // Whole reads of a table.
}

TEST(Formats, Int4HoldsLevelsAndOneScale) {
  const Array bytes(kInt8, {1, 1, 8});
  const Array scale = array_of(kFloat32, {1, 1, 1}, {0.5});
  fill(bytes, {0x10, 0x32, 0x54, 0x76, 0x98 - 256, 0xBA - 256, 0xDC - 256, 0xFE - 256});
  const Array k(kFloat32, {1, 1, 16});
  KVCache::wrap(bytes, bytes, {.key_quantization = {scale}, .dtype = "int4"})
      .read(indices({0}), k, {});
  EXPECT_EQ(elements(k), (std::vector<double>{3, 9, 15.5, 22, 29, 37.5, 48, 63.5, -3, -9, -15.5,
                                              -22, -29, -37.5, -48, -63.5}));
  EXPECT_EQ(KVCache(1, 1, 1, 64, "int4").num_bytes() * 8, 2 * 64 * 4.5);
}

TEST(Formats, Int4KeepsNormalNumbersOfAnySizeWithinATenth) {
  for (const double size : {1.0, 1e-30, 1e30}) {
    Random random(4);
    const Array k(kFloat32, {200, 1, 64});
    fill_normal(k, random, 0, size);
    EXPECT_LT(distance(stored(KVCache(1, 200, 1, 64, "int4"), k), k), 0.092 * size);
  }
}

TEST(Formats, RotationSpreadsAnOutlierAndACenterRemovesIt) {
  for (const int64_t dim : {64, 80, 96, 128}) {
    Random random(dim);
    const Array k = normal_array(kFloat32, {50, 1, dim}, random);
    const Array center = array_of(kFloat32, {1, dim}, {0});
    fill_normal(k.slice(2, dim - 1, dim), random, 300);
    set(center, {0, dim - 1}, 300);
    const auto error = [&](const CacheOptions& options) {
      return distance(stored(KVCache(1, 50, 1, dim, kInt8, options), k), k);
    };
    for_each_isa([&] {
      EXPECT_GT(error({}), 0.6);
      EXPECT_LT(error({.rotate = true}), 0.1);
      EXPECT_LT(error({.rotate = true, .key_center = center}), 0.01);
    });
  }
}

/// Saved caches depend on it.
TEST(Formats, TheRotationIsSignsAndHadamardTransforms) {
  std::vector<double> signs;
  for (uint64_t state = 0; signs.size() < 2048;) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    signs.push_back(state >> 63U == 0 ? 1 : -1);
  }
  for (const int64_t dim : {1, 3, 8, 64, 80, 576}) {
    Random random(dim);
    const Array k = normal_array(kFloat32, {1, 1, dim}, random);
    std::vector<double> row = elements(k);
    const auto size = static_cast<int64_t>(std::bit_floor(row.size()));
    const auto turn = [&](int64_t first, int64_t first_sign) {
      const std::vector<double> before = row;
      for (int64_t to = 0; to < size; ++to) {
        row[first + to] = 0;
        for (int64_t from = 0; from < size; ++from) {
          const double sign = std::popcount<uint64_t>(to & from) % 2 == 0 ? 1 : -1;
          row[first + to] +=
              sign * signs[first_sign + from] * before[first + from] / std::sqrt(size);
        }
      }
    };
    turn(0, 0);
    if (size != dim) turn(dim - size, 1024);
    const Array keys(kFloat32, {1, 1, dim});
    const Array values(kFloat32, {1, 1, dim});
    for_each_isa([&] {
      EXPECT_LT(distance(stored(KVCache::wrap(keys, values, {.rotate = true}), k), k), 1e-6);
      for (const Array& side : {keys, values})
        EXPECT_LT(distance(side, array_of(kFloat32, {dim}, row)), 1e-6) << dim;
    });
  }
}

TEST(Formats, ScalesAndCentersMustSuitTheFormat) {
  const Array bytes(kInt8, {4, 1, 32});
  const Array one = array_of(kFloat32, {1}, {1});
  const Array by_row = array_of(kFloat32, {1, 4, 1}, {1});
  const auto wrap = [&](const WrapOptions& options) {
    return [&] { KVCache::wrap(bytes, bytes, options); };
  };
  EXPECT_TRUE(refuses(wrap({.dtype = "int4"}), {"key_scale", "required", "int4"}));
  EXPECT_TRUE(
      refuses(wrap({.key_quantization = {one}, .dtype = "int4"}), {"key_scale", "each token"}));
  EXPECT_TRUE(refuses(wrap({.key_quantization = {by_row}, .dtype = "float8_e5m2"}),
                      {"key_scale", "static"}));
  EXPECT_TRUE(
      refuses(wrap({.key_quantization = {.offset = one}, .dtype = "float8_e5m2"}), {"key_offset"}));
  EXPECT_TRUE(
      refuses(wrap({.dtype = "float8_e5m2", .key_center = one}), {"key_center", "head_dim"}));
  EXPECT_TRUE(refuses(
      [] {
        KVCache(1, 1, 1, 2, kInt8, {.key_center = Array(kFloat32, {1, 2})});
      },
      {"key_center", "finite"}));
  EXPECT_TRUE(refuses([] { KVCache(1, 1, 1, 40, "int4"); }, {"head_dim", "40", "16"}));
}

TEST(Formats, ABlockOfZerosHasNoScaleToDivideByAndNaNShows) {
  for (const std::string_view format : {"q8_0", "q4_0", "int8", "int4"}) {
    KVCache cache(1, 32, 1, 32, format);
    const Array zeros = array_of(kFloat32, {32, 1, 32}, {0});
    const Array v = array_of(kFloat32, {32, 1, 32}, {0});
    fill(v.slice(0, 16, 32), {127});
    const Array out(kFloat32, {1, 1, 32});
    const double slack = format == "int4" ? 1e-5 : 0;  // 127 is no level times a round scale.
    for_each_isa([&] {
      for (const double last : {127.0, kNaN, kInf}) {
        set(v, {31, 0, 5}, last);
        cache.write(zeros, v, consecutive({32}));
        attention(zeros.slice(0, 0, 1), cache, {indices({1}), indices({32})}, out);
        EXPECT_TRUE(last == 127 ? std::abs(get(out, {0, 0, 5}) - 63.5) <= slack
                                : std::isnan(get(out, {0, 0, 5})));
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
