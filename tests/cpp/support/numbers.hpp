#pragma once

// The numbers in a test case. They stay within what float32 arithmetic can resolve, as the
// accuracy promise does, so that no row needs an exemption.

#include <cmath>
#include <cstdint>
#include <vector>

#include "support/oracle.hpp"
#include "support/random.hpp"
#include "support/recipe.hpp"

namespace splitfuse::test {

enum class Role : uint8_t { kQuery, kKey, kValue };

/// One row of Q, K or V. It depends on nothing but the arguments.
inline std::vector<double> draw_row(const Recipe& recipe, Role role, uint64_t seed, int64_t token,
                                    int64_t head) {
  Random random(seed, {static_cast<int64_t>(role), token, head});
  std::vector<double> row(role == Role::kValue ? recipe.value_dim : recipe.head_dim);
  for (double& number : row) number = random.normal();

  // In a narrow row all the channels can cancel at once, unless they have a mean.
  const bool holds_values = role == Role::kValue || (role == Role::kKey && recipe.values_in_keys);
  if (holds_values && recipe.value_dim < 32) {
    for (int64_t channel = 0; channel < recipe.value_dim; ++channel) {
      row[channel] = 1 + row[channel] / 4;
    }
  }

  // Scores may be as much larger as the promised error is, since their rounding grows with them.
  const double slack = epsilon({recipe.q_type, recipe.cache_type}) / 0x1p-7;
  if (recipe.numbers == Recipe::Numbers::kOutlierChannels && role != Role::kValue) {
    row[recipe.layer_seed % row.size()] += (role == Role::kKey ? 200 : 50) * std::sqrt(slack);
  }
  if (recipe.numbers == Recipe::Numbers::kPeakedScores && role == Role::kQuery) {
    for (double& number : row) number *= slack < 0.1 ? 3 : 24;
  }
  return row;
}

}  // namespace splitfuse::test
