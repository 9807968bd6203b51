#pragma once

// Byte j has channel 2j in its low half and 2j + 1 in its high one. A half picks one of 16 levels,
// and a number is its level times the row's scale.

#include <array>

#include "format/format.hpp"

namespace splitfuse::detail {

/// Lloyd and Max's levels for normal numbers, which rotated rows are. They have a fifth less
/// squared error than even steps. As whole numbers they enter integer products like int8.
inline constexpr std::array<int8_t, 16> kInt4Levels{6,  18,  31,  44,  58,  75,  96,  127,
                                                    -6, -18, -31, -44, -58, -75, -96, -127};

float normalize_int4(float* numbers, int64_t dim);
void encode_int4(const float* numbers, int64_t dim, std::byte* row);
void decode_int4(const std::byte* row, int64_t dim, float* numbers);

inline constexpr Format kInt4Format{.name = "int4",
                                    .block_channels = 16,
                                    .block_bytes = 8,
                                    .is_coarse = true,
                                    .has_row_scales = true,
                                    .encode = encode_int4,
                                    .decode = decode_int4,
                                    .normalize = normalize_int4};

}  // namespace splitfuse::detail
