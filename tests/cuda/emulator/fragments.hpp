#pragma once

// Which lane holds which number of a matrix. The kernels work that out with index arithmetic of
// their own. Here it is given as shapes and strides, the way that CuTe describes these
// instructions, so that the two cannot share a slip. `make check-cuda-layouts` compares with CuTe.

#include <array>
#include <initializer_list>

namespace splitfuse::emulator {

struct Mode {
  int size;
  int stride;
};

/// The digits of `index`, lowest first, each times its stride.
constexpr int offset_of(int index, std::initializer_list<Mode> modes) {
  int offset = 0;
  for (const Mode mode : modes) {
    offset += index % mode.size * mode.stride;
    index /= mode.size;
  }
  return offset;
}

/// By lane, and by number within the lane.
template <int kCount>
using Fragment = std::array<std::array<int, kCount>, 32>;

template <int kCount>
constexpr Fragment<kCount> fragment(std::initializer_list<Mode> lanes,
                                    std::initializer_list<Mode> numbers) {
  Fragment<kCount> places{};
  for (int lane = 0; lane < 32; ++lane) {
    for (int number = 0; number < kCount; ++number) {
      places[lane][number] = offset_of(lane, lanes) + offset_of(number, numbers);
    }
  }
  return places;
}

// mma.m16n8k16. A place is m + 16 k in A, n + 8 k in B, and m + 16 n in C.
inline constexpr auto kFragmentA = fragment<8>({{4, 32}, {8, 1}}, {{2, 16}, {2, 8}, {2, 128}});
inline constexpr auto kFragmentB = fragment<4>({{4, 16}, {8, 1}}, {{2, 8}, {2, 64}});
inline constexpr auto kFragmentC = fragment<4>({{4, 32}, {8, 1}}, {{2, 16}, {2, 8}});

// ldmatrix.x4. Place p is number p % 8 of the row to which lane p / 8 points.
inline constexpr auto kLoaded = fragment<8>({{32, 2}}, {{2, 1}, {4, 64}});
inline constexpr auto kLoadedTransposed = fragment<8>({{4, 16}, {8, 1}}, {{2, 8}, {4, 64}});

}  // namespace splitfuse::emulator
