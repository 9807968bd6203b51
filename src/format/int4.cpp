#include "format/int4.hpp"

#include <algorithm>
#include <cmath>

namespace splitfuse::detail {
namespace {

using Four = float __attribute__((vector_size(16)));

constexpr int kNumMagnitudes = 8;
constexpr float kLargestLevel = kInt4Levels[kNumMagnitudes - 1];
/// The levels suit numbers with this root mean square.
constexpr float kUsualLevel = 46.5F;

/// From here on, a magnitude is nearest to level `index`.
constexpr float threshold(int index) {
  return static_cast<float>(kInt4Levels[index - 1] + kInt4Levels[index]) / 2;
}

Four nearest_levels(Four magnitudes) {
  Four levels = Four{} + static_cast<float>(kInt4Levels[0]);
  for (int index = 1; index < kNumMagnitudes; ++index) {
    const auto step = static_cast<float>(kInt4Levels[index] - kInt4Levels[index - 1]);
    levels += magnitudes > threshold(index) ? Four{} + step : Four{};
  }
  return levels;
}

}  // namespace

/// Tries eight factors, and keeps the one whose levels point most nearly along the row. The scale
/// then puts the error at right angles to the row, so that a query that matches a key keeps its
/// score. A row with NaN or infinity gets the scale NaN, so that whoever sees it finds out.
float normalize_int4(float* numbers, int64_t dim) {
  float largest = 0;
  for (int64_t at = 0; at < dim; ++at) largest = std::max(largest, std::abs(numbers[at]));
  float squares = 0;
  for (int64_t at = 0; at < dim; ++at) {
    if (largest != 0) numbers[at] /= largest;
    squares += numbers[at] * numbers[at];
  }
  if (!(squares > 0)) return squares;

  // The last one spares an outlier from clipping.
  const float usual = kUsualLevel / std::sqrt(squares / static_cast<float>(dim));
  Four factors[] = {Four{0.81F, 0.87F, 0.93F, 1.0F} * usual, Four{1.07F, 1.15F, 1.24F} * usual};
  factors[1][3] = kLargestLevel;
  float best_fit = 0;
  float best_factor = 0;
  float best_dot = 0;
  for (const Four factor : factors) {
    Four dots{};
    Four level_squares{};
    for (int64_t at = 0; at < dim; ++at) {
      const Four levels = nearest_levels(factor * std::abs(numbers[at]));
      dots += levels * std::abs(numbers[at]);
      level_squares += levels * levels;
    }
    const Four fits = dots * dots / level_squares;
    for (int lane = 0; lane < 4; ++lane) {
      if (fits[lane] <= best_fit) continue;
      best_fit = fits[lane];
      best_factor = factor[lane];
      best_dot = dots[lane];
    }
  }
  for (int64_t at = 0; at < dim; ++at) numbers[at] *= best_factor;
  return largest * (squares / best_dot);
}

void encode_int4(const float* numbers, int64_t dim, std::byte* row) {
  const auto code_of = [](float number) {
    int code = number < 0 ? kNumMagnitudes : 0;
    for (int index = 1; index < kNumMagnitudes; ++index)
      code += static_cast<int>(std::abs(number) > threshold(index));
    return code;
  };
  for (int64_t at = 0; at < dim / 2; ++at)
    row[at] = static_cast<std::byte>(code_of(numbers[2 * at]) | code_of(numbers[2 * at + 1]) << 4);
}

void decode_int4(const std::byte* row, int64_t dim, float* numbers) {
  for (int64_t at = 0; at < dim; ++at)
    numbers[at] = kInt4Levels[static_cast<int>(row[at / 2]) >> at % 2 * 4 & 15];
}

}  // namespace splitfuse::detail
