#pragma once

// Reads rows of int8 and int4 as whole numbers, for integer dot products.
//
// The call gives a vector of int16, in the decoder's own order; `to_order` moves floats likewise.
// `pair` gives two rows' int16 paired channel by channel, and `unpair` sorts the sums of those.
// `bytes` gives a vector of signed bytes in order, or half of one. `unsigned_bytes` adds 128.

#include <type_traits>

#include "cpu/codecs/int4.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// The channels in a vector of int16.
inline constexpr int kInt16Lanes = 2 * kLanes;
inline constexpr uint32_t kByteOffsets = 0x80808080;

struct Int8Integers {
  static constexpr int kBytesPerWord = 2;

  static bool reads(const PagedRows& rows) { return Decoder<int8_t>::reads(rows); }

  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word) const {
    return as<Floats>(widen_to_int16(row + 2 * word));
  }
  SPLITFUSE_INLINE static void to_order(Floats& /*first*/, Floats& /*second*/) {}

  template <int Count>
  SPLITFUSE_INLINE void pair(const std::byte* const* rows, int64_t word,
                             Floats (&pairs)[Count]) const {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; index += 2, word += kLanes)
      pair_rows((*this)(rows[0], word), (*this)(rows[1], word), pairs + index);
  }
  template <int Count>
  SPLITFUSE_INLINE static void unpair(Floats (&sums)[Count]) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; index += 2)
      zip<4>(sums[index], sums[index + 1], LaneIndices{});
  }

  template <bool Whole>
  SPLITFUSE_INLINE static Floats unsigned_bytes(const std::byte* row, int64_t channel) {
    const Floats stored = Whole ? load(row + channel) : load_first(row + channel, kInt16Lanes);
    return as<Floats>(as<Bits>(stored) ^ kByteOffsets);
  }

  template <bool Whole>
  SPLITFUSE_INLINE static Ints bytes(const std::byte* row, int64_t channel) {
    return Whole ? load<Ints>(row + channel) : load_half(row + channel);
  }
};

/// Its order is every fourth channel from 0 on, then from 1, 2 and 3, which takes only shifts.
struct Int4Integers {
  static constexpr int kBytesPerWord = 1;

  static bool reads(const PagedRows& rows) { return Int4Decoder::reads(rows); }

  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word) const {
    const auto shifts = as<Bits>(counting<kLanes / 4>(LaneIndices{}) * 4);
    return look_up_int16(kInt4Levels.data(), load_quarter(row + word) >> shifts);
  }
  SPLITFUSE_INLINE static void to_order(Floats& first, Floats& second) {
    const EvenOdd once = unzip(first, second, LaneIndices{});
    const EvenOdd twice = unzip(once.even, once.odd, LaneIndices{});
    first = twice.even;
    second = twice.odd;
  }

  template <int Count>
  SPLITFUSE_INLINE void pair(const std::byte* const* rows, int64_t word,
                             Floats (&pairs)[Count]) const {
    if constexpr (Count == 4) {  // Pairing them while they are packed is a quarter of the work.
      const Bits packed = zip_int16(rows[0] + word, rows[1] + word);
      SPLITFUSE_UNROLL
      for (int index = 0; index < 4; ++index)
        pairs[index] = look_up_int16(kInt4Levels.data(), packed >> 4 * index);
    } else {
      pair_rows((*this)(rows[0], word), (*this)(rows[1], word), pairs);
    }
  }
  template <int Count>
  SPLITFUSE_INLINE static void unpair(Floats (&sums)[Count]) {
    if constexpr (Count == 4) {
      interleave(sums);
    } else {
      zip<4>(sums[0], sums[1], LaneIndices{});
      zip(sums[0], sums[1], LaneIndices{});
      zip(sums[0], sums[1], LaneIndices{});
    }
  }

  template <bool Whole>
  SPLITFUSE_INLINE static Floats unsigned_bytes(const std::byte* row, int64_t channel) {
    const Bits levels = load_quarter(kInt4Levels.data()) ^ kByteOffsets;
    const Bits packed = spread_bytes<Whole>(row + static_cast<uint64_t>(channel) / 2);
    return look_up_int8(levels, (packed | packed << 4) & 0x0F0F0F0F);
  }

  template <bool Whole>
  SPLITFUSE_INLINE static Ints bytes(const std::byte* row, int64_t channel) {
    const std::byte* first = row + static_cast<uint64_t>(channel) / 2;
    const Ints packed = Whole ? load_half(first) : splat(load<int32_t>(first));
    const Bits indices = as<Bits>(zip_bytes(packed, packed >> 4)) & 0x0F0F0F0F;
    return as<Ints>(look_up_int8(as<Bits>(load_quad(kInt4Levels.data())), indices));
  }
};

/// AVX2 can look up only bytes, so one look-up serves two vectors. Its order is the even channels,
/// then the odd ones.
struct NarrowInt4Integers {
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word) const {
    return widen_in_halves(look_up_nibbles(kInt4Levels.data(), load_quarter(row + word)), false);
  }
  SPLITFUSE_INLINE static Floats nth(const std::byte* row, int64_t word, int index) {
    const auto packed = as<Bits>(load_quad(row + word + index / 2 * 2 * kLanes));
    return widen_in_halves(look_up_nibbles(kInt4Levels.data(), packed), index % 2 == 1);
  }
  SPLITFUSE_INLINE static void to_order(Floats& first, Floats& second) {
    const auto [even, odd] = unzip(first, second, LaneIndices{});
    first = even;
    second = odd;
  }

  SPLITFUSE_INLINE static void pair(const std::byte* const* rows, int64_t word,
                                    Floats (&pairs)[2]) {
    using Words = int16_t __attribute__((vector_size(sizeof(Floats))));
    pair_rows(as<Floats>(load_quarter(rows[0] + word)), as<Floats>(load_quarter(rows[1] + word)),
              pairs);
    const auto levels = as<Words>(look_up_nibbles(kInt4Levels.data(), as<Bits>(pairs[0])));
    pairs[0] = as<Floats>(as<Words>(as<Bits>(levels) << 8) >> 8);
    pairs[1] = as<Floats>(levels >> 8);
  }
  SPLITFUSE_INLINE static void unpair(Floats (&sums)[2]) {
    zip(sums[0], sums[1], LaneIndices{});
    zip(sums[0], sums[1], LaneIndices{});
  }
};

template <>
inline constexpr int kVectorsPerRead<NarrowInt4Integers> = 2;

inline bool has_integers(const PagedRows& rows) {
  constexpr int kStep = Target::kSignedByteDot ? 2 * kInt16Lanes : kInt16Lanes;
  return (Int8Integers::reads(rows) || Int4Integers::reads(rows)) && rows.dim % kStep == 0;
}

template <class Use>
SPLITFUSE_INLINE void with_integers(const PagedRows& rows, const Use& use) {
  using Int4 = std::conditional_t<kLanes == 8, NarrowInt4Integers, Int4Integers>;
  Int4Integers::reads(rows) ? use(Int4()) : use(Int8Integers());
}

SPLITFUSE_TARGET_END
