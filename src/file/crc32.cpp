#include "file/crc32.hpp"

#include <array>

namespace splitfuse::detail {
namespace {

constexpr uint32_t kPolynomial = 0xEDB88320;
constexpr size_t kStride = 16;

/// [n][b] is what byte b adds to the remainder when n more bytes follow it.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, kStride> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit)
        remainder = remainder >> 1U ^ (remainder & 1U) * kPolynomial;
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

uint32_t extend_crc32(uint32_t crc, std::span<const std::byte> bytes) {
  uint32_t remainder = ~crc;
  // The look-ups of one stride do not wait for each other.
  for (; bytes.size() >= kStride; bytes = bytes.subspan(kStride)) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (size_t index = 0; index < kStride; ++index) {
      const uint32_t carried = index < 4 ? remainder >> (8 * index) & 0xFFU : 0;
      next ^= kTables[kStride - 1 - index][std::to_integer<uint32_t>(bytes[index]) ^ carried];
    }
    remainder = next;
  }
  for (const std::byte byte : bytes) {
    remainder = remainder >> 8U ^ kTables[0][(remainder ^ std::to_integer<uint32_t>(byte)) & 0xFFU];
  }
  return ~remainder;
}

}  // namespace splitfuse::detail
