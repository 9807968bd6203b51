#include <cmath>
#include <vector>

#include "support/allocations.hpp"
#include "support/harness.hpp"

namespace splitfuse::test {
namespace {

using List = std::vector<int64_t>;
using Values = std::vector<double>;

/// One channel with the weights 1, 10 and 100, so that an output spells the inputs it read.
class Digits : public ::testing::Test {
 protected:
  Values run(const Step& step, const Values& inputs, const ConvolutionOptions& options = {}) {
    const Array out(DType::kFloat32, {std::ssize(inputs), 1});
    convolve(array_of(DType::kFloat32, shape_of(out), inputs), weight, step, state, out, options);
    return elements(out);
  }

  Values feed(int64_t id, const Values& inputs, const ConvolutionOptions& options = {}) {
    return run(sequences.extend(indices({id}), indices({std::ssize(inputs)})), inputs, options);
  }

  Sequences sequences{
      8, 2, {.max_rollback = 2, .conv_width = 3, .num_state_rows = 12, .state_interval = 2}};
  Array weight = array_of(DType::kFloat32, {3, 1}, {1, 10, 100});
  Array memory{DType::kFloat32, {12, 1}};
  View state = memory.slice(0, 0, 12);
};

TEST_F(Digits, TheLastTapTakesTheCurrentToken) {
  EXPECT_EQ(feed(sequences.add(), {1, 2, 3, 4}), (Values{100, 210, 321, 432}));
}

TEST_F(Digits, TheStartRuleAndTheResidualGoByPosition) {
  EXPECT_EQ(feed(sequences.add(), {1, 2, 3, 4}, {.zero_start = true}), (Values{0, 0, 321, 432}));
  const int64_t id = sequences.add();
  EXPECT_EQ(feed(id, {1}, {.residual = true, .zero_start = true}), Values{1});
  EXPECT_EQ(feed(id, {2, 3}, {.residual = true, .zero_start = true}), (Values{2, 324}));
}

TEST_F(Digits, ChunksMayBeShorterThanTheState) {
  const int64_t id = sequences.add();
  EXPECT_EQ(feed(id, {1}), Values{100});
  EXPECT_EQ(feed(id, {2}), Values{210});
  EXPECT_EQ(feed(id, {3, 4}), (Values{321, 432}));
}

TEST_F(Digits, APreemptedRequestStartsFromZerosAndHoldsNoRows) {
  const int64_t id = sequences.add();
  feed(id, {1, 2, 3, 4});
  sequences.truncate(id, 0);
  EXPECT_EQ(sequences.num_free_state_rows(), 12);
  EXPECT_EQ(feed(id, {1}), Values{100});
}

TEST_F(Digits, PrefixHitsAndForksBringTheirState) {
  const int64_t first = sequences.add();
  feed(first, {1, 2, 7});
  sequences.keep_prefix(first, indices({1, 2, 7}));
  sequences.free(first);
  const int64_t hit = sequences.add(indices({1, 2, 3}));
  EXPECT_EQ(feed(hit, {3}), Values{321});
  const int64_t fork = sequences.fork(hit);
  EXPECT_EQ(feed(hit, {4}), Values{432});
  EXPECT_EQ(feed(fork, {8}), Values{832});
}

TEST_F(Digits, RejectedDraftsLeaveNoTrace) {
  const int64_t id = sequences.add();
  feed(id, {1, 2, 3});
  feed(id, {4, 9, 9});
  sequences.accept(indices({id}), indices({0}));
  EXPECT_EQ(feed(id, {5}), Values{543});

  const Step tree = sequences.extend(indices({id}), indices({4}), indices({-1, 0, 0, 2}));
  EXPECT_EQ(run(tree, {6, 9, 7, 9}), (Values{654, 965, 765, 976}));
  sequences.accept(indices({id}), indices({2}));
  EXPECT_EQ(feed(id, {8}), Values{876});
}

TEST_F(Digits, PadRowsAndDummyStepsTouchNoState) {
  const int64_t id = sequences.add();
  Step step = sequences.extend(indices({id}), indices({2}));
  pad(step, 4, 3);
  EXPECT_EQ(run(step, {1, 2, kNaN, kNaN}), (Values{100, 210, 0, 0}));

  const std::vector<std::byte> before = memory.snapshot();
  Step dummy = sequences.extend(indices({}), indices({}));
  pad(dummy, 2, 2);
  EXPECT_EQ(run(dummy, {9, 9}), (Values{0, 0}));
  EXPECT_EQ(memory.snapshot(), before);
  EXPECT_EQ(feed(id, {3}), Values{321});
}

TEST_F(Digits, AHostMayKeepTheStateInPlaceAndStaleRowsAreNotRead) {
  const auto step = [&](int64_t kv_len, const Values& inputs) {
    const Array out(DType::kFloat32, {2, 1});
    convolve(array_of(DType::kFloat32, {2, 1}, inputs), weight,
             {.q_lens = indices({2}), .kv_lens = indices({kv_len})},
             {state, indices({0, 1}, {1, 2}), indices({0, 1})}, out);
    return elements(out);
  };
  EXPECT_EQ(step(2, {1, 2}), (Values{100, 210}));
  EXPECT_EQ(step(4, {3, 4}), (Values{321, 432}));
  EXPECT_EQ(step(2, {1, 2}), (Values{100, 210}));
  EXPECT_EQ(step(1, {kNaN, 1}), (Values{0, 100}));  // Left padding.
}

TEST_F(Digits, RefusesWhatItCannotServeAndWritesNothing) {
  const Array x = array_of(DType::kFloat32, {2, 1}, {3, 4});
  const Array out(DType::kFloat32, {2, 1});
  const Array q_lens = indices({2});
  const Array kv_lens = indices({4});
  const Batch batch{.q_lens = q_lens, .kv_lens = kv_lens};
  const Array reads = indices({0, 1}, {1, 2});
  const auto refused = [&](const ConvolutionState& given, std::string_view words) {
    return refuses([&] { convolve(x, weight, batch, given, out); }, {words});
  };
  const std::vector<std::byte> before = memory.snapshot();
  EXPECT_TRUE(refused({}, "starts at position 2"));
  EXPECT_TRUE(refused({state, indices({-1, 1}, {1, 2})}, "reads[0][0] is -1"));
  EXPECT_TRUE(refused({state, indices({0, 12}, {1, 2})}, "reads[0][1] is 12"));
  EXPECT_TRUE(refused({state, indices({0}, {1, 1})}, "reads has shape [1, 1]"));
  EXPECT_TRUE(refused({state, reads, indices({0, 12})}, "writes[1] is 12"));
  EXPECT_TRUE(refused({View(state.data, DType::kFloat16, {12, 1}), reads}, "state is float16"));
  EXPECT_TRUE(refused({x.slice(0, 0, 2), reads}, "overlaps"));
  EXPECT_TRUE(refuses([&] { convolve(x, weight, batch, {state, reads}, x); }, {"out overlaps x"}));
  EXPECT_TRUE(refuses(
      [&] {
        convolve(x.slice(0, 0, 1), weight, batch, {state, reads}, out.slice(0, 0, 1));
      },
      {"x has 1 rows", "2 tokens"}));

  const Step step = sequences.extend(indices({sequences.add()}), q_lens);
  EXPECT_TRUE(refuses([&] { convolve(x, weight.slice(0, 0, 2), step, state, out); },
                      {"2 taps", "conv_width of 3"}));
  EXPECT_TRUE(refuses([&] { convolve(x, weight, step, {}, out); }, {"state is required"}));
  EXPECT_EQ(memory.snapshot(), before);
  EXPECT_TRUE(std::isnan(get(out, {0, 0})));
}

/// Convolves a request whole and then in chunks, with random types, sizes and strides.
void check_random_request(uint64_t seed) {
  Random random(seed);
  const DType dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  const int64_t channels = random.one_in(8) ? 1100 : random.between(1, 70);
  const int64_t width = random.between(1, 5);
  const int64_t length = random.between(1, 40);
  const ConvolutionOptions options{.residual = random.one_in(2), .zero_start = random.one_in(2)};
  const Array x = scattered_array(dtype, {length, channels}, random);
  const Array weight =
      scattered_array(random.pick({dtype, DType::kFloat32, DType::kBFloat16, DType::kFloat16}),
                      {width, channels}, random);
  fill_normal(x, random);
  fill_normal(weight, random);

  const Array whole = scattered_array(dtype, {length, channels}, random);
  const Array lengths = indices({length});
  convolve(x, weight, {.q_lens = lengths, .kv_lens = lengths}, {}, whole, options);
  const double rounding = dtype == DType::kFloat32   ? 0
                          : dtype == DType::kFloat16 ? 0x1p-11
                                                     : 0x1p-8;
  for (int64_t token = 0; token < length; ++token) {
    const int64_t taps = token >= width - 1 ? width : options.zero_start ? 0 : token + 1;
    for (int64_t channel = 0; channel < channels; ++channel) {
      double sum = options.residual ? get(x, {token, channel}) : 0;
      double magnitude = 1 + std::abs(sum);
      for (int64_t back = 0; back < taps; ++back) {
        const double term =
            get(weight, {width - 1 - back, channel}) * get(x, {token - back, channel});
        sum += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(get(whole, {token, channel}), sum, rounding * std::abs(sum) + 4e-7 * magnitude);
    }
  }
  EXPECT_TRUE(whole.gaps_untouched());

  const ScopedThreads threads(3);
  Sequences sequences(1, length, {.conv_width = width, .num_state_rows = 12});
  const Array state = scattered_array(dtype, {12, channels}, random);
  const Array chunked(dtype, {length, channels});
  const Array id = indices({sequences.add()});
  for (int64_t begin = 0, end = 0; end < length; begin = end) {
    end = random.between(begin, length);
    convolve(x.slice(0, begin, end), weight, sequences.extend(id, indices({end - begin})), state,
             chunked.slice(0, begin, end), options);
  }
  EXPECT_EQ(elements(chunked), elements(whole));
  EXPECT_TRUE(state.gaps_untouched());
}

TEST(Convolution, MatchesItsDefinitionAndIsTheSameInAnyChunks) {
  for_each_isa([] { for_each_seed(60, check_random_request); });
}

TEST(Convolution, ThreadsSaveWholeRowsAndTheLastWriteStays) {
  const ScopedThreads threads(3);
  Random random(0);
  const Array x = normal_array(DType::kFloat32, {64, 1100}, random);
  const Array state(DType::kFloat32, {2, 1100});
  List writes(64);
  for (int64_t token = 0; token < 64; ++token) writes[token] = token % 2;
  const Array lengths = indices({64});
  convolve(x, x.slice(0, 0, 3), {.q_lens = lengths, .kv_lens = lengths},
           {.rows = state.slice(0, 0, 2), .writes = writes}, Array(DType::kFloat32, {64, 1100}));
  EXPECT_EQ(elements(state), elements(x.slice(0, 62, 64)));
}

TEST(Convolution, StepsAllocateNothingInSteadyState) {
  const ScopedThreads threads(2);
  Random random(0);
  const Array x = normal_array(DType::kBFloat16, {16, 2048}, random);
  const Array out(DType::kBFloat16, {16, 2048});
  const Array state(DType::kBFloat16, {32, 2048});
  Sequences sequences(16, 16, {.window = 32, .conv_width = 3, .num_state_rows = 32});
  const List ids = {sequences.add(), sequences.add()};
  List q_lens(2);
  Step step;
  const auto serve = [&] {
    for (int64_t count = 0; count < 25; ++count) {
      q_lens = {1 + count % 8, 1};
      sequences.extend(ids, q_lens, {}, step);
      pad(step, 16, 4);
      convolve(x, x.slice(0, 0, 3), step, state, out);
    }
    for (const int64_t id : ids) sequences.truncate(id, 0);
  };
  serve();
  serve();
  const int64_t before = allocations().count;
  for (int64_t round = 0; round < scaled(40); ++round) serve();
  EXPECT_EQ(allocations().count, before);
}

}  // namespace
}  // namespace splitfuse::test
