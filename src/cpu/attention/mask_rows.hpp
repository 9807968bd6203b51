#pragma once

// Finds runs of hidden or plain elements in a row of a mask or a bias, at the speed of memory.

#include <cstdint>
#include <cstring>

#include "backend/call.hpp"

namespace splitfuse::detail {

/// The elements whose `care` bits equal `bits`. Both repeat across their 64 bits.
struct Pattern {
  uint64_t bits;
  uint64_t care = ~uint64_t{0};

  /// False, or -inf.
  static Pattern hidden(DType dtype) {
    if (dtype == DType::kBool) return {0};
    if (dtype == DType::kFloat32) return {0xFF800000FF800000};
    return {dtype == DType::kFloat16 ? 0xFC00FC00FC00FC00 : 0xFF80FF80FF80FF80};
  }
  /// True, or a zero of either sign: it leaves a score as it is.
  static Pattern plain(DType dtype) {
    if (dtype == DType::kBool) return {0x0101010101010101};
    return {0, dtype == DType::kFloat32 ? 0x7FFFFFFF7FFFFFFFU : 0x7FFF7FFF7FFF7FFFU};
  }
};

/// One row of a mask or a bias, by position.
class MaskRow {
 public:
  MaskRow(const TokenInput& array, const std::byte* row)
      : row_(row),
        stride_(array.element_stride),
        size_(array.dtype == DType::kBool ? 1 : (array.dtype == DType::kFloat32 ? 4 : 2)) {}

  /// The first position of [begin, end) that does not match, or `end`.
  [[nodiscard]] int64_t skip(Pattern pattern, int64_t begin, int64_t end) const {
    const int64_t step = kChunk / size_;
    while (stride_ == size_ && begin + step <= end && chunk_matches(pattern, begin)) begin += step;
    while (begin < end && matches(pattern, begin)) ++begin;
    return begin;
  }

  /// One past the last position of [begin, end) that does not match, or `begin`.
  [[nodiscard]] int64_t skip_back(Pattern pattern, int64_t begin, int64_t end) const {
    const int64_t step = kChunk / size_;
    while (stride_ == size_ && begin + step <= end && chunk_matches(pattern, end - step))
      end -= step;
    while (begin < end && matches(pattern, end - 1)) --end;
    return end;
  }

 private:
  static constexpr int64_t kChunk = 32;

  template <class Word>
  static uint64_t differences(Pattern pattern, const std::byte* bytes) {
    Word word;
    std::memcpy(&word, bytes, sizeof(word));
    return static_cast<Word>((word ^ pattern.bits) & pattern.care);
  }

  [[nodiscard]] bool chunk_matches(Pattern pattern, int64_t first) const {
    uint64_t any = 0;
    for (int64_t offset = 0; offset < kChunk; offset += 8) {
      any |= differences<uint64_t>(pattern, row_ + first * size_ + offset);
    }
    return any == 0;
  }

  [[nodiscard]] bool matches(Pattern pattern, int64_t position) const {
    const std::byte* element = row_ + position * stride_;
    if (size_ == 1) return differences<uint8_t>(pattern, element) == 0;
    return (size_ == 2 ? differences<uint16_t>(pattern, element)
                       : differences<uint32_t>(pattern, element)) == 0;
  }

  const std::byte* row_;
  int64_t stride_;
  int64_t size_;
};

}  // namespace splitfuse::detail
