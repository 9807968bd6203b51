#include "support/lopsided.hpp"

#include <cmath>

#include "splitfuse/splitfuse.hpp"
#include "support/array.hpp"
#include "support/oracle.hpp"

namespace splitfuse::test {
namespace {

using enum DType;

/// Numbers that both cache types hold exactly, as [keys, 1, dim].
struct Trial {
  Trial(int64_t rows, int64_t num_keys, int64_t width)
      : dim(width), q(1, rows, dim), k(num_keys, 1, dim), v(num_keys, 1, dim) {}

  int64_t dim;
  Tensor q, k, v;
  double scale = 1;
};

double sign(Random& random) { return random.one_in(2) ? 1 : -1; }

/// Flat vectors, whose elements all round the same way. Two kinds of key have nearly one score.
void line_up_scores(Trial& trial, Random& random) {
  const int64_t used[] = {random.between(trial.dim / 2, trial.dim),
                          random.between(trial.dim / 2, trial.dim)};
  const int64_t common = random.between(trial.dim / 4, trial.dim / 2);
  for (int64_t key = 0; key < trial.k.tokens; ++key) {
    std::fill_n(trial.k.row(key, 0), used[key % 2], 64);
    std::fill_n(trial.v.row(key, 0) + key % 2 * trial.dim / 2, trial.dim / 2, 64);
  }
  for (int64_t row = 0; row < trial.q.heads; ++row) {
    double* query = trial.q.row(0, row);
    std::fill_n(query, common, 1);
    // Channels that only one kind of key has, each too small to survive beside the others.
    std::fill(query + common, query + trial.dim, sign(random) * std::exp2(-random.uniform(11, 15)));
  }
  const auto longest = static_cast<double>(std::max(used[0], used[1]) * common);
  trial.scale = random.uniform(30, 64) / (64 * std::sqrt(longest));
}

/// The same with one large channel in each query that no key has, and the other way round.
void hide_scores(Trial& trial, Random& random) {
  const double large = 64;
  for (int64_t key = 0; key < trial.k.tokens; ++key) {
    std::fill_n(trial.k.row(key, 0) + 1, trial.dim - 1, key % 2 == 0 ? large : -large);
    std::fill_n(trial.v.row(key, 0) + key % 2 * trial.dim / 2, trial.dim / 2, large);
  }
  for (int64_t row = 0; row < trial.q.heads; ++row) {
    std::fill_n(trial.q.row(0, row), trial.dim, std::exp2(-random.uniform(14, 17)));
    trial.q.row(0, row)[0] = 1;
  }
  trial.scale = random.uniform(30, 64) / (large * std::sqrt(static_cast<double>(trial.dim)));
}

/// Now and then a key with a random value, and between them faint keys that all have one value.
void line_up_weights(Trial& trial, Random& random) {
  const auto period = random.pick<int64_t>({32, 64, 128});
  for (int64_t key = 0; key < trial.k.tokens; ++key) {
    trial.k.row(key, 0)[0] = key % period == 0 ? 1 : 0;
    for (int64_t channel = 0; channel < trial.dim; ++channel) {
      trial.v.row(key, 0)[channel] = 127 * (key % period == 0 ? sign(random) : 1);
    }
  }
  for (int64_t row = 0; row < trial.q.heads; ++row) trial.q.row(0, row)[0] = random.uniform(9, 12);
}

/// A few channels of random signs, and a faint constant in all the others.
void line_up_values(Trial& trial, Random& random) {
  const int64_t loud = random.between(5, 16);
  const double faint = std::exp2(-random.uniform(5, 8));
  for (int64_t key = 0; key < trial.k.tokens; ++key) {
    for (int64_t channel = 0; channel < trial.dim; ++channel) {
      trial.v.row(key, 0)[channel] = channel < loud ? 64 * sign(random) : faint;
    }
  }
}

Array stored(DType dtype, const Tensor& numbers) {
  std::vector<double> data = numbers.data;
  for (double& number : data) number = dtype == kInt8 ? std::round(number) : number;
  return array_of(dtype, {numbers.tokens, numbers.heads, numbers.dim}, data);
}

}  // namespace

std::string fault_on_lopsided_numbers(Random& random) {
  const int64_t kind = random.between(0, 3);
  const int64_t num_keys = kind < 2 ? 256 : random.pick<int64_t>({1024, 8192});
  Trial trial(random.pick<int64_t>({4, 32}), num_keys, random.pick<int64_t>({64, 128, 256}));
  constexpr std::array kKinds{line_up_scores, hide_scores, line_up_weights, line_up_values};
  kKinds.at(kind)(trial, random);

  const DType cache_type = random.pick({kBFloat16, kInt8});
  const Array q = stored(random.pick({kBFloat16, kFloat32}), trial.q);
  const Array k = stored(cache_type, trial.k);
  const Array v = stored(cache_type, trial.v);
  const Array ones = array_of(kFloat32, {1, 1, 1}, {1});
  const Quantization scales = cache_type == kInt8 ? Quantization{ones} : Quantization{};
  const Array out(q.dtype, shape_of(q));
  const Array lse(kFloat32, {1, q.shape[1]});
  const auto scale = static_cast<float>(trial.scale);
  attention(q, KVCache::wrap_read_only(k, v, {Layout::kNHD, {}, scales, scales}),
            {indices({1}), indices({num_keys})}, out, {}, {.scale = scale, .lse = lse});
  const std::string fault = mismatch(
      out, lse, attend(Tensor(q), Tensor(k), Tensor(v), {.scale = scale}), epsilon({cache_type}));
  if (fault.empty()) return {};
  return "kind " + std::to_string(kind) + ", " + std::to_string(q.shape[1]) + " rows, " +
         std::string(to_string(cache_type)) + ": " + fault;
}

}  // namespace splitfuse::test
