#pragma once

// Reads rows as bfloat16 pairs, where bfloat16 holds their numbers exactly.

#include <bit>
#include <type_traits>

#include "cpu/codecs/float8.hpp"
#include "cpu/codecs/int4.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// fp8 that also becomes bfloat16 through a table, two vectors at a time.
struct Float8Table : Float8Decoder {
  const ByteTable* table;

  static bool reads(const PagedRows& rows) {
    return Target::kByteTables && is_float8(rows) && rows.channel_scale == nullptr &&
           this_cpu().vbmi;
  }
  static Float8Table of(const PagedRows& rows, int64_t head) {
    static constexpr auto kTableOf = [](const Float8& type) {
      ByteTable made{};
      for (int magnitude = 0; magnitude < 128; ++magnitude) {
        const auto word = std::bit_cast<uint32_t>(type.decode(magnitude));
        made.low[magnitude] = word >> 16U;
        made.high[magnitude] = word >> 24U;
      }
      return made;
    };
    static constexpr ByteTable kTables[] = {kTableOf(kE5m2), kTableOf(kE4m3)};
    const Float8Decoder floats = Float8Decoder::of(rows, head);
    return {floats, &kTables[floats.is_e4m3 ? 1 : 0]};
  }
};

/// fp8 as floats, in the order of `UnzippingDecoder`. That takes half the work of `Float8Decoder`.
struct UnzippingFloat8Table {
  const ByteTable* table;

  static bool reads(const PagedRows& rows) {
    return Float8Table::reads(rows) && rows.dim % (4 * kLanes) == 0;
  }
  static UnzippingFloat8Table of(const PagedRows& rows, int64_t head) {
    return {Float8Table::of(rows, head).table};
  }

  template <class = void>
  SPLITFUSE_INLINE Floats nth(const std::byte* row, int64_t channel, int index) const {
    Floats pairs[2];
    look_up_neighbours(*table, row + channel + index / 4 * 4 * kLanes, pairs);
    const auto [even, odd] = unzip_words(as<Bits>(pairs[index / 2 % 2]));
    return index % 2 == 0 ? even : odd;
  }
};

template <>
inline constexpr int kVectorsPerRead<UnzippingFloat8Table> = 4;

/// Whether bfloat16 holds the array's numbers exactly, dynamic scales apart.
inline bool fits_pairs(const PagedRows& rows) {
  return !rows || Decoder<BFloat16>::reads(rows) || Decoder<int8_t>::reads(rows) ||
         Int4Decoder::reads(rows) || Float8Table::reads(rows);
}

/// Calls use(decoder) for one head of rows that fit pairs.
template <class Use>
SPLITFUSE_INLINE void with_exact_decoder(const PagedRows& rows, int64_t head, const Use& use) {
  if constexpr (Target::kByteTables) {
    if (Float8Table::reads(rows)) return use(Float8Table::of(rows, head));
  }
  with_first_that_reads<Decoder<BFloat16>, Decoder<int8_t>, Int4Decoder>(rows, head, use);
}

/// Reads a key as pairs of neighbouring channels.
template <class Decode>
struct PairDecoder {
  static constexpr bool kIsStored = std::is_same_v<Decode, Decoder<BFloat16>>;
  Decode decode;

  static PairDecoder of(const PagedRows& rows, int64_t head) { return {Decode::of(rows, head)}; }

  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word) const {
    if constexpr (kIsStored) return load(row + 4 * word);
    return pair_neighbours(decode(row, 2 * word), decode(row, 2 * word + kLanes));
  }
  /// Where the row may end within the vector. The other lanes are finite.
  SPLITFUSE_INLINE Floats operator()(const std::byte* row, int64_t word, int64_t dim) const {
    if constexpr (kIsStored) return load_first(row + 4 * word, 2 * dim - 4 * word);
    const int64_t second = 2 * word + kLanes;
    return pair_neighbours(decode(row, 2 * word, dim),
                           second < dim ? decode(row, second, dim) : Floats{});
  }
  /// Where the row ends after half a vector of pairs. The other lanes are 0.
  SPLITFUSE_INLINE Floats half(const std::byte* row, int64_t word) const {
    if constexpr (kIsStored) return load_first(row + 4 * word, sizeof(Floats) / 2);
    return pair_neighbours(decode(row, 2 * word), Floats{});
  }
  SPLITFUSE_INLINE Floats nth(const std::byte* row, int64_t word,
                              int index) const requires std::is_same_v<Decode, Float8Table> {
    Floats pairs[2];
    look_up_neighbours(*decode.table, row + 2 * (word + index / 2 * 2 * kLanes), pairs);
    return pairs[index % 2];
  }
};

template <>
inline constexpr int kVectorsPerRead<PairDecoder<Float8Table>> = 2;

/// Vectors of channels of rows[0], paired with those of rows[1].
template <class Decode, int Count>
SPLITFUSE_INLINE void pair_values(Decode decode, const std::byte* const* rows, int64_t channel,
                                  Floats (&pairs)[Count]) {
  if constexpr (std::is_same_v<Decode, Decoder<BFloat16>>) {
    load_pairs(reinterpret_cast<const BFloat16*>(rows[0]) + channel,
               reinterpret_cast<const BFloat16*>(rows[1]) + channel, pairs);
  } else {
    constexpr int kByTable = std::is_same_v<Decode, Float8Table> ? Count / 2 * 2 : 0;
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; ++index) {
      const int64_t at = channel + index * kLanes;
      if (index >= kByTable) {
        pairs[index] = pair_lanes(decode(rows[0], at), decode(rows[1], at));
      } else if constexpr (kByTable != 0) {
        if (index % 2 == 0) look_up_rows(*decode.table, rows[0] + at, rows[1] + at, pairs + index);
      }
    }
  }
}

SPLITFUSE_TARGET_END
