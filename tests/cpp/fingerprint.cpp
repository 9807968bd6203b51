// Prints a hash of the results and the caches' contents on each instruction set. A change that
// should keep every bit keeps these lines: compare `make fingerprint` before and after.

#include <cstdio>
#include <functional>
#include <string_view>

#include "support/case.hpp"

namespace splitfuse::test {
namespace {

struct Hash {
  void add(std::span<const std::byte> bytes) {
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    value = value * 1000003 + std::hash<std::string_view>()(text);
  }
  size_t value = 0;
};

void add_case(const Recipe& recipe, Hash& results, Hash& contents) {
  const Case step(recipe);
  step.attend();
  results.add(step.out_array.memory());
  results.add(step.lse_array.memory());

  const KVCache cache = step.cache();
  const CacheGeometry& sizes = cache.geometry();
  const int64_t count = std::min<int64_t>(sizes.num_pages * sizes.page_size, 64);
  const Array k(DType::kFloat32, {count, sizes.num_kv_heads, sizes.head_dim});
  const Array v(DType::kFloat32, {count, sizes.num_kv_heads, sizes.value_dim});
  cache.read(consecutive({count}), k, v);
  KVCache copy(1, 64, sizes.num_kv_heads, sizes.head_dim, cache.dtype(), {sizes.value_dim});
  for (const bool is_copied : {false, true}) {
    if (is_copied) copy.write(k, v, consecutive({count}));
    if (is_copied) copy.read(consecutive({count}), k, v);
    // Which NaN comes out depends on the compiler's order of operands.
    for (const Array& rows : {k, v}) {
      std::vector<double> numbers = elements(rows);
      for (double& number : numbers) number = number == number ? number : kInf;
      contents.add(std::as_bytes(std::span(numbers)));
    }
  }
}

/// Random options reach every path, and models' shapes the tuned ones at full size.
std::vector<Recipe> recipes(int count) {
  using enum DType;
  std::vector<Recipe> all;
  for (int seed = 0; seed < count; ++seed) {
    Random random(seed);
    all.push_back(draw_recipe(random, 2'000'000));
  }
  for (const DType cache_type : {kFloat32, kBFloat16, kFloat16, kInt8}) {
    for (const DType q_type : {kFloat32, kBFloat16}) {
      for (const int mask_axes : {0, 2}) {
        all.push_back({.requests = {{1, 2500, 1}, {2, 600, 2}, {4, 300, 3}, {70, 400, 4}},
                       .q_type = q_type,
                       .cache_type = cache_type,
                       .group = 4,
                       .head_dim = 128,
                       .value_dim = 128,
                       .mask_axes = mask_axes});
      }
    }
  }
  return all;
}

}  // namespace
}  // namespace splitfuse::test

int main(int argc, char** argv) {
  using namespace splitfuse::test;  // NOLINT(google-build-using-namespace)
  for (const std::string_view name : splitfuse::supported_isas()) {
    splitfuse::set_isa(name);
    Hash results;
    Hash contents;
    for (const Recipe& recipe : recipes(argc > 1 ? std::atoi(argv[1]) : 1000)) {
      add_case(recipe, results, contents);
    }
    std::printf("%-12s results %016zx  caches %016zx\n", name.data(), results.value,
                contents.value);
  }
}
