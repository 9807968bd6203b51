#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "support/array.hpp"

namespace splitfuse::test {
namespace {

/// One term of a softmax. A sink logit has no value.
struct Term {
  double score;
  const double* value;
};

/// Adds the softmax-weighted values to `out`, and returns the LSE.
double weigh(const std::vector<Term>& terms, double* out, int64_t dim) {
  double largest = -kInf;
  for (const Term& term : terms) {
    if (std::isnan(term.score) || term.score > largest) largest = term.score;
  }
  if (largest == -kInf) return -kInf;
  double sum = 0;
  for (const Term& term : terms) {
    const double weight = std::exp(term.score - largest);
    sum += weight;
    if (term.value == nullptr) continue;
    for (int64_t channel = 0; channel < dim; ++channel)
      out[channel] += weight * term.value[channel];
  }
  for (int64_t channel = 0; channel < dim; ++channel) out[channel] /= sum;
  return largest + std::log(sum);
}

double norm(const double* row, int64_t dim) {
  return std::sqrt(std::inner_product(row, row + dim, row, 0.0));
}

double distance(const double* a, const double* b, int64_t dim) {
  double sum = 0;
  for (int64_t channel = 0; channel < dim; ++channel) {
    sum += (a[channel] - b[channel]) * (a[channel] - b[channel]);
  }
  return std::sqrt(sum);
}

bool lse_is_right(double actual, double expected, double epsilon) {
  if (std::isnan(expected)) return !std::isfinite(actual) && actual != -kInf;
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= epsilon + 1e-6 * std::abs(expected);
}

}  // namespace

Tensor::Tensor(int64_t num_tokens, int64_t num_heads, int64_t width, double value)
    : tokens(num_tokens), heads(num_heads), dim(width), data(tokens * heads * dim, value) {}

Tensor::Tensor(const ConstView& view) : data(elements(view)) {
  if (!view) return;
  tokens = view.shape[0] * (view.rank == 4 ? view.shape[1] : 1);
  heads = view.rank == 2 ? 1 : view.shape[view.rank - 2];
  dim = view.shape[view.rank - 1];
}

Tensor Tensor::slice(int64_t begin, int64_t end) const {
  Tensor part(end - begin, heads, dim);
  std::copy(row(begin, 0), row(end, 0), part.data.begin());
  return part;
}

bool sees(int64_t query, int64_t key, bool causal, const Window& window) {
  if (causal && key > query) return false;
  return query - key < window.size().value_or(INT64_MAX) &&
         query - key <= window.left().value_or(INT64_MAX) &&
         key - query <= window.right().value_or(INT64_MAX);
}

Result attend(const Tensor& q, const Tensor& k, const Tensor& v, const OracleOptions& options) {
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.dim)));
  Result result{Tensor(q.tokens, q.heads, v.dim), {}};
  std::vector<Term> terms;
  for (int64_t query = 0; query < q.tokens; ++query) {
    const int64_t q_position =
        options.q_positions.empty() ? k.tokens - q.tokens + query : options.q_positions[query];
    for (int64_t head = 0; head < q.heads; ++head) {
      const int64_t kv_head = head / (q.heads / k.heads);
      const double slope = options.alibi_slopes.empty() ? 0 : options.alibi_slopes[head];
      const auto score = [&](const double* key) {
        const double scaled = scale * std::inner_product(key, key + q.dim, q.row(query, head), 0.0);
        return options.softcap ? *options.softcap * std::tanh(scaled / *options.softcap) : scaled;
      };
      terms.clear();
      for (int64_t key = 0; key < k.tokens; ++key) {
        const int64_t position = options.key_positions.empty() ? key : options.key_positions[key];
        if (!sees(q_position, position, options.causal, options.window)) continue;
        const double bias = options.bias ? options.bias(query, head, key) : 0;
        if (bias == -kInf) continue;
        const double alibi = slope * static_cast<double>(std::abs(q_position - position));
        terms.push_back({score(k.row(key, kv_head)) - alibi + bias, v.row(key, kv_head)});
      }
      for (int64_t sink = 0; sink < options.sink_keys.tokens; ++sink) {
        terms.push_back(
            {score(options.sink_keys.row(sink, kv_head)), options.sink_values.row(sink, kv_head)});
      }
      if (!options.sink_logits.empty()) terms.push_back({options.sink_logits[head], nullptr});
      result.lse.push_back(weigh(terms, result.out.row(query, head), v.dim));
    }
  }
  return result;
}

Result merged(const std::vector<Result>& parts) {
  const Tensor& first = parts.front().out;
  Result whole{Tensor(first.tokens, first.heads, first.dim), {}};
  for (int64_t row = 0; row < first.tokens * first.heads; ++row) {
    std::vector<Term> terms;
    for (const Result& part : parts) {
      if (part.lse[row] != -kInf) terms.push_back({part.lse[row], part.out.row(0, row)});
    }
    whole.lse.push_back(weigh(terms, whole.out.row(0, row), first.dim));
  }
  return whole;
}

double epsilon(std::initializer_list<DType> dtypes) {
  double widest = 2e-5;
  for (const DType dtype : dtypes) {
    if (dtype == DType::kFloat32) continue;
    widest = std::max(widest, dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7);
  }
  return widest;
}

std::string mismatch(const ConstView& out, const ConstView& lse, const Result& expected,
                     double epsilon, Exempt exempt) {
  const Tensor actual(out);
  const std::vector<double> actual_lse = elements(lse);
  const int64_t dim = actual.dim;
  if (actual.data.size() != expected.out.data.size() || dim != expected.out.dim ||
      (lse && actual_lse.size() != expected.lse.size())) {
    return "the shapes differ";
  }
  // What the output's type cannot tell from zero.
  const double underflow = (out.dtype == DType::kFloat16 ? 0x1p-25 : 0x1p-120) * std::sqrt(dim);
  for (int64_t row = 0; row < std::ssize(expected.lse); ++row) {
    const double* got = actual.row(0, row);
    const double* wanted = expected.out.row(0, row);
    const double wanted_lse = expected.lse[row];
    const double size = norm(wanted, dim);
    const double error = distance(got, wanted, dim);
    double allowed = epsilon * size + underflow;
    if (exempt != Exempt::kNothing) {
      allowed = (epsilon + 1e-6 * std::abs(wanted_lse)) * std::max(size, 1.0);
    }
    if (wanted_lse == -kInf) allowed = 0;
    const bool out_is_right =
        std::isfinite(size) ? error <= allowed : !std::isfinite(norm(got, dim));
    if (out_is_right && (!lse || lse_is_right(actual_lse[row], wanted_lse, epsilon))) continue;
    std::ostringstream text;
    text.precision(8);
    text << "token " << row / actual.heads << ", head " << row % actual.heads << ": relative error "
         << error / size << " (allowed " << epsilon << "), out[0] " << got[0] << " (expected "
         << wanted[0] << "), LSE ";
    if (lse) text << actual_lse[row] << ' ';
    text << "(expected " << wanted_lse << ")";
    return text.str();
  }
  return {};
}

}  // namespace splitfuse::test
