#pragma once

// Rounds the operands of both products to 8 bits, for `Products::kInt8`. A word holds four bytes:
// neighbouring channels of a query or a key, or neighbouring keys of a weight or a value.

#include <algorithm>
#include <cmath>

#include "cpu/codecs/rotation.hpp"
#include "cpu/kernels/packing.hpp"

SPLITFUSE_TARGET_BEGIN

/// Rounded numbers are bytes from -127 to 127, or those plus 128 where a product wants no sign.
inline constexpr float kLargestInt8 = 127;
inline constexpr int32_t kUnsignedOffset = 128;

/// Rounds each of x[i] * factor to a byte, and joins the four lane by lane.
SPLITFUSE_INLINE Floats join_bytes(const Floats (&x)[4], Floats factor) {
  const auto byte = [&](int index) { return as<Bits>(fma(x[index], factor, splat(kRounder))); };
  const Bits low = (byte(0) & 0xFF) | (byte(1) << 8 & ~0xFFU);
  const Bits high = (byte(2) << 16 & 0xFFFFFF) | (byte(3) << 24 & ~0xFFFFFFU);
  return as<Floats>((low & 0xFFFF) | (high & ~0xFFFFU));
}

/// Rounds a vector of queries or keys, given as [channel][lane], and returns their steps. NaN shows
/// in those. A rotation comes first, so that an outlier channel does not set them. Calls
/// put(word, signed bytes) for each four channels.
template <class Put>
SPLITFUSE_INLINE Floats round_columns(float* columns, int dim, bool rotates, const Put& put) {
  if (rotates) rotate_columns(columns, dim);
  Floats largest = splat(0x1p-110F);
  Floats nan_check{};
  const auto read = [&](int channel) { return load(columns + channel * kLanes); };
  for (int at = 0; at < dim; at += 4) {
    largest =
        max(max(max(abs(read(at)), abs(read(at + 1))), max(abs(read(at + 2)), abs(read(at + 3)))),
            largest);
    nan_check += ((read(at) + read(at + 1)) + (read(at + 2) + read(at + 3))) * 0.0F;
  }
  const Floats factor = kLargestInt8 / largest;
  for (int at = 0; at < dim; at += 4)
    put(at / 4, join_bytes({read(at), read(at + 1), read(at + 2), read(at + 3)}, factor));
  return largest / kLargestInt8 + nan_check;
}

/// A tile's keys less their mean, as [vector of keys][word][key in the vector].
/// Keys share much, such as a bias, and what they share then takes none of their 8 bits.
class Int8Keys {
 public:
  /// Of a key with so many channels. Tile registers take whole lines, padded with any bytes.
  static int words_for(int channels) {
    return static_cast<int>(round_up(channels / 4, Target::kAmx ? kLine : 1));
  }

  /// stored(key, word) gives a vector of floats. False if a key is not finite.
  /// `columns` is room for a vector of keys.
  template <class Stored>
  [[gnu::noinline]] bool round(const KeyTile& tile, const KeyWords& words, Stored stored,
                               bool rotates, float* columns, float* target) {
    const float* scales = tile.dynamic_key_scales();
    const auto read = [&](int key, int word) {
      const Floats numbers = stored(key, word);
      return scales == nullptr ? numbers : numbers * scales[key];
    };
    for (int word = 0; word < words.stride; word += kLanes) {
      Floats sums[4] = {};
      for (int key = 0; key < tile.size(); key += 4) {
        SPLITFUSE_UNROLL
        for (int index = 0; index < 4; ++index) sums[index] += read(key + index, word);
      }
      store(mean + word, (sums[0] + sums[1] + sums[2] + sums[3]) / static_cast<float>(tile.size()));
    }
    const int panel_words = words_for(words.stride) * kLanes;
    Floats nan_check{};
    for (int first = 0; first < tile.size(); first += kLanes, target += panel_words) {
      for (int word = 0; word < words.stride; word += kLanes) {
        Floats square[kLanes];
        SPLITFUSE_UNROLL
        for (int key = 0; key < kLanes; ++key)
          square[key] = read(first + key, word) - load(mean + word);
        transpose(square);
        SPLITFUSE_UNROLL
        for (int line = 0; line < kLanes; ++line)
          store(columns + (word + line) * kLanes, square[line]);
      }
      const Floats steps =
          round_columns(columns, words.stride, rotates, [&](int word, Floats bytes) {
            store(target + word * kLanes, as<Floats>(as<Bits>(bytes) ^ 0x80808080));
          });
      store(units + first, steps);
      nan_check += steps * 0.0F;
    }
    return sum_across(nan_check)[0] == 0;
  }

  float units[kMaxTileKeys];
  float mean[limits::kMaxHeadDim];
};

/// A tile's values, as [panel of channels][four keys][channel in the panel]. Each channel has its
/// own step, which suits outliers as a rotation would, and lets exact tiles add to the same sums.
class Int8Values {
 public:
  /// stored(key, channel) gives a vector of floats. False if a value is not finite, or is so
  /// much smaller than the others that those steps would swamp it, as that of an attention sink is.
  template <class Stored>
  [[gnu::noinline]] bool round(const KeyTile& tile, Stored stored, float* target) {
    const int keys = tile.size();
    const int dim = tile.source().values.dim;
    const float* scales = tile.dynamic_value_scales();
    const auto read = [&](int key, int channel) {
      const Floats numbers = stored(key, channel);
      return scales == nullptr ? numbers : numbers * scales[key];
    };
    Floats largest[limits::kMaxHeadDim / kLanes];
    std::fill_n(largest, ceil_div(dim, kLanes), splat(0x1p-110F));
    Floats least = splat(kInfinity);
    Floats total{};
    for (int first = 0; first < keys; first += kLanes) {
      Floats squares[kLanes] = {};
      for (int channel = 0; channel < dim; channel += kLanes) {
        Floats top = largest[channel / kLanes];
        SPLITFUSE_UNROLL
        for (int key = 0; key < kLanes; ++key) {
          const Floats numbers = read(first + key, channel);
          squares[key] = fma(numbers, numbers, squares[key]);
          top = max(abs(numbers), top);
        }
        largest[channel / kLanes] = top;
      }
      const Floats by_key = sum_each(squares);
      least = min(by_key, least);
      total += by_key;
    }
    const float mean = sum_across(total)[0] / static_cast<float>(keys);
    if (!std::isnormal(mean) || -max_across(-least)[0] < mean * kLeastSquareShare) return false;

    for (int channel = 0; channel < dim; channel += kLanes) {
      const Floats factor = kLargestInt8 / largest[channel / kLanes];
      store(units + channel, 1 / factor);
      for (int key = 0; key < keys; key += 4) {
        const Floats four[] = {read(key, channel), read(key + 1, channel), read(key + 2, channel),
                               read(key + 3, channel)};
        store(target + value_offset(keys / 4, key / 4, channel), join_bytes(four, factor));
      }
    }
    return true;
  }

  float units[limits::kMaxHeadDim];

 private:
  static constexpr float kLeastSquareShare = 1.0F / 64;
};

SPLITFUSE_TARGET_END
