#pragma once

#include "cpu/simd/x86.hpp"

#define SPLITFUSE_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#include "cpu/simd/avx512.hpp"

struct splitfuse::detail::avx512::Target : Avx512Base {
  static int preference() { return x86::has_avx512() ? 30 : 0; }
};
