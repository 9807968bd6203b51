#pragma once

// Each of the two products multiplies floats or, at twice the rate, bfloat16 pairs. This decides.

#include <type_traits>

#include "backend/call.hpp"
#include "cpu/attention/key_tile.hpp"
#include "cpu/codecs/codecs.hpp"

SPLITFUSE_TARGET_BEGIN

/// sum + a * b
template <bool Pairs>
SPLITFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  if constexpr (Pairs) {
    return dot_pairs(a, b, sum);
  } else {
    return add_product(a, b, sum);
  }
}

/// Integer sums take pairs of int16.
template <bool Pairs>
requires Pairs SPLITFUSE_INLINE Ints multiply_add(Floats a, Floats b, Ints sum) {
  return dot_int16(a, b, sum);
}

/// Whether bfloat16 holds every key of the call exactly.
inline bool all_keys_fit_pairs(const Call& call) {
  return fits_pairs(call.cache.keys) && fits_pairs(call.sinks.keys) &&
         fits_pairs(call.new_kv.keys) && !call.converts_rows();
}

/// Only where nothing is rounded: an outlier channel would magnify the error.
inline bool keys_in_pairs(const Call& call) {
  return Target::kBf16Dot && call.q.dtype == DType::kBFloat16 && !call.basis.rotates &&
         all_keys_fit_pairs(call);
}

/// Rounding the weights costs a row about 2e-3, which the promise for these caches allows.
/// Short rows cancel too often by chance for that.
inline bool values_in_pairs(const Call& call, const KeySource& source) {
  return Target::kBf16Dot && call.value_dim >= 32 && fits_pairs(call.cache.values) &&
         fits_pairs(source.values);
}

/// Whether operands may become int16. Only the promise for coarse formats has room for that. Short
/// rows cancel too often by chance.
inline bool may_round(const Call& call) {
  return (call.cache.keys.format->is_coarse || call.cache.values.format->is_coarse) &&
         call.value_dim >= 32 && call.value_dim % kLanes == 0;
}

/// Calls use(pairs, decoder) for a part of the keys, with `pairs` as a constant.
template <bool MayPair = Target::kBf16Dot, class Use>
SPLITFUSE_INLINE void with_keys(const PagedRows& paged, int64_t head, bool pairs, const Use& use) {
  if constexpr (MayPair) {
    if (pairs) {
      return with_exact_decoder(paged, head, [&]<class Decode>(Decode decode) {
        use(std::true_type(), PairDecoder<Decode>{decode});
      });
    }
  }
  with_decoder(paged, head, [&](auto decode) { use(std::false_type(), decode); });
}

/// The same for the tile's values.
template <bool MayPair = Target::kBf16Dot, class Use>
SPLITFUSE_INLINE void with_values(const KeyTile& tile, bool pairs, const Use& use) {
  const PagedRows& paged = tile.source().values;
  if constexpr (MayPair) {
    if (pairs)
      return with_exact_decoder(paged, tile.head,
                                [&](auto decode) { use(std::true_type(), decode); });
  }
  with_decoder(paged, tile.head, [&](auto decode) { use(std::false_type(), decode); });
}

template <class Decode>
inline constexpr bool kIsUnzipping =
    std::is_same_v<Decode, UnzippingDecoder> || std::is_same_v<Decode, UnzippingFloat8Table>;

/// Where memory is the limit, a burst is best asked for in each round, even if that repeats it.
/// That is worth 7% of a decode on Ice Lake. With fp8, arithmetic is the limit.
template <class Decode>
inline constexpr int kRoundsPerBurst = std::is_same_v<Decode, UnzippingFloat8Table> ? 2 : 1;

/// `load_values` gives each two vectors unzipped in runs of this many channels, or in order for 0.
template <bool Pairs, class Decode>
inline constexpr int kUnzippedRun = kIsUnzipping<Decode>                                ? 1
                                    : Pairs&& std::is_same_v<Decode, Decoder<BFloat16>> ? 4
                                                                                        : 0;

/// Vectors of channels of rows[0], paired with those of rows[1] if `Pairs`.
template <bool Pairs, class Decode, int Count>
SPLITFUSE_INLINE void load_values(Decode decode, const std::byte* const* rows, int64_t channel,
                                  Floats (&values)[Count]) {
  if constexpr (Pairs) {
    pair_values(decode, rows, channel, values);
  } else if constexpr (Count == 1) {  // It may be the second of two that a decoder reads together.
    values[0] = decode(rows[0], channel);
  } else {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; ++index)
      values[index] = decode_nth(decode, rows[0], channel, index);
  }
}

SPLITFUSE_TARGET_END
