#pragma once

// What a warp's lanes do together.

#include <array>
#include <cstdint>

#include "splitfuse/dtype.hpp"

namespace splitfuse::emulator {

float widen(DType element, uint16_t bits);

bool any_lane(bool condition);
float shuffle_xor(float value, int bits);
void load_matrices(uint32_t (&words)[4], const void* row);
void load_transposed(uint32_t (&words)[4], const void* row);
/// PTX leaves the rounding open. This rounds toward 0, the worst case for a long sum.
void multiply_add(DType element, float (&c)[4], const uint32_t (&a)[4], std::array<uint32_t, 2> b);

/// While it is set, `multiply_add` swaps the halves of B, as a GPU would that the kernels misread.
inline bool has_other_fragments = false;

}  // namespace splitfuse::emulator
