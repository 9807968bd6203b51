#pragma once

// The vector layer: this target's primitives, and what is built from them alike on every target.

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include SPLITFUSE_TARGET_HEADER

SPLITFUSE_TARGET_BEGIN

// The optional primitives. Without their capability they are never called, and never defined.
// With `kBf16Dot`, as in avx512_bf16.hpp, and all but the first with `kAmx`:
Floats dot_pairs(Floats a, Floats b, Floats sum);
Floats add_pairs(Floats pairs, Floats sum);
Floats pair_neighbours(Floats first, Floats second);
Floats pair_lanes(Floats first, Floats second);
template <int Run>
Floats round_to_pairs(Floats first, Floats second);
template <int Count>
void load_pairs(const BFloat16* first, const BFloat16* second, Floats (&pairs)[Count]);
// With `kBf16Squares`, as in targets/neon_bf16.hpp:
Floats dot_square(Floats a, Floats b, Floats sum);
// With `kAmx`, as in targets/amx.hpp:
void save_tile_shapes(void* shapes);
void load_tile_shapes(const void* shapes);
void release_tiles();
template <int Tile>
void clear_tile();
template <int Tile, bool Once>
void load_tile(const float* source, int64_t stride);
template <int Tile>
void store_tile(void* target, int64_t stride);
template <Operands Kind, int Sum, int A, int B>
void multiply_tiles();
// With `kByteTables`, as in avx512_pairs.hpp:
void look_up_neighbours(const ByteTable& table, const void* bytes, Floats* pairs);
void look_up_rows(const ByteTable& table, const void* first, const void* second, Floats* pairs);
// With `kInt16Dot`, as in targets/avx2.hpp:
Ints dot_int16(Floats a, Floats b, Ints sum);
Ints widen_to_int16(const void* source);
Bits load_quarter(const void* source);
void pair_rows(Floats first, Floats second, Floats* halves);
Floats pair_int16(Floats first, Floats second);
Floats sqrt(Floats x);
// With 8 lanes too:
Floats look_up_nibbles(const int8_t* table, Bits packed);
Floats widen_in_halves(Floats bytes, bool last);
// With 16 lanes too, as in avx512.hpp:
Floats look_up_int16(const int8_t* table, Bits indices);
Bits zip_int16(const void* first, const void* second);
// With `kPipelines`, as in avx512.hpp:
bool all_below(Floats x, float limit);
// With `kByteDot`, as in avx512_vnni.hpp:
Ints dot_bytes(Floats a, Floats b, Ints sum);
template <bool Whole>
Bits spread_bytes(const void* source);
Floats look_up_int8(Bits table, Bits indices);
// With `kSignedByteDot`, as in targets/neon_bf16.hpp, which also needs a few of those above:
Ints dot_signed_bytes(Ints a, Ints b, Ints sum);
Ints load_half(const void* source);
Ints zip_bytes(Ints first, Ints second);

static_assert(!(Target::kBf16Dot && Target::kSplitsBf16), "split keys are floats, not pairs");
static_assert(!(Target::kBf16Dot && Target::kDoublesSteps));
static_assert(!Target::kPipelines || kLanes >= 8);
static_assert(!Target::kInt16Matrix || (Target::kInt16Dot && kLanes == kAccumulators));

/// Whether any product takes bfloat16 pairs.
inline constexpr bool kHasPairs = Target::kBf16Dot || Target::kAmx;

// Templates, so that a target's own versions win: `fma` for a running sum, a load with two
// uses, and the end of a loop over sums.
template <class = void>
SPLITFUSE_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  return fma(a, b, sum);
}
template <class = void>
SPLITFUSE_INLINE Floats load_once(const float* source) {
  return load(source);
}

template <class Sums>
SPLITFUSE_INLINE void settle(const Sums& /*sums*/) {}

/// A vector's worth of int8, as int16.
template <class = void>
SPLITFUSE_INLINE Halves extend_to_halves(const void* source) {
  return __builtin_convertvector(load<Bytes>(source), Halves);
}
/// Writes the last byte of each lane.
template <class = void>
SPLITFUSE_INLINE void store_bytes(void* target, Ints numbers) {
  store(target, __builtin_convertvector(numbers, Bytes));
}
/// Each lane gets the one of 16 numbers that the last four bits of its index name.
template <class = void>
SPLITFUSE_INLINE Floats look_up(const float* table, Bits indices) {
  Floats found{};
  SPLITFUSE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) found[lane] = table[indices[lane] & 15];
  return found;
}

/// sum + the four products of a lane's bytes, each from 0 to 15, and the signed bytes of `word`.
template <class = void>
SPLITFUSE_INLINE Ints dot_halves(Bits halves, int32_t word, Ints sum) {
  SPLITFUSE_UNROLL
  for (int shift = 0; shift < 32; shift += 8)
    sum += as<Ints>(halves >> shift & 15) * static_cast<int8_t>(word >> shift);
  return sum;
}
/// Writes the numbers whose flag is not 0, and returns their count. It may write a whole vector.
template <class = void>
SPLITFUSE_INLINE int store_chosen(int32_t* target, Ints numbers, Floats flags) {
  int count = 0;
  SPLITFUSE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    target[count] = numbers[lane];
    count += flags[lane] != 0 ? 1 : 0;
  }
  return count;
}

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Both give `b` where either is NaN.
template <class = void>
SPLITFUSE_INLINE Floats max(Floats a, Floats b) {
  return a > b ? a : b;
}
SPLITFUSE_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
SPLITFUSE_INLINE Floats abs(Floats x) { return as<Floats>(as<Bits>(x) & 0x7FFFFFFF); }

/// A float or a pair in every lane.
SPLITFUSE_INLINE Floats load_word(const float* source) {
  return as<Floats>(splat(load<int32_t>(source)));
}

// Conversions. `widen` reads kLanes elements as floats, and `narrow` writes them.

SPLITFUSE_INLINE Floats widen(const float* source) { return load(source); }
SPLITFUSE_INLINE Floats widen(const int8_t* source) {
  return __builtin_convertvector(extend(source), Floats);
}
SPLITFUSE_INLINE void narrow(float* target, Floats value) { store(target, value); }

/// Rounds to a type of 16 bits, in the low half of each lane.
template <class T>
SPLITFUSE_INLINE Bits narrow_to_bits(Floats value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits bits = as<Bits>(value);
    const Bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return as<Ints>(abs(value)) > 0x7F800000 ? Bits{} + 0x7FC0 : rounded;
  } else {
    T halves[kLanes];
    narrow(halves, value);
    return __builtin_convertvector(load<Halves>(halves), Bits);
  }
}

SPLITFUSE_INLINE void narrow(BFloat16* target, Floats value) {
  store(target, __builtin_convertvector(narrow_to_bits<BFloat16>(value), Halves));
}

/// Rounds ties to even and saturates. NaN gives 0.
SPLITFUSE_INLINE void narrow(int8_t* target, Floats value) {
  const Floats bounded = min(splat(127.0F), max(splat(-128.0F), value));
  const Ints whole = as<Ints>(bounded + kRounder);
  store_bytes(target, bounded <= 127.0F ? whole : Ints{});
}

/// As `widen`, where only `count` elements may be left in the row. Lanes past them are 0.
template <class T>
SPLITFUSE_INLINE Floats widen(const T* source, int64_t count) {
  if (count >= kLanes) return widen(source);
  T padded[sizeof(Floats) / sizeof(T)];
  store(padded, load_first(source, count * int64_t{sizeof(T)}));
  return widen(padded);
}

template <class T>
SPLITFUSE_INLINE void narrow(T* target, Floats value, int64_t count) {
  if (count >= kLanes) return narrow(target, value);
  T padded[sizeof(Floats) / sizeof(T)] = {};
  narrow(padded, value);
  store_first(target, load(padded), count * int64_t{sizeof(T)});
}

// Moves across lanes.

using LaneIndices = std::make_integer_sequence<int, kLanes>;

/// Lane i gets i / Repeat.
template <int Repeat, int... Lane>
SPLITFUSE_INLINE Ints counting(std::integer_sequence<int, Lane...> /*lanes*/) {
  return Ints{(Lane / Repeat)...};
}

/// Lane i gets x[i / Repeat].
template <int Repeat, class Vector, int... Lane>
SPLITFUSE_INLINE Vector stretch(Vector x, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (Lane / Repeat)...);
}

/// Two vectors' worth of neighbours, by their parity.
struct EvenOdd {
  Floats even;
  Floats odd;
};

/// By the parity of their runs of `Run` lanes.
template <int Run = 1, int... Lane>
SPLITFUSE_INLINE EvenOdd unzip(Floats first, Floats second,
                               std::integer_sequence<int, Lane...> /*lanes*/) {
  return {__builtin_shufflevector(first, second, (Lane + Lane / Run * Run)...),
          __builtin_shufflevector(first, second, (Lane + Lane / Run * Run + Run)...)};
}

/// Undoes `unzip`, in place.
template <int Run = 1, class Vector, int... Lane>
SPLITFUSE_INLINE void zip(Vector& even, Vector& odd,
                          std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int kCount = sizeof...(Lane);
  constexpr auto kSource = [](int lane) {
    return lane / (2 * Run) * Run + lane % Run + lane / Run % 2 * kCount;
  };
  const Vector first = __builtin_shufflevector(even, odd, kSource(Lane)...);
  odd = __builtin_shufflevector(even, odd, kSource(Lane + kCount)...);
  even = first;
}

/// Of a and b as the rows of a matrix, transposes each 2 x 2 square of blocks `Size` lanes wide.
template <int Size, class Vector, int... Lane>
SPLITFUSE_INLINE void exchange(Vector& a, Vector& b,
                               std::integer_sequence<int, Lane...> /*lanes*/) {
  const Vector upper =
      __builtin_shufflevector(a, b, ((Lane & Size) != 0 ? kLanes + Lane - Size : Lane)...);
  b = __builtin_shufflevector(a, b, ((Lane & Size) != 0 ? kLanes + Lane : Lane + Size)...);
  a = upper;
}

template <int Size = kLanes / 2>
SPLITFUSE_INLINE void transpose(Floats (&rows)[kLanes]) {
  SPLITFUSE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Size) == 0) exchange<Size>(rows[row], rows[row + Size], LaneIndices{});
  }
  if constexpr (Size > 1) transpose<Size / 2>(rows);
}

/// From `Count` vectors to their lanes in turn: from [row][key] to the order of scores, [key][row].
template <int Count, int Stage = 1>
SPLITFUSE_INLINE void interleave(Floats (&rows)[Count]) {
  if constexpr (Count == kLanes) {
    transpose(rows);
  } else if constexpr (Stage < Count) {
    Floats zipped[Count];
    SPLITFUSE_UNROLL
    for (int row = 0; row < Count / 2; ++row) {
      zipped[2 * row] = rows[row];
      zipped[2 * row + 1] = rows[row + Count / 2];
      zip(zipped[2 * row], zipped[2 * row + 1], LaneIndices{});
    }
    SPLITFUSE_UNROLL
    for (int row = 0; row < Count; ++row) rows[row] = zipped[row];
    interleave<Count, 2 * Stage>(rows);
  }
}

/// In each group of `Group` lanes, adds neighbouring runs of `Run` lanes: those of a, then of b.
template <int Run, int Group, class Vector, int... Lane>
SPLITFUSE_INLINE Vector add_neighbours(Vector a, Vector b,
                                       std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr auto kEven = [](int lane) {
    const int index = lane % (Group / 2);
    return lane % Group / (Group / 2) * kLanes + lane / Group * Group + index + index / Run * Run;
  };
  // AVX2 can pick lanes from two vectors at once only as floats.
  using Moved = std::conditional_t<kLanes == 8, Floats, Vector>;
  const auto first = as<Moved>(a);
  const auto second = as<Moved>(b);
  return as<Vector>(__builtin_shufflevector(first, second, kEven(Lane)...)) +
         as<Vector>(__builtin_shufflevector(first, second, (kEven(Lane) + Run)...));
}

/// In each group of `Count` lanes, lane i gets the sum of that group of rows[i]. Overwrites `rows`.
/// Most of the moves stay within four lanes, where they are cheapest.
template <int Count, int Left = Count / 2, class Vector>
SPLITFUSE_INLINE Vector sum_each(Vector (&rows)[Count]) {
  constexpr bool kInQuads = Left >= Count / 4;
  SPLITFUSE_UNROLL
  for (int row = 0; row < Left; ++row) {
    rows[row] = add_neighbours<(kInQuads ? 1 : 4), (kInQuads ? 4 : Count)>(
        rows[2 * row], rows[2 * row + 1], LaneIndices{});
  }
  if constexpr (Left > 1) return sum_each<Count, Left / 2>(rows);
  return rows[0];
}

/// Each lane gets the largest of the lanes that lie a multiple of `Period` from it.
template <int Period = 1>
SPLITFUSE_INLINE Floats max_across(Floats x) {
  if constexpr (Period < kLanes) {
    Floats other = x;
    exchange<Period>(x, other, LaneIndices{});
    return max_across<Period * 2>(max(x, other));
  }
  return x;
}

template <int Period = 1, class Vector>
SPLITFUSE_INLINE Vector sum_across(Vector x) {
  if constexpr (Period < kLanes) {
    Vector other = x;
    exchange<Period>(x, other, LaneIndices{});
    return sum_across<Period * 2>(x + other);
  }
  return x;
}

SPLITFUSE_TARGET_END
