#include "format/sketch.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace splitfuse::detail {

void Sketch::encode(const float* numbers, std::byte* key) const {
  const int dim = (num_words() - 1) * kWordChannels;
  float largest = 0;
  bool is_finite = true;
  for (int at = 0; at < dim; ++at) {
    largest = std::max(largest, std::abs(numbers[at]));
    is_finite &= std::isfinite(numbers[at]);
  }
  const float scale = is_finite ? largest / kMiddle : NAN;
  const bool has_steps = std::isnormal(scale);
  for (int first = 0; first < dim; first += kWordChannels, key += kLineBytes) {
    uint32_t word = 0;
    for (int at = 0; at < kWordChannels && has_steps; ++at) {
      const auto half =
          static_cast<uint32_t>(std::floor(numbers[first + at] / scale + kMiddle + 0.5F));
      word |= half << (at % 4 * 8 + at / 4 * 4);
    }
    std::memcpy(key, &word, sizeof(word));
  }
  std::memcpy(key, &scale, sizeof(scale));
}

void Sketch::copy(const std::byte* from, std::byte* to) const {
  for (int64_t word = 0; word < num_words(); ++word)
    std::memmove(to + word * kLineBytes, from + word * kLineBytes, 4);
}

}  // namespace splitfuse::detail
