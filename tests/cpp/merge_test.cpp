#include <cmath>

#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

struct Partial {
  Array out;
  Array lse;

  [[nodiscard]] Result result() const { return {Tensor(out), elements(lse)}; }
};

void merge_into(const std::vector<Partial>& parts, const View& out, const View& lse) {
  std::vector<ConstView> outs;
  std::vector<ConstView> lses;
  for (const Partial& part : parts) {
    outs.emplace_back(part.out);
    lses.emplace_back(part.lse);
  }
  merge(outs, lses, out, lse);
}

Partial join(const std::vector<Partial>& parts) {
  Partial whole{{kFloat32, shape_of(parts[0].out)}, {kFloat32, shape_of(parts[0].lse)}};
  merge_into(parts, whole.out, whole.lse);
  return whole;
}

Partial constant(double out, double lse) {
  return {array_of(kFloat32, {3, 2, 5}, {out}), array_of(kFloat32, {3, 2}, {lse})};
}

/// Any type and strides. A quarter of its rows are empty, with NaN for their output.
Partial draw_partial(Shape shape, Random& random) {
  const DType dtype = random.pick({kFloat32, kBFloat16, kFloat16});
  Partial part{scattered_array(dtype, shape, random), {}};
  const int64_t dim = shape.back();
  shape.pop_back();
  part.lse = scattered_array(kFloat32, shape, random, false);
  std::vector<double> out;
  std::vector<double> lse = elements(part.lse);
  for (double& row : lse) {
    row = random.one_in(4) ? -kInf : random.normal() * random.pick({1, 20});
    for (int64_t channel = 0; channel < dim; ++channel) {
      out.push_back(row == -kInf ? kNaN : 4 + random.normal());
    }
  }
  fill(part.out, out);
  fill(part.lse, lse);
  return part;
}

TEST(Merge, MatchesTheOracleInAnyOrderAndGrouping) {
  for_each_seed(40, [](uint64_t seed) {
    Random random(seed);
    Shape shape(random.between(1, 3));
    for (int64_t& size : shape) size = random.between(1, 6);
    shape.push_back(random.one_in(8) ? 1024 : random.between(1, 140));
    std::vector<Partial> parts(random.pick({2, 3, 4, 9, 70}));
    std::vector<Result> results;
    results.reserve(parts.size());
    for (Partial& part : parts) results.push_back((part = draw_partial(shape, random)).result());
    const Result expected = merged(results);

    for_each_isa([&] {
      const Array out =
          scattered_array(random.pick({kFloat32, kBFloat16, kFloat16}), shape, random);
      merge_into(parts, out, {});
      EXPECT_TRUE(is_close(out, {}, expected, epsilon({out.dtype})));
      EXPECT_TRUE(out.gaps_untouched());

      random.shuffle(parts);
      const auto middle = parts.begin() + random.between(1, std::ssize(parts) - 1);
      const Partial whole = join({join({parts.begin(), middle}), join({middle, parts.end()})});
      EXPECT_TRUE(is_close(whole.out, whole.lse, expected, 2e-5));
    });
  });
}

TEST(Merge, WeighsByTheNaturalLogarithm) {
  for_each_isa([] {
    for (const double shift : {0.0, -8192.0, 200.0}) {  // exp of the last two is not a float32.
      const Partial whole = join({constant(0, shift), constant(1, shift + 1)});
      const double weight = 1 + std::exp(1);
      const Result expected = constant(std::exp(1) / weight, shift + std::log(weight)).result();
      EXPECT_TRUE(is_close(whole.out, whole.lse, expected, 2e-5));
    }
    const Partial whole = join({constant(0, std::log(2)), constant(1, std::log(8))});
    EXPECT_TRUE(is_close(whole.out, whole.lse, constant(0.8, std::log(10)).result(), 2e-5));
  });
}

TEST(Merge, AnEmptyPartChangesNoBit) {
  Random random(1);
  const Partial part{normal_array(kFloat32, {3, 2, 5}, random),
                     normal_array(kFloat32, {3, 2}, random)};
  const Partial empty = constant(kNaN, -kInf);
  for_each_isa([&] {
    for (const Partial& whole : {join({part}), join({empty, part}), join({part, empty, empty})}) {
      EXPECT_EQ(elements(whole.out), elements(part.out));
      EXPECT_EQ(elements(whole.lse), elements(part.lse));
    }
    const Partial nothing = join({empty, constant(0, -kInf)});
    EXPECT_TRUE(is_close(nothing.out, nothing.lse, constant(0, -kInf).result(), 0));
  });
}

TEST(Merge, NanIsNotMistakenForEmpty) {
  for_each_isa([] {
    const Partial nan = constant(kNaN, kNaN);
    for (const Partial& other : {constant(1, 0), constant(0, -kInf)}) {
      for (const Partial& whole : {join({nan, other}), join({other, nan})}) {
        EXPECT_TRUE(is_close(whole.out, whole.lse, nan.result(), 0));
      }
    }
  });
}

TEST(Merge, MayWriteIntoAnyPartOnManyThreads) {
  const ScopedThreads threads(3);
  for (const size_t target : {0, 2}) {
    Random random(target);
    const Shape shape{40, 8, 128};
    const std::vector<Partial> parts{draw_partial(shape, random), draw_partial(shape, random),
                                     draw_partial(shape, random)};
    const Result expected = merged({parts[0].result(), parts[1].result(), parts[2].result()});
    const Partial& whole = parts[target];
    merge_into(parts, whole.out, whole.lse);
    EXPECT_TRUE(is_close(whole.out, whole.lse, expected, epsilon({whole.out.dtype})));
  }
}

TEST(Merge, RefusesPartsThatDoNotFit) {
  const Partial good = constant(1, 0);
  const Partial whole = constant(7, 7);
  const auto with = [&](const Array& out, const Array& lse) {
    return [=] { merge_into({good, {out, lse}}, whole.out, whole.lse); };
  };
  EXPECT_TRUE(refuses(with({kFloat32, {3, 2, 4}}, good.lse), {"outs", "[3, 2, 4]"}));
  EXPECT_TRUE(refuses(with(good.out, {kFloat32, {2, 3}}), {"lses", "[2, 3]"}));
  EXPECT_TRUE(refuses(with({kFloat32, {3, 2, 5}, {1, 3, 6}}, good.lse), {"outs", "stride"}));
  EXPECT_TRUE(refuses<TypeError>(with({kInt32, {3, 2, 5}}, good.lse), {"outs", "int32"}));
  EXPECT_TRUE(refuses<TypeError>(with(good.out, {kFloat16, {3, 2}}), {"lses", "float16"}));
  EXPECT_TRUE(refuses([&] { merge({}, {}, whole.out); }, {"outs"}));
  const std::vector<ConstView> outs{good.out, good.out};
  const std::vector<ConstView> lses{good.lse};
  EXPECT_TRUE(refuses([&] { merge(outs, lses, whole.out); }, {"lses"}));
  EXPECT_TRUE(refuses([&] { merge_into({good}, whole.out, whole.lse.slice(0, 0, 2)); }, {"lse"}));
  EXPECT_TRUE(is_close(whole.out, whole.lse, constant(7, 7).result(), 0));
}

}  // namespace
}  // namespace splitfuse::test
