#pragma once

// Takes the place of src/cuda/kernels/primitives.hpp, which says what each function does.

#include <cmath>

#include "emulator/block.hpp"
#include "emulator/warp.hpp"

#define SPLITFUSE_DEVICE inline
#define SPLITFUSE_UNROLLED
#define SPLITFUSE_ROLLED

namespace splitfuse::detail::cuda {

template <class Body, int kResidentBlocks>
const void* entry_of() {
  using Arguments = typename Body::Arguments;
  static const emulator::Entry kEntry{
      [](const void* arguments) { Body::run(*static_cast<const Arguments*>(arguments)); },
      sizeof(Arguments)};
  return &kEntry;
}

using emulator::any_lane;
using emulator::any_thread;
using emulator::block_index;
using emulator::copy_async;
using emulator::load_matrices;
using emulator::load_transposed;
using emulator::num_blocks;
using emulator::shared_memory;
using emulator::shuffle_xor;
using emulator::sync_block;
using emulator::thread_index;
using emulator::wait_for_copies;

inline float fast_exp2(float power) { return power < -126 ? 0 : std::exp2(power); }

template <DType kElement>
uint32_t pack(float low, float high) {
  using Number = std::conditional_t<kElement == DType::kBFloat16, BFloat16, Float16>;
  return Number(low).bits | static_cast<uint32_t>(Number(high).bits) << 16U;
}

template <DType kElement>
float widen(uint16_t bits) {
  return emulator::widen(kElement, bits);
}

template <DType kElement>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::multiply_add(kElement, c, a, {b0, b1});
}

}  // namespace splitfuse::detail::cuda
