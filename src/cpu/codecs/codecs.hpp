#pragma once

// A codec reads a format's rows a vector at a time. It has `reads(rows)`, `of(rows, head)`, and
// calls like those of `Decoder`.

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cpu/codecs/float8.hpp"
#include "cpu/codecs/ggml_blocks.hpp"
#include "cpu/codecs/int4.hpp"
#include "cpu/codecs/pairs.hpp"
#include "cpu/codecs/rows.hpp"

SPLITFUSE_TARGET_BEGIN

/// For a format without a codec: slow, since it decodes whole blocks for each vector.
struct PlainDecoder {
  const Format* format;

  static bool reads(const PagedRows& /*rows*/) { return true; }
  static PlainDecoder of(const PagedRows& rows, int64_t /*head*/) { return {rows.format}; }

  [[gnu::noinline]] Floats operator()(const std::byte* row, int64_t channel,
                                      int64_t dim = INT32_MAX) const {
    float numbers[2 * Format::kMaxBlockChannels + kLanes] = {};
    const int64_t first = round_down(channel, format->block_channels);
    const int64_t end = std::min(dim, round_up(channel + kLanes, format->block_channels));
    format->decode(row + format->bytes_of(first), end - first, numbers);
    return load(numbers + (channel - first));
  }
};

/// Calls use(decoder) for one head of these rows.
template <class Use>
SPLITFUSE_INLINE void with_decoder(const PagedRows& rows, int64_t head, const Use& use) {
  with_first_that_reads<Decoder<BFloat16>, Decoder<Float16>, Decoder<float>, Decoder<int8_t>,
                        ScalingDecoder, BlockDecoder<Q8Block>, BlockDecoder<Q4Block>, Float8Decoder,
                        Int4Decoder, PlainDecoder>(rows, head, use);
}

SPLITFUSE_TARGET_END
