#pragma once

#include "cpu/simd/avx512_bf16.hpp"

struct splitfuse::detail::avx512_bf16::Target : Avx512Base {
  static constexpr bool kBf16Dot = true, kByteDot = true, kByteTables = true;
  static int preference(const Cpu& cpu) {
    if (!cpu.int8_dot || !cpu.bf16_dot) return 0;
    return cpu.has_slow_bf16_dot() ? 25 : 40;
  }
};
