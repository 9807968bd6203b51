#pragma once

// Vector code is written once and compiled once per target. It stands between
// SPLITFUSE_TARGET_BEGIN and _END, after its includes, and lands in that target's namespace.
// Compiler flags would not do: they also reach the standard library's inline functions, of which
// the linker keeps any one copy. A target sets SPLITFUSE_LANES and _FEATURES before it includes
// this.

#include <cstdint>

#include "cpu/simd/cpu.hpp"
#include "splitfuse/dtype.hpp"

#define SPLITFUSE_PRAGMA_TEXT(text) _Pragma(#text)
#define SPLITFUSE_PRAGMA(text) SPLITFUSE_PRAGMA_TEXT(text)

// clang-format off
#if !defined(SPLITFUSE_FEATURES)
#define SPLITFUSE_FEATURES_ON
#define SPLITFUSE_FEATURES_OFF
#elif defined(__clang__)
#define SPLITFUSE_FEATURES_ON \
  SPLITFUSE_PRAGMA(clang attribute push(__attribute__((target(SPLITFUSE_FEATURES))), apply_to = function))
#define SPLITFUSE_FEATURES_OFF SPLITFUSE_PRAGMA(clang attribute pop)
#else
#define SPLITFUSE_FEATURES_ON SPLITFUSE_PRAGMA(GCC push_options) SPLITFUSE_PRAGMA(GCC target(SPLITFUSE_FEATURES))
#define SPLITFUSE_FEATURES_OFF SPLITFUSE_PRAGMA(GCC pop_options)
#endif
// clang-format on

// The pragmas come last: GCC 14 drops what follows one of them in the same macro.
#define SPLITFUSE_TARGET_BEGIN                    \
  namespace splitfuse::detail::SPLITFUSE_TARGET { \
  SPLITFUSE_FEATURES_ON
#define SPLITFUSE_TARGET_END \
  }                          \
  SPLITFUSE_FEATURES_OFF

/// For what must dissolve into its caller, so that accumulators stay in registers.
#define SPLITFUSE_INLINE [[gnu::always_inline]] inline
/// Before a loop over registers.
#define SPLITFUSE_UNROLL SPLITFUSE_PRAGMA(GCC unroll 32)

SPLITFUSE_TARGET_BEGIN

inline constexpr int kLanes = SPLITFUSE_LANES;

/// A target's header derives `Target` from this, and overrides what differs. It adds `static int
/// preference(const Cpu&)`: 0 if that CPU cannot run it, and else the highest wins.
struct TargetBase {
  /// Then it must pass the self-check before it serves.
  static constexpr bool kWasOnlyEmulated = false;
  /// Asks the operating system for what it needs. Returns null, or why it may not run.
  static const char* enable() { return nullptr; }

  // Which of the optional primitives it has. `simd.hpp` lists them.
  static constexpr bool kBf16Dot = false;
  static constexpr bool kBf16Squares = false;
  static constexpr bool kAmx = false;
  static constexpr bool kByteTables = false;
  static constexpr bool kInt16Dot = false;
  static constexpr bool kInt16Matrix = false;    ///< Whether many rows use `kInt16Dot` too.
  static constexpr bool kByteDot = false;        ///< For 16 lanes only.
  static constexpr bool kSignedByteDot = false;  ///< For 4 lanes only.

  // The tuning, by default that for Zen 3. Each is explained where it is used.
  static constexpr int kUnroll = 4;
  static constexpr int kSpareVectors = 0;
  static constexpr bool kSplitsBf16 = true, kPacksEarly = true, kFillsAccumulators = true;
  static constexpr bool kLongTiles = false, kConvertsInPassing = false;
  static constexpr bool kPrefetchesInLoops = false, kPrefetchesToL1 = false;
  static constexpr int kPrefetchStreams = 2, kLongTileKeyBytes = 128, kFloatPassRows = 4;
  static constexpr bool kDoublesSteps = false;  ///< See kernels/doubled_steps.hpp.
  static constexpr bool kPipelines = false;     ///< See kernels/pipelined.hpp.
  static constexpr bool kLongSlices = false, kFetchesAcrossHeads = false, kProbesForLead = false;
  static constexpr bool kFixesSmallDim = false, kFetchesWholeTiles = false, kPromotesKeys = true;
  static constexpr bool kShufflesKeys = false;  ///< See kernels/quads.hpp.
  static constexpr int kSliceStreams = kLanes / 2, kBytesAhead = 12 << 10;
  static constexpr int kLongestHitNanoseconds = 90;
};
struct Target;

/// Adding this to a small float rounds it to a whole number, which then stands in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

/// What the rows and the columns of a product of tile registers hold.
enum class Operands : uint8_t { kBFloat16, kUnsignedAndSignedBytes, kSignedAndUnsignedBytes };

/// A bfloat16 number for each of the 128 magnitudes of a byte whose first bit is its sign.
struct ByteTable {
  uint8_t low[128];
  uint8_t high[128];
};

template <class To, class From>
SPLITFUSE_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

/// Loads and stores need no alignment.
template <class Vector = Floats>
SPLITFUSE_INLINE Vector load(const void* source) {
  Vector value;
  __builtin_memcpy(&value, source, sizeof(value));
  return value;
}

template <class Vector>
SPLITFUSE_INLINE void store(void* target, Vector value) {
  __builtin_memcpy(target, &value, sizeof(value));
}

/// Unlike a copy of bytes, this cannot change a pointer or a count, which then stay in registers.
SPLITFUSE_INLINE void store(float* target, Floats value) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Floats)), aligned(4)));  // NOLINT
  *reinterpret_cast<Unaligned*>(target) = value;
}

// x - 0 is x for every x, signed zeros included, so this is only a broadcast.
SPLITFUSE_INLINE Floats splat(float value) { return value - Floats{}; }
SPLITFUSE_INLINE Ints splat(int32_t value) { return value + Ints{}; }

SPLITFUSE_TARGET_END
