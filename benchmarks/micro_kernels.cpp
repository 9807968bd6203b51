// The micro-kernels on one tile that stays in cache: 128 keys of head size 128, in bfloat16.
// Compiled once per instruction set.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "core/buffer.hpp"
#include "cpu/kernels/matrix.hpp"
#include "cpu/kernels/streaming.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse::detail::SPLITFUSE_TARGET {

constexpr int kDim = 128;
constexpr int kKeys = kMaxTileKeys;

/// A page of random keys and values, and a call that reads it.
struct Inputs {
  explicit Inputs(int64_t scratch_bytes) {
    std::mt19937 random(0);
    std::normal_distribution<float> normal;
    const int64_t array_bytes = kKeys * kDim * sizeof(BFloat16);
    numbers.reserve(2 * array_bytes);
    std::generate_n(reinterpret_cast<BFloat16*>(numbers.data()), 2 * kKeys * kDim,
                    [&] { return BFloat16(normal(random)); });
    call.head_dim = call.value_dim = kDim;
    call.scale = 0.1F;
    call.q.dtype = DType::kBFloat16;
    call.cache.keys = {ConstView(numbers.data(), DType::kBFloat16, {1, 1, kKeys, kDim}),
                       kBFloat16Format};
    call.cache.values = call.cache.keys;
    call.cache.values.data += array_bytes;
    scratch.reserve(scratch_bytes);
    std::fill_n(scratch.data(), scratch_bytes, std::byte{0});
  }

  Buffer numbers;
  Buffer scratch;
  Call call;
  int32_t page = 0;
};

enum class Stage { kPack, kScore, kAccumulate };

}  // namespace splitfuse::detail::SPLITFUSE_TARGET

SPLITFUSE_TARGET_BEGIN

template <class Kernel, int Rows, Stage Timed>
void time_stage(benchmark::State& state) {
  using S = Shape<Rows>;
  const Inputs inputs(Workspace(kDim, kDim, kRowStep, Kernel::scratch_words).num_bytes);
  const Workspace work(kDim, kDim, kRowStep, Kernel::scratch_words, inputs.scratch.data());
  const Segment segment{.source = &inputs.call.cache, .pages = &inputs.page, .keys = {0, kKeys}};
  Kernel kernel(inputs.call, work, Rows);
  Prefetcher prefetcher;
  KeyTile tile;
  Block& block = work.blocks[0];
  block.num_rows = block.width = Rows;
  block.seen = Seen::kPlain;
  block.queries = work.rows;
  block.outputs = work.rows + Rows * kDim;

  const auto begin_tile = [&] {
    tile.locate({&segment, segment.keys});
    kernel.begin_tile(tile, Rows, prefetcher, {});
  };
  begin_tile();
  kernel.template score<S>(block, tile, tile.keys);
  while (state.KeepRunning()) {
    if (Timed == Stage::kPack) begin_tile();
    if (Timed == Stage::kScore) kernel.template score<S>(block, tile, tile.keys);
    if (Timed == Stage::kAccumulate) kernel.template accumulate<S>(block, tile, tile.keys);
    benchmark::ClobberMemory();
  }
  state.SetItemsProcessed(state.iterations() * kKeys);
  if (Timed != Stage::kPack) {
    state.counters["FLOP"] = {2.0 * Rows * kKeys * kDim,
                              benchmark::Counter::kIsIterationInvariantRate};
  }
}

SPLITFUSE_TARGET_END

namespace splitfuse::detail::SPLITFUSE_TARGET {
namespace {

template <class Kernel, int Rows>
void add(const std::string& kernel) {
  const std::string name = SPLITFUSE_TARGET_NAME "/" + kernel + "/rows:" + std::to_string(Rows);
  benchmark::RegisterBenchmark((name + "/pack").c_str(), time_stage<Kernel, Rows, Stage::kPack>);
  benchmark::RegisterBenchmark((name + "/score").c_str(), time_stage<Kernel, Rows, Stage::kScore>);
  benchmark::RegisterBenchmark((name + "/softmax_and_values").c_str(),
                               time_stage<Kernel, Rows, Stage::kAccumulate>);
}

[[maybe_unused]] const bool kRegistered = [] {
  if (std::ranges::count(supported_isas(), SPLITFUSE_TARGET_NAME) == 0) return false;
  add<StreamingKernel, 4>("streaming");
  if constexpr (kLanes > 4) add<StreamingKernel, kLanes>("streaming");
  add<MatrixKernel, MatrixKernel::kMaxWidth>("matrix");
  return true;
}();

}  // namespace
}  // namespace splitfuse::detail::SPLITFUSE_TARGET
