#pragma once

// Single rows: between their stored form and floats.

#include <type_traits>

#include "cpu/simd/simd.hpp"
#include "format/paged_rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// Reads vectors from rows of T. With a `dim`, the row may end within the vector.
template <class T>
struct Decoder {
  using Element = T;

  static bool reads(const PagedRows& rows) {
    return rows.format->element == kDTypeOf<T> && rows.format->decode == nullptr &&
           rows.channel_scale == nullptr;
  }
  static Decoder of(const PagedRows& /*rows*/, int64_t /*head*/) { return {}; }

  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel) const {
    return widen(reinterpret_cast<const T*>(row) + channel);
  }
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel, int64_t dim) const {
    return widen(reinterpret_cast<const T*>(row) + channel, dim - channel);
  }
};

/// The same for one head of an int8 array with static scales. Lanes past `dim` are finite.
struct ScalingDecoder {
  using Element = int8_t;
  const float* scale;
  const float* bias;

  static bool reads(const PagedRows& rows) { return rows.format == &kInt8Format; }
  static ScalingDecoder of(const PagedRows& rows, int64_t head) {
    if (rows.channel_scale == nullptr) return {};
    const int64_t first = head * rows.channel_stride;
    return {rows.channel_scale + first, rows.channel_bias + first};
  }

  template <class... Dim>
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t channel, Dim... dim) const {
    return apply(Decoder<int8_t>()(row, channel, dim...), channel);
  }
  [[nodiscard]] SPLITFUSE_INLINE Floats apply(Floats stored, int64_t channel) const {
    return fma(stored, load(scale + channel), load(bias + channel));
  }
};

/// A shift and a mask: the cheapest way to widen bfloat16.
SPLITFUSE_INLINE EvenOdd unzip_words(Bits words) {
  return {as<Floats>(words << 16), as<Floats>(words & 0xFFFF0000)};
}

/// Reads bfloat16 in pairs of vectors: the even channels, then the odd ones.
struct UnzippingDecoder {
  static bool reads(const PagedRows& rows) {
    return Decoder<BFloat16>::reads(rows) && rows.dim % (2 * kLanes) == 0;
  }
  static UnzippingDecoder of(const PagedRows& /*rows*/, int64_t /*head*/) { return {}; }

  SPLITFUSE_INLINE static Floats nth(const std::byte* row, int64_t channel, int index) {
    const auto [even, odd] = unzip_words(load<Bits>(row + (channel + index / 2 * 2 * kLanes) * 2));
    return index % 2 == 0 ? even : odd;
  }
};

/// A decoder reads whole multiples of this many vectors.
template <class Decode>
inline constexpr int kVectorsPerRead = std::is_same_v<Decode, UnzippingDecoder> ? 2 : 1;

/// Sums of products with what a decoder gives must still be multiplied by this.
template <class Decode>
inline constexpr float kSumFactor = 1;

/// The vector that comes `index` after the one at `channel`, in the decoder's order.
template <class Decode>
SPLITFUSE_INLINE Floats decode_nth(Decode decode, const std::byte* row, int64_t channel,
                                   int index) {
  if constexpr (requires { decode.nth(row, channel, index); }) {
    return decode.nth(row, channel, index);
  } else {
    return decode(row, channel + index * kLanes);
  }
}

template <class... Codecs, class Use>
SPLITFUSE_INLINE void with_first_that_reads(const PagedRows& rows, int64_t head, const Use& use) {
  ((Codecs::reads(rows) && (use(Codecs::of(rows, head)), true)) || ...);
}

template <class Use>
SPLITFUSE_INLINE void with_float_decoder(DType dtype, const Use& use) {
  if (dtype == DType::kBFloat16) return use(Decoder<BFloat16>());
  if (dtype == DType::kFloat16) return use(Decoder<Float16>());
  use(Decoder<float>());
}

template <class Use>
SPLITFUSE_INLINE void with_decoder(DType dtype, const Use& use) {
  dtype == DType::kInt8 ? use(Decoder<int8_t>()) : with_float_decoder(dtype, use);
}

inline void widen_row(const std::byte* source, DType dtype, int64_t dim, float* target) {
  with_decoder(dtype, [=](auto decode) {
    for (int64_t channel = 0; channel < dim; channel += kLanes) {
      narrow(target + channel, decode(source, channel, dim), dim - channel);
    }
  });
}

/// target = factor * source. Adding `zero` = +0 turns -0 into +0, and -0 changes nothing.
template <class T>
SPLITFUSE_INLINE void narrow_scaled(const float* source, int64_t dim, float factor, float zero,
                                    T* target) {
  const auto scaled = [=](Floats numbers) { return fma(numbers, splat(factor), splat(zero)); };
  int64_t at = 0;
  for (; at + kLanes <= dim; at += kLanes) narrow(target + at, scaled(load(source + at)));
  if (at < dim) narrow(target + at, scaled(widen(source + at, dim - at)), dim - at);
}

inline void narrow_scaled_row(const float* source, int64_t dim, float factor, float zero,
                              std::byte* target, DType dtype) {
  with_decoder(dtype, [=]<class T>(Decoder<T> /*decode*/) {
    narrow_scaled(source, dim, factor, zero, reinterpret_cast<T*>(target));
  });
}

inline void narrow_row(const float* source, int64_t dim, std::byte* target, DType dtype) {
  narrow_scaled_row(source, dim, 1.0F, -0.0F, target, dtype);
}

inline void add_row(const std::byte* row, DType dtype, int64_t dim, float weight, float* sum) {
  with_decoder(dtype, [=](auto decode) {
    for (int64_t channel = 0; channel < dim; channel += kLanes) {
      const int64_t left = dim - channel;
      narrow(sum + channel,
             fma(decode(row, channel, dim), splat(weight), widen(sum + channel, left)), left);
    }
  });
}

/// A row with NaN or infinity gets the scale NaN, so that whoever sees it finds out.
inline float normalize_row(float* row, int64_t dim) {
  Floats largest{};
  Floats nan_check{};
  for (int64_t channel = 0; channel < dim; channel += kLanes) {
    const Floats value = widen(row + channel, dim - channel);
    largest = max(abs(value), largest);
    nan_check += value * 0.0F;
  }
  const float scale = max_across(largest)[0] / 127 + sum_across(nan_check)[0];
  for (int64_t channel = 0; channel < dim; channel += kLanes) {
    narrow(row + channel, widen(row + channel, dim - channel) / scale, dim - channel);
  }
  return scale;
}

SPLITFUSE_TARGET_END
