#pragma once

// A sketch is a rotated 4-bit copy of the keys, on which `skip_mass` weighs them. A page of one
// head is blocks of 16 keys. Each line of a block holds a word of each key, so that a vector of
// scores needs no sum across lanes:
//
//     | channels 0-7 of keys 0 ... 15 | channels 8-15 of keys 0 ... 15 | ... | scales of keys 0 ...
//     15 |
//
// Byte j of a word has channel j in its low half and j + 4 in its high one. A number is
// (half - 7.5) * scale.

#include "format/paged_rows.hpp"

namespace splitfuse::detail {

struct Sketch {
  static constexpr int kBlockKeys = 16;
  static constexpr int kWordChannels = 8;
  static constexpr int64_t kLineBytes = 4 * kBlockKeys;
  static constexpr float kMiddle = 7.5F;
  /// The root mean square of the rounding error, in steps.
  static constexpr float kUsualError = 0.29F;

  /// Of one key, with its scale.
  static int64_t bytes_of(int64_t dim) { return dim / 2 + 4; }

  /// As if each key's bytes were a row, which they are only on average.
  PagedRows rows;

  explicit operator bool() const { return static_cast<bool>(rows); }
  [[nodiscard]] int num_words() const { return static_cast<int>(rows.row_bytes / 4); }

  /// The first word of a key. Its others follow a line apart.
  [[nodiscard]] const std::byte* at(int64_t page, int64_t head, int64_t row) const {
    return rows.at(page, head, row - row % kBlockKeys) + row % kBlockKeys * 4;
  }

  /// A key with NaN or infinity gets the scale NaN, so that it is never skipped.
  void encode(const float* numbers, std::byte* key) const;
  void copy(const std::byte* from, std::byte* to) const;
};

}  // namespace splitfuse::detail
