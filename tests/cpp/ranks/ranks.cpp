#include "ranks/ranks.hpp"

#include <cmath>

namespace splitfuse::test {

Array rows_of(const ConstView& array, std::span<const int64_t> tokens) {
  Shape shape = shape_of(array);
  shape[0] = std::ssize(tokens);
  Array rows(array.dtype, shape);
  for (int64_t row = 0; row < shape[0]; ++row) {
    if (tokens[row] < 0) continue;
    fill(rows.slice(0, row, row + 1), elements(array.slice(0, tokens[row], tokens[row] + 1)));
  }
  return rows;
}

std::vector<double> Steps::ramp(ParallelPlan& plan, double first_value, const RunOptions& options) {
  const int64_t num_rows = plan.num_rows();
  const Array q = array_of(DType::kFloat32, {num_rows, num_q_heads_, kDim}, {0});
  const Array v(DType::kFloat32, {num_rows, cache.geometry().num_kv_heads, kDim});
  for (int64_t row = 0; row < num_rows; ++row) {
    fill(v.slice(0, row, row + 1), {first_value + static_cast<double>(plan.row_positions()[row])});
  }
  const Array out(DType::kFloat32, shape_of(q));
  plan.run(q, v, v, cache, out, options);
  const Array all(DType::kFloat32, {plan.num_tokens(), 1, 1});
  plan.gather(out.slice(1, 0, 1).slice(2, kDim - 1, kDim), all);
  return elements(all);
}

::testing::AssertionResult are_near(const std::vector<double>& actual,
                                    const std::vector<double>& expected) {
  const auto is_near = [](double a, double b) { return std::abs(a - b) <= 2e-5 * std::abs(b); };
  return ::testing::AssertionResult(std::ranges::equal(actual, expected, is_near))
         << ::testing::PrintToString(actual) << " for " << ::testing::PrintToString(expected);
}

}  // namespace splitfuse::test
