#pragma once

// Xeons from Cascade Lake on, whose int16 products have twice the rate of their float32 ones.

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "cpu/simd/avx512_pairs.hpp"
#include "cpu/simd/avx512_vnni.hpp"

struct splitfuse::detail::avx512_vnni::Target : XeonBase {
  static constexpr bool kInt16Matrix = true, kByteDot = true, kByteTables = true;
  static int preference(const Cpu& cpu) { return cpu.int8_dot ? 35 : 0; }
};
