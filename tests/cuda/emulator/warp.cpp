#include "emulator/warp.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "emulator/block.hpp"
#include "emulator/fragments.hpp"

namespace splitfuse::emulator {
namespace {

/// Runs kOperation(all the lanes' operands) once.
template <class Operand, void (*kOperation)(const std::array<Operand*, kLanes>&)>
void together(Operand& operand) {
  meet(
      [](std::span<void* const, kLanes> operands) {
        std::array<Operand*, kLanes> lanes;
        for (int lane = 0; lane < kLanes; ++lane)
          lanes[lane] = static_cast<Operand*>(operands[lane]);
        kOperation(lanes);
      },
      &operand);
}

void vote(const std::array<bool*, kLanes>& lanes) {
  const bool any = std::ranges::any_of(lanes, [](const bool* condition) { return *condition; });
  for (bool* condition : lanes) *condition = any;
}

struct Shuffle {
  float given;
  int bits;
  float result = 0;
};

void shuffle(const std::array<Shuffle*, kLanes>& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane]->result = lanes.at(lane ^ lanes[lane]->bits)->given;
  }
}

struct Load {
  uint32_t* words;
  const uint16_t* row;
};

template <const Fragment<8>& kPlaces>
void load(const std::array<Load*, kLanes>& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    expect_shared_chunk(lanes[lane]->row);
    const auto number = [&](int index) -> uint32_t {
      const int place = kPlaces[lane][index];
      return lanes[place / 8]->row[place % 8];
    };
    for (int word = 0; word < 4; ++word) {
      lanes[lane]->words[word] = number(2 * word) | number(2 * word + 1) << 16U;
    }
  }
}

/// By their bits.
template <class Number>
const std::vector<float> kAllNumbers = [] {
  std::vector<float> all(1 << 16);
  for (size_t bits = 0; bits < all.size(); ++bits) {
    all[bits] = static_cast<float>(std::bit_cast<Number>(static_cast<uint16_t>(bits)));
  }
  return all;
}();

float round_toward_zero(double exact) {
  const auto nearest = static_cast<float>(exact);
  const bool went_up = std::abs(nearest) > std::abs(exact) && std::isfinite(nearest);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - (went_up ? 1 : 0));
}

struct Product {
  DType element;
  float* c;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

void multiply(const std::array<Product*, kLanes>& lanes) {
  std::array<double, 16 * 16> a;
  std::array<double, 8 * 16> b;
  std::array<double, 16 * 8> c;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = *lanes[lane];
    const auto number = [&](const uint32_t* words, int index) {
      return widen(own.element, static_cast<uint16_t>(words[index / 2] >> (index % 2 * 16)));
    };
    for (int index = 0; index < 8; ++index) a[kFragmentA[lane][index]] = number(own.a, index);
    for (int index = 0; index < 4; ++index) {
      b[kFragmentB[lane][index]] = number(own.b.data(), has_other_fragments ? index ^ 2 : index);
      c[kFragmentC[lane][index]] = own.c[index];
    }
  }
  for (int n = 0; n < 8; ++n) {
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16; ++m) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int index = 0; index < 4; ++index) {
      lanes[lane]->c[index] = round_toward_zero(c[kFragmentC[lane][index]]);
    }
  }
}

}  // namespace

float widen(DType element, uint16_t bits) {
  return element == DType::kBFloat16 ? kAllNumbers<BFloat16>[bits] : kAllNumbers<Float16>[bits];
}

bool any_lane(bool condition) {
  together<bool, vote>(condition);
  return condition;
}

float shuffle_xor(float value, int bits) {
  Shuffle operand{value, bits};
  together<Shuffle, shuffle>(operand);
  return operand.result;
}

void load_matrices(uint32_t (&words)[4], const void* row) {
  Load operand{words, static_cast<const uint16_t*>(row)};
  together<Load, load<kLoaded>>(operand);
}

void load_transposed(uint32_t (&words)[4], const void* row) {
  Load operand{words, static_cast<const uint16_t*>(row)};
  together<Load, load<kLoadedTransposed>>(operand);
}

void multiply_add(DType element, float (&c)[4], const uint32_t (&a)[4], std::array<uint32_t, 2> b) {
  Product operand{element, c, a, b};
  together<Product, multiply>(operand);
}

}  // namespace splitfuse::emulator
