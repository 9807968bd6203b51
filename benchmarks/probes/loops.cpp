// Loops that do nothing but multiply, or nothing but read, to find what the machine can do at best.
// Each returns a number that depends on all its work, so that the compiler keeps the work.

#include "core/buffer.hpp"
#include "cpu/kernels/amx_products.hpp"
#include "measure.hpp"

SPLITFUSE_TARGET_BEGIN

/// Independent sums: enough to hide any CPU's latency, and few enough to stay in registers.
inline constexpr int kProbeChains = kAccumulators * 3 / 2;

/// One step of a chain, from which no product can be hoisted. Arm needs no copy for it.
template <bool Pairs>
SPLITFUSE_INLINE Floats probe_step(Floats operand, Floats sum) {
  if constexpr (Pairs && Target::kBf16Squares) return dot_square(operand, operand, sum);
  if constexpr (Pairs && Target::kBf16Dot) return dot_pairs(operand, operand, sum);
  // VNNI is assembly, which is not hoisted, and a sum that is also an operand would be copied.
  if constexpr (Pairs && Target::kByteDot)
    return as<Floats>(dot_int16(operand, operand, as<Ints>(sum)));
  if constexpr (Pairs && Target::kInt16Matrix)
    return as<Floats>(dot_int16(sum, operand, as<Ints>(sum)));
  return fma(sum, operand, sum);
}

template <bool Pairs>
float multiply_probe(int64_t steps, float factor) {
  const Floats operand = splat(factor);
  Floats sums[kProbeChains];
  SPLITFUSE_UNROLL
  for (int chain = 0; chain < kProbeChains; ++chain) {
    sums[chain] = operand + static_cast<float>(chain);
  }
  for (int64_t step = 0; step < steps; ++step) {
    SPLITFUSE_UNROLL
    for (Floats& sum : sums) sum = probe_step<Pairs>(operand, sum);
  }
  Floats total{};
  SPLITFUSE_UNROLL
  for (const Floats& sum : sums) total += sum;
  return sum_across(total)[0];
}

/// A step is a quarter of a product of tile registers, which takes about as long as one above.
inline float amx_probe(int64_t steps, float factor) {
  float sums[kSquare] = {factor};
  if constexpr (Target::kAmx) {
    const TileShapesScope shapes;
    load_tile<4, false>(sums, kLine);
    load_tile<5, false>(sums, kLine);
    for (int64_t step = 0; step < steps; step += 16) {
      multiply_tiles<Operands::kBFloat16, 0, 4, 5>();
      multiply_tiles<Operands::kBFloat16, 1, 4, 5>();
      multiply_tiles<Operands::kBFloat16, 2, 4, 5>();
      multiply_tiles<Operands::kBFloat16, 3, 4, 5>();
    }
    store_tile<3>(sums, kLine);
  }
  return sums[0];
}

/// In each lane.
inline constexpr int64_t kPairOperations =
    Target::kBf16Squares ? 8 : (Target::kBf16Dot || Target::kInt16Matrix ? 4 : 0);
inline constexpr Probes::Multiply kPairProbe =
    Target::kAmx ? Probes::Multiply{amx_probe, int64_t{kSquare} * kLine}
                 : Probes::Multiply{multiply_probe<true>, kPairOperations* kLanes* kProbeChains};

template <bool ToL1>
uint32_t read_probe(const std::byte* data, int64_t stream_bytes, int streams,
                    int64_t prefetch_bytes) {
  Bits seen{};
  for (int64_t offset = 0; offset < stream_bytes; offset += kCacheLine) {
    const bool prefetch = prefetch_bytes > 0 && offset + prefetch_bytes < stream_bytes;
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* line = data + stream * stream_bytes + offset;
      if (prefetch) __builtin_prefetch(line + prefetch_bytes, 0, ToL1 ? 3 : 2);
      SPLITFUSE_UNROLL
      for (size_t part = 0; part < kCacheLine; part += sizeof(Bits))
        seen |= load<Bits>(line + part);
    }
  }
  uint32_t all = 0;
  for (int lane = 0; lane < kLanes; ++lane) all |= seen[lane];
  return all;
}

inline constexpr Probes kProbes{
    .floats = {multiply_probe<false>, int64_t{2} * kLanes* kProbeChains},
    .pairs = kPairProbe,
    .read = read_probe<false>,
    .read_prefetching_to_l1 = read_probe<true>,
};

SPLITFUSE_TARGET_END

[[maybe_unused]] const auto kAdded = splitfuse::detail::probes_by_isa().emplace(
    SPLITFUSE_TARGET_NAME, &splitfuse::detail::SPLITFUSE_TARGET::kProbes);
