#pragma once

// Seeded operands for the tile products, and a hash of the results.

#include <cstdint>
#include <random>

namespace splitfuse::test::amx {

using Square = uint32_t[16][16];

/// Calls multiply(sums, a, b) on 400 sets of squares. As bfloat16, their numbers are in turn of
/// like size, partly subnormal, too small for a normal product, near overflow, and any bits at all.
/// No sum cancels to between 2^-126 and 2^-125, which Bochs flushes although those are normal.
template <class Multiply>
uint64_t hash_of_products(bool are_floats, const Multiply& multiply) {
  std::mt19937 random(18);
  uint64_t hash = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const auto half = [&](uint32_t least_exponent) {
      const auto bits = static_cast<uint32_t>(random());
      if (trial % 5 == 4) return bits & 0xFFFF;
      return (bits & 0x807F) | (least_exponent + (bits >> 16) % 12) << 7;
    };
    constexpr uint32_t kLeast[][3] = {
        {120, 120, 120}, {0, 0, 220}, {0, 0, 100}, {243, 180, 180}, {}};
    Square squares[3];
    for (int which = 0; which < 3; ++which) {
      for (auto& line : squares[which]) {
        for (uint32_t& word : line) {
          word = half(kLeast[trial % 5][which]);
          word |= half(kLeast[trial % 5][which]) << 16;
        }
      }
    }
    multiply(squares[0], squares[1], squares[2]);
    for (const auto& line : squares[0]) {
      for (const uint32_t word : line) {
        const bool is_nan = are_floats && (word & 0x7FFFFFFF) > 0x7F800000;
        hash = (hash ^ (is_nan ? 0x7FC00000 : word)) * 0x100000001B3;
        hash ^= hash >> 32;
      }
    }
  }
  return hash;
}

}  // namespace splitfuse::test::amx
