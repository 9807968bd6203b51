#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

namespace splitfuse::test {

/// SplitMix64 with its own distributions: unlike <random>'s, they are the same on every platform,
/// so a seed that fails anywhere fails everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  /// A stream of its own for each list of coordinates.
  Random(uint64_t seed, std::initializer_list<int64_t> coordinates) : state_(seed) {
    for (const int64_t coordinate : coordinates) state_ = bits() + coordinate;
  }
  /// Lets a fuzzer make the choices, a byte or a few for each, until its bytes run out.
  explicit Random(std::span<const uint8_t> choices) : choices_(choices) {}

  uint64_t bits() {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ (mixed >> 30U)) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ (mixed >> 27U)) * 0x94D049BB133111EBU;
    return mixed ^ (mixed >> 31U);
  }

  /// From `least` to `most`, both included.
  int64_t between(int64_t least, int64_t most) {
    const auto range = static_cast<uint64_t>(most - least);
    uint64_t choice = choices_.empty() ? bits() : 0;
    for (uint64_t rest = range; rest != 0 && !choices_.empty(); rest >>= 8U) {
      choice = choice << 8U | choices_.front();
      choices_ = choices_.subspan(1);
    }
    return least + static_cast<int64_t>(choice % (range + 1));
  }

  bool one_in(int64_t count) { return between(1, count) == count; }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, std::ssize(options) - 1)];
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (int64_t last = std::ssize(items) - 1; last > 0; --last) {
      std::swap(items[last], items[between(0, last)]);
    }
  }

  double uniform(double least, double most) {
    return least + (most - least) * static_cast<double>(bits() >> 11U) * 0x1p-53;
  }

  /// Bell-shaped, with mean 0 and variance 1: the sum of four uniform numbers.
  double normal() {
    const uint64_t four = bits();
    const uint64_t sum =
        (four & 0xFFFFU) + (four >> 16U & 0xFFFFU) + (four >> 32U & 0xFFFFU) + (four >> 48U);
    return (static_cast<double>(sum) * 0x1p-16 - 2) * 1.7320508;
  }

 private:
  uint64_t state_ = 0;
  std::span<const uint8_t> choices_;
};

}  // namespace splitfuse::test
