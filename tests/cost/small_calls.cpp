// Makes one small call for callgrind to count. Its only argument names the call.

#include <valgrind/callgrind.h>

#include <map>
#include <string>

#include "splitfuse/splitfuse.hpp"
#include "support/array.hpp"
#include "support/random.hpp"

namespace splitfuse::test {
namespace {

struct Sizes {
  int64_t q_len;
  int64_t kv_len;
  DType cache_type;
};

/// A step of one layer, with 9 / 3 heads of size 64: write, plan and attend.
void count(const Sizes& sizes) {
  set_isa("avx2");  // Valgrind has no AVX-512.
  set_num_threads(1);
  Random random(21);
  const Array q = normal_array(DType::kBFloat16, {sizes.q_len, 9, 64}, random);
  const Array rows = normal_array(DType::kBFloat16, {sizes.kv_len, 3, 64}, random);
  const Array slots = consecutive({sizes.kv_len});
  const Array out(DType::kBFloat16, shape_of(q));
  KVCache cache(sizes.kv_len / 16, 16, 3, 64, sizes.cache_type);
  cache.write(rows, rows, slots);

  const Array q_lens = indices({sizes.q_len});
  const Array kv_lens = indices({sizes.kv_len});
  const Array table = consecutive({1, sizes.kv_len / 16});
  const Batch batch{q_lens, kv_lens, table};
  const auto new_rows = rows.slice(0, 0, sizes.q_len);
  const auto new_slots = slots.slice(0, 0, sizes.q_len);
  Plan plan(batch, cache, 9);
  const auto step = [&] {
    cache.write(new_rows, new_rows, new_slots);
    plan.update(batch);
    plan.run(q, cache, out);
  };
  step();  // The first takes memory.
  CALLGRIND_START_INSTRUMENTATION;
  step();
  CALLGRIND_STOP_INSTRUMENTATION;
}

}  // namespace
}  // namespace splitfuse::test

int main(int argc, char** argv) {
  using enum splitfuse::DType;
  const std::map<std::string, splitfuse::test::Sizes> calls{
      {"overhead", {1, 16, kBFloat16}},   {"decode", {1, 1024, kBFloat16}},
      {"decode-int8", {1, 1024, kInt8}},  {"verify", {3, 1024, kBFloat16}},
      {"prefill", {256, 256, kBFloat16}}, {"prefill-float32", {256, 256, kFloat32}}};
  splitfuse::test::count(calls.at(argc == 2 ? argv[1] : ""));
}
