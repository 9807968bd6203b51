#pragma once

// The instructions of avx512_bf16, tuned for AMD's Zen 5. Its vector units are twice as wide as
// those of Zen 4, and its L1 cache can wait for several times as many lines.

#include "cpu/simd/avx512_bf16.hpp"

struct splitfuse::detail::avx512_zen5::Target : Avx512Base {
  static constexpr bool kBf16Dot = true, kByteDot = true, kByteTables = true;
  static constexpr bool kPipelines = true, kConvertsInPassing = true, kPrefetchesToL1 = true;
  static constexpr bool kLongSlices = true, kShufflesKeys = true;
  static constexpr int kFloatPassRows = 8, kSliceStreams = 4, kBytesAhead = 16 << 10;
  static int preference(const Cpu& cpu) {
    if (!cpu.int8_dot || !cpu.bf16_dot) return 0;
    return cpu.is_zen5_or_later() ? 45 : 22;
  }
};
