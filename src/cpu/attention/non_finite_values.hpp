#pragma once

#include <cmath>

#include "cpu/attention/block.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/codecs/codecs.hpp"

SPLITFUSE_TARGET_BEGIN

/// Whether some of these rows hold only finite numbers. Their scales may be null.
[[gnu::noinline]] inline bool are_finite(const PagedRows& values, int head,
                                         const std::byte* const* rows, const float* scales,
                                         KeyRange keys) {
  Bits nan_check{};
  with_decoder(values, head, [&](auto decode) {
    for (int key = keys.lo; key < keys.hi; ++key) {
      const float zero = scales != nullptr ? scales[key] * 128 * 0 : 0;
      for (int64_t channel = 0; channel < values.dim; channel += kLanes)
        nan_check |= as<Bits>(decode(rows[key], channel, values.dim) * zero);
    }
  });
  return !std::isnan(sum_across(as<Floats>(nan_check))[0]);
}

/// A hidden key has the weight 0, but 0 x NaN is NaN. So where a tile hides keys from some rows,
/// its value rows that are not finite are taken out, and added afterwards for the rows that see
/// them. The other rows run the very same arithmetic as if those values had been finite.
class NonFiniteValues {
 public:
  void clear() { count_ = 0; }
  [[nodiscard]] bool empty() const { return count_ == 0; }

  /// Every row sees the `safe` keys. They always stay, or hidden ones would change their rounding.
  void take_from(KeyTile& tile, KeyRange safe) {
    const KeySource& source = tile.source();
    const auto is_finite = [&](int begin, int end) {
      return are_finite(source.values, tile.head, tile.value_rows, tile.dynamic_value_scales(),
                        {begin, end});
    };
    safe = safe & tile.keys;
    if (safe.empty()) safe = {tile.keys.hi, tile.keys.hi};
    const int safe_from = safe.lo - tile.keys.lo;
    const int safe_to = safe.hi - tile.keys.lo;
    if (is_finite(0, safe_from) && is_finite(safe_to, tile.size())) return;
    for (int key = 0; key < tile.size(); ++key) {
      if ((key >= safe_from && key < safe_to) || is_finite(key, key + 1)) continue;
      taken_[count_++] = {tile.value_rows[key], source.value_scale ? tile.value_scales[key] : 1,
                          key};
      tile.value_rows[key] = kZeroRow;
      tile.value_scales[key] = 0;
    }
  }

  /// The block's sums lie at [row * row_stride + channel * channel_stride].
  void add_to(const Block& block, const KeyTile& tile, KeyRange keys, const float* scores,
              int64_t row_stride, int64_t channel_stride) const {
    const PagedRows& values = tile.source().values;
    float value[limits::kMaxHeadDim];
    for (int index = 0; index < count_; ++index) {
      const auto [stored, scale, key] = taken_[index];
      if (key < keys.lo || key >= keys.hi) continue;
      with_decoder(values, tile.head, [&, row = stored](auto decode) {
        for (int at = 0; at < values.dim; at += kLanes)
          store(value + at, decode(row, at, values.dim));
      });
      for (int row = 0; row < block.num_rows; ++row) {
        const float score = scores[key * block.width + row];
        if (score == -kInfinity) continue;
        const float weight = std::exp2(score - block.max_of(row)) * scale;
        for (int64_t channel = 0; channel < values.dim; ++channel) {
          block.outputs[row * row_stride + channel * channel_stride] += weight * value[channel];
        }
      }
    }
  }

 private:
  struct Taken {
    const std::byte* row;
    float scale;
    int key;
  };

  Taken taken_[kMaxTileKeys];
  int count_ = 0;
};

SPLITFUSE_TARGET_END
