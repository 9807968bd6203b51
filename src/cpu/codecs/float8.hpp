#pragma once

#include <array>

#include "cpu/codecs/rows.hpp"
#include "format/float8.hpp"

SPLITFUSE_TARGET_BEGIN

inline bool is_float8(const PagedRows& rows) {
  return rows.format == &kE4m3Format || rows.format == &kE5m2Format;
}

/// Reads either fp8 type by way of float16, which has room for its exponent and its subnormals.
struct Float8Decoder {
  ScalingDecoder channels;  ///< With null pointers if a whole head has one scale.
  bool is_e4m3;

  static bool reads(const PagedRows& rows) { return is_float8(rows); }
  static Float8Decoder of(const PagedRows& rows, int64_t head) {
    return {ScalingDecoder::of(rows, head), rows.format == &kE4m3Format};
  }

  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel) const {
    return decode(row + channel, channel);
  }
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel, int64_t dim) const {
    if (dim - channel >= kLanes) return decode(row + channel, channel);
    std::byte padded[sizeof(Floats)];
    store(padded, load_first(row + channel, dim - channel));
    return decode(padded, channel);
  }

 private:
  SPLITFUSE_INLINE Floats decode(const std::byte* bytes, int64_t channel) const {
    // For e4m3, bit 14 repeats the sign. It is cleared, unless the carry out of a NaN reaches it.
    const Halves shifted = extend_to_halves(bytes) << (is_e4m3 ? 7 : 8);
    const auto top_of_exponent = static_cast<uint16_t>(is_e4m3 ? 0x4000 : 0);
    Float16 halves[kLanes];
    store(halves, shifted ^ ((shifted + 0x80) & top_of_exponent));
    const Floats numbers = widen(halves) * (is_e4m3 ? 256.0F : 1.0F);
    return channels.scale == nullptr ? numbers : channels.apply(numbers, channel);
  }
};

/// For AVX2, where decoding takes as long as the products. It reads e4m3 without scales by channel,
/// two vectors at a time, and leaves their last factor to the sums.
struct WideE4m3Decoder {
  static constexpr bool kIsAvailable = kLanes == 8;

  static bool reads(const PagedRows& rows) {
    return rows.format == &kE4m3Format && rows.channel_scale == nullptr &&
           rows.dim % (2 * kLanes) == 0;
  }

  template <class = void>
  SPLITFUSE_INLINE static Floats nth(const std::byte* row, int64_t channel, int index) {
    using Words = uint16_t __attribute__((vector_size(sizeof(Floats))));
    const Words shifted = as<Words>(widen_to_int16(row + channel + index / 2 * 2 * kLanes)) << 7;
    Float16 halves[2 * kLanes];
    store(halves, shifted ^ ((shifted + 0x80) & 0x4000));
    return widen(halves + index % 2 * kLanes);
  }
};

template <>
inline constexpr int kVectorsPerRead<WideE4m3Decoder> = 2;
template <>
inline constexpr float kSumFactor<WideE4m3Decoder> = 256;

SPLITFUSE_TARGET_END
