#pragma once

// Attention as its definition reads, in float64, and the accuracy promise as a check against it.

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "splitfuse/options.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::test {

/// Dense float64, [tokens, heads, dim].
struct Tensor {
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t dim = 0;
  std::vector<double> data;

  Tensor() = default;
  Tensor(int64_t num_tokens, int64_t num_heads, int64_t width, double value = 0);
  /// From [tokens, dim] or [..., heads, dim]. An absent view gives no tokens.
  explicit Tensor(const ConstView& view);

  double* row(int64_t token, int64_t head) { return data.data() + (token * heads + head) * dim; }
  [[nodiscard]] const double* row(int64_t token, int64_t head) const {
    return data.data() + (token * heads + head) * dim;
  }
  /// The tokens [begin, end).
  [[nodiscard]] Tensor slice(int64_t begin, int64_t end) const;
};

struct OracleOptions {
  bool causal = true;
  Window window{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  std::vector<double> alibi_slopes{};
  Tensor sink_keys{};
  Tensor sink_values{};
  std::vector<double> sink_logits{};
  /// Added to a score; -inf hides the key. Masks and trees of drafts are given this way too.
  std::function<double(int64_t query, int64_t head, int64_t key)> bias{};
  /// By default keys count from 0, and the queries are the last positions.
  std::vector<int64_t> q_positions{};
  std::vector<int64_t> key_positions{};
};

struct Result {
  Tensor out;
  std::vector<double> lse;  ///< [tokens, heads]
};

/// Whether causality and the window let a query see a key, given their positions.
bool sees(int64_t query, int64_t key, bool causal, const Window& window);

/// One request: q [queries, q_heads, dim], k [keys, kv_heads, dim], v [keys, kv_heads, value_dim].
Result attend(const Tensor& q, const Tensor& k, const Tensor& v, const OracleOptions& options = {});

/// The result over the keys of all parts.
Result merged(const std::vector<Result>& parts);

/// The promised relative error, which the narrowest of these types sets.
double epsilon(std::initializer_list<DType> dtypes);

/// What the promise exempts: scores too large for float32 to resolve, and values that cancel.
enum class Exempt : uint8_t { kNothing, kHugeScoresAndCancellation };

/// Describes the first row of `out` or `lse` (which may be absent) that breaks the promise, and is
/// empty if none does. A row that should not be finite must not be.
std::string mismatch(const ConstView& out, const ConstView& lse, const Result& expected,
                     double epsilon, Exempt exempt = Exempt::kNothing);

}  // namespace splitfuse::test
