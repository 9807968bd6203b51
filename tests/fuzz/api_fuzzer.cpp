// A libFuzzer target. An input draws a valid call and damages up to three of its arguments. The
// library must give the oracle's result for the call as it then stands, or throw an `Error` with
// nothing written. Some inputs instead draw numbers that aim at the guards of the int16 products.
// SPLITFUSE_FUZZ_VERBOSE prints each case, for replaying one.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <span>
#include <string>

#include "damage.hpp"
#include "support/case.hpp"
#include "support/lopsided.hpp"

namespace splitfuse::test {
namespace {

void note(const std::string& text) {
  static const bool verbose = std::getenv("SPLITFUSE_FUZZ_VERBOSE") != nullptr;
  if (verbose) std::puts(text.c_str());
}

void expect_no(const std::string& fault) {
  if (fault.empty()) return;
  std::fflush(stdout);
  std::fprintf(stderr, "With %s: %s\n", std::string(isa()).c_str(), fault.c_str());
  std::abort();
}

bool accepts(bool damaged, const std::function<void()>& call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    note(error.what());
    if (!damaged) expect_no(std::string("a valid call was refused: ") + error.what());
    return false;
  }
}

void expect_untouched(const Array& array) {
  const auto is_fresh = [](std::byte byte) { return byte == std::byte{0xFF}; };
  if (!std::ranges::all_of(array.memory(), is_fresh)) expect_no("a refused call wrote its output");
}

void fuzz_attention(Random& shape, Random& harm, int64_t num_faults) {
  Recipe recipe = draw_recipe(shape, shape.one_in(16) ? 2'000'000 : 100'000);
  if (num_faults != 0 && recipe.storage == Recipe::Storage::kOwned) {
    recipe.storage = Recipe::Storage::kWrapped;  // Only then does the library see a damaged cache.
  }
  note(describe(recipe));
  set_num_threads(std::min(recipe.threads, 2));
  Case call(recipe);
  for (int64_t fault = 0; fault < num_faults; ++fault) damage(call, harm);

  if (!accepts(num_faults != 0, [&] { call.attend(); })) {
    expect_untouched(call.out_array);
    expect_untouched(call.lse_array);
    return;
  }
  const Exempt exempt = num_faults == 0 ? Exempt::kNothing : Exempt::kHugeScoresAndCancellation;
  expect_no(mismatch(call.out, call.run.lse, expected_result(call), call.epsilon(), exempt));
}

/// Every slot of a cache, as `read` gives it.
struct Contents {
  explicit Contents(const KVCache& cache) {
    const CacheGeometry& geometry = cache.geometry();
    const int64_t slots = geometry.num_pages * geometry.page_size;
    const Array keys(DType::kFloat32, {slots, geometry.num_kv_heads, geometry.head_dim});
    const Array values(DType::kFloat32, {slots, geometry.num_kv_heads, geometry.value_dim});
    cache.read(consecutive({slots}), keys, values);
    k = Tensor(keys);
    v = Tensor(values);
  }

  Tensor k;
  Tensor v;
};

void copy_token(const Tensor& source, int64_t from, Tensor& target, int64_t to) {
  if (from < 0 || from >= source.tokens || to < 0 || to >= target.tokens) {
    expect_no("a slot outside the cache was accepted");
  }
  for (int64_t head = 0; head < target.heads; ++head) {
    for (int64_t channel = 0; channel < target.dim; ++channel) {
      target.row(to, head)[channel] = source.row(from, head)[channel];
    }
  }
}

void expect_near(const Tensor& actual, const Tensor& expected, double allowed) {
  const auto near = [&](double a, double b) {
    return std::abs(a - b) <= allowed || (std::isnan(a) && std::isnan(b));
  };
  const auto [got, wanted] = std::ranges::mismatch(actual.data, expected.data, near);
  if (got == actual.data.end()) return;
  expect_no("the cache holds " + std::to_string(*got) + " in place of " + std::to_string(*wanted));
}

void fuzz_cache(Random& shape, Random& harm, int64_t num_faults) {
  const Recipe recipe = draw_recipe(shape, 20'000);
  note(describe(recipe));
  const Case drawn(recipe);
  KVCache cache = drawn.cache();
  Contents model(cache);

  const bool writes = shape.one_in(2);
  const int64_t unit = !writes && shape.one_in(2) ? cache.geometry().page_size : 1;
  const int64_t count = shape.between(0, 6);
  const auto draw_places = [&](int64_t least) {
    std::vector<int64_t> places(count);
    for (int64_t& place : places) place = shape.between(least, model.k.tokens / unit - 1);
    return indices(places);
  };
  const auto draw_rows = [&](int64_t dim) {
    Array rows = scattered_array(recipe.q_type, {count, recipe.num_kv_heads, dim}, shape);
    fill_normal(rows, shape, 0, 0.3);  // Within the range of every static scale.
    return rows;
  };
  Array sources = draw_places(0);
  Array targets = draw_places(writes ? -1 : 0);
  Array k = draw_rows(recipe.head_dim);
  Array v = recipe.values_in_keys ? Array() : draw_rows(recipe.value_dim);
  for (int64_t fault = 0; fault < num_faults; ++fault) {
    damage(*harm.pick<View*>({&targets, &sources, &k, &v}), harm);
  }

  const bool accepted = accepts(num_faults != 0, [&] {
    if (writes) return cache.write(k, v, targets);
    return unit == 1 ? cache.copy_slots(sources, targets) : cache.copy_pages(sources, targets);
  });
  for (int64_t pair = 0; accepted && pair < targets.shape[0]; ++pair) {
    const int64_t target = get_integer(targets, {pair});
    if (writes && target != -1) {
      copy_token(Tensor(k), pair, model.k, target);
      copy_token(Tensor(v ? v : k), pair, model.v, target);
    }
    for (int64_t row = 0; !writes && row < unit; ++row) {
      const int64_t source = get_integer(sources, {pair});
      copy_token(model.k, source * unit + row, model.k, target * unit + row);
      copy_token(model.v, source * unit + row, model.v, target * unit + row);
    }
  }
  // A damaged stride can bring in NaN, which int8 spreads over its row or cannot store at all.
  const auto has_nan = [](const Array& rows) {
    return rows && std::ranges::any_of(elements(rows), [](double x) { return std::isnan(x); });
  };
  if (accepted && writes && cache.dtype() == DType::kInt8 && (has_nan(k) || has_nan(v))) return;
  const double allowed = accepted && writes ? 0.026 : 0;  // Half the coarsest int8 step.
  const Contents after(cache);
  expect_near(after.k, model.k, allowed);
  expect_near(after.v, model.v, allowed);
}

void fuzz_merge(Random& shape, Random& harm, int64_t num_faults) {
  Shape rows(shape.between(1, 3));
  for (int64_t& size : rows) size = shape.between(0, 4);
  Shape whole = rows;
  whole.push_back(shape.between(1, 70));
  const auto any_float = [&] {
    return shape.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  };
  const int64_t num_parts = shape.between(1, 5);
  std::vector<Array> arrays;  // Out and LSE of each part, and then of the result.
  for (int64_t part = 0; part <= num_parts; ++part) {
    arrays.push_back(scattered_array(any_float(), whole, shape));
    arrays.push_back(scattered_array(DType::kFloat32, rows, shape, false));
    if (part == num_parts) break;
    fill_normal(arrays[2 * part], shape);
    fill(arrays.back(), {shape.normal(), -kInf, 30 * shape.normal()});
  }
  for (int64_t fault = 0; fault < num_faults; ++fault) {
    damage(arrays[harm.between(0, std::ssize(arrays) - 1)], harm);
  }

  std::vector<ConstView> outs;
  std::vector<ConstView> lses;
  for (int64_t part = 0; part < num_parts; ++part) {
    outs.emplace_back(arrays[2 * part]);
    lses.emplace_back(arrays[2 * part + 1]);
  }
  const Array& out = arrays[2 * num_parts];
  const Array& lse = arrays.back();
  if (!accepts(num_faults != 0, [&] { merge(outs, lses, out, lse); })) {
    expect_untouched(out);
    expect_untouched(lse);
    return;
  }
  std::vector<Result> parts;
  for (int64_t part = 0; part < num_parts; ++part) {
    parts.push_back({Tensor(outs[part]), elements(lses[part])});
  }
  expect_no(
      mismatch(out, lse, merged(parts), epsilon({out.dtype}), Exempt::kHugeScoresAndCancellation));
}

void fuzz(const uint8_t* data, size_t size) {
  // The damage has bytes of its own, so that the fuzzer can vary it and keep the case.
  constexpr size_t kHarmBytes = 28;
  if (size <= kHarmBytes) return;
  Random harm({data, kHarmBytes});
  Random shape({data + kHarmBytes, size - kHarmBytes});

  const std::vector<std::string_view> isas = supported_isas();
  set_isa(isas[harm.between(0, std::ssize(isas) - 1)]);
  if (harm.between(0, 255) == 200) return expect_no(fault_on_lopsided_numbers(shape));
  const int64_t scenario = harm.between(0, 9);
  const int64_t num_faults = harm.between(0, 3);
  (scenario < 8    ? fuzz_attention
   : scenario == 8 ? fuzz_cache
                   : fuzz_merge)(shape, harm, num_faults);
}

}  // namespace
}  // namespace splitfuse::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  splitfuse::test::fuzz(data, size);
  return 0;
}
