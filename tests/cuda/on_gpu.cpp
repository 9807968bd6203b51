#include "on_gpu.hpp"

#include <cmath>
#include <deque>
#include <utility>

namespace splitfuse::test {
namespace {

void copy_and_wait(void* target, const void* source, size_t num_bytes) {
  if (num_bytes != 0) {
    runtime::copy(target, source, static_cast<int64_t>(num_bytes), ScopedStream::current());
  }
  runtime::synchronize(ScopedStream::current());
}

/// As `scattered_array`, but rows of 16-bit numbers stay aligned to 16 bytes.
Array scattered_rows(DType dtype, const Shape& shape, Random& random) {
  Shape in_chunks = shape;
  in_chunks.back() /= 8;
  const Array model = scattered_array(dtype, in_chunks, random);
  Shape strides(shape.size(), 1);
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) strides[axis] = 8 * model.strides[axis];
  return {dtype, shape, strides};
}

Array ramp_values(int64_t num_requests, int64_t pages_each, int64_t max_kv_len, double slope) {
  Array rows(GpuRamp::kType, {num_requests * pages_each, 1, GpuRamp::kPageSize, GpuRamp::kDim});
  for (int64_t page = 0; page < rows.shape[0]; ++page) {
    for (int64_t row = 0; row < GpuRamp::kPageSize; ++row) {
      const int64_t key = page % pages_each * GpuRamp::kPageSize + row;
      if (key >= max_kv_len) break;
      fill(rows.slice(0, page, page + 1).slice(2, row, row + 1),
           {slope * static_cast<double>(key)});
    }
  }
  return rows;
}

}  // namespace

GpuArray::GpuArray(Array on_host)
    : View(on_host.on(current_gpu())),
      host(std::move(on_host)),
      memory_(runtime::allocate(std::max<int64_t>(std::ssize(host.memory()), 1))) {
  data = memory_.get() + (host.data - host.memory().data());
  upload();
}

void GpuArray::upload() const {
  copy_and_wait(memory_.get(), host.memory().data(), host.memory().size());
}

const Array& GpuArray::download() const {
  copy_and_wait(host.memory().data(), memory_.get(), host.memory().size());
  return host;
}

Recipe draw_gpu_recipe(Random& random) {
  Recipe recipe = draw_recipe(random, INT64_MAX);
  recipe.q_type = recipe.cache_type = random.pick({DType::kBFloat16, DType::kFloat16});
  recipe.head_dim = recipe.value_dim = random.pick({64, 64, 128, 256});
  recipe.key_rope_dim = recipe.q_rope_dim = recipe.mask_axes = recipe.bias_axes = 0;
  recipe.values_in_keys = recipe.tree = recipe.new_keys = recipe.share_prefixes = false;
  recipe.shard = {};
  if (recipe.storage == Recipe::Storage::kOwned) recipe.storage = Recipe::Storage::kWrapped;
  recipe.num_kv_heads = std::min<int64_t>(recipe.num_kv_heads, random.pick({1, 2, 3}));
  if (recipe.requests.size() > 6) recipe.group = std::min<int64_t>(recipe.group, 2);

  // In products of 16 rows by 64 keys by 64 channels.
  const int64_t budget = 160 * 64 / (recipe.head_dim * recipe.num_kv_heads) /
                         std::clamp<int64_t>(std::ssize(recipe.requests), 1, 3);
  const bool keeps_keys = random.one_in(2);
  for (Recipe::Request& request : recipe.requests) {
    const auto cost = [&] {
      return (request.q_len * recipe.group + 15) / 16 * (request.kv_len + recipe.num_sinks) / 64;
    };
    for (int round = 0; round < 20 && cost() > budget; ++round) {
      if (request.q_len > 1 && (keeps_keys || request.kv_len < 2 * request.q_len)) {
        request.kv_len -= std::min(request.kv_len, request.q_len / 2);
        request.q_len -= request.q_len / 2;
      } else {
        request.kv_len /= 2;
        request.q_start /= 2;
      }
    }
  }
  // Few free draws would be a prefill that is long enough to be split.
  if (!recipe.requests.empty() && random.one_in(10)) {
    recipe.num_kv_heads = 1;
    recipe.group = std::min<int64_t>(recipe.group, 8);
    recipe.requests[0].q_len = 16 / recipe.group + random.between(1, 3);
    recipe.requests[0].kv_len = random.between(2048, 3200);
    recipe.requests[0].q_start = recipe.requests[0].kv_len - random.between(0, 50);
  }
  return recipe;
}

GpuCase::GpuCase(const Recipe& from, bool is_strided) : Case(from), is_strided_(is_strided) {
  if (!run.sink_keys) return;
  // Sinks must have the cache's type.
  for (ConstView* sinks : {&run.sink_keys, &run.sink_values}) {
    *sinks = sinks_.emplace_back(array_of(q.dtype, shape_of(*sinks), elements(*sinks)));
  }
}

bool GpuCase::attend_on_gpu() const {
  Random random(recipe.placement_seed);
  std::deque<GpuArray> arrays;
  const auto like = [&](const ConstView& view, bool has_rows) {
    const Shape shape = shape_of(view);
    return !is_strided_ ? Array(view.dtype, shape)
           : has_rows   ? scattered_rows(view.dtype, shape, random)
                        : scattered_array(view.dtype, shape, random, false);
  };
  const auto input = [&](const ConstView& view, bool has_rows = true) -> View {
    if (!view) return {};
    const Array copy = like(view, has_rows);
    fill(copy, elements(view));
    return arrays.emplace_back(copy);
  };
  // The output's rows need no alignment.
  const GpuArray gpu_out(is_strided_ ? scattered_array(out.dtype, shape_of(out), random)
                                     : Array(out.dtype, shape_of(out)));
  RunOptions options = run;
  options.alibi_slopes = input(run.alibi_slopes, false);
  options.sink_logits = input(run.sink_logits, false);
  options.sink_keys = input(run.sink_keys);
  options.sink_values = input(run.sink_values);
  std::optional<GpuArray> gpu_lse;
  if (run.lse) options.lse = gpu_lse.emplace(like(run.lse, false));

  const KVCache pages = KVCache::wrap(input(keys), input(values), wrap);
  attention(input(q), pages, batch, gpu_out, plan, options);
  fill(out, elements(gpu_out.download()));
  if (gpu_lse) fill(run.lse, elements(gpu_lse->download()));
  return gpu_out.host.gaps_untouched() && (!gpu_lse || gpu_lse->host.gaps_untouched());
}

GpuRamp::GpuRamp(int64_t num_requests, int64_t max_kv_len, int64_t num_rows)
    : page_table(consecutive({num_requests, max_kv_len / kPageSize + 1})),
      keys(ramp_values(num_requests, page_table.shape[1], max_kv_len, 0)),
      values(ramp_values(num_requests, page_table.shape[1], max_kv_len, 1)),
      q(array_of(kType, {num_rows, 1, kDim}, {0})),
      out(Array(DType::kFloat32, {num_rows, 1, kDim})),
      lse(Array(DType::kFloat32, {num_rows, 1})),
      cache(KVCache::wrap(keys, values)),
      capacity{.max_requests = num_requests, .max_tokens = num_rows, .max_kv_len = max_kv_len} {}

Batch GpuRamp::batch_of(const std::vector<int64_t>& new_tokens,
                        const std::vector<int64_t>& lengths) {
  q_lens = indices(new_tokens);
  kv_lens = indices(lengths);
  return {q_lens, kv_lens, page_table.slice(0, 0, std::ssize(lengths))};
}

::testing::AssertionResult GpuRamp::saw(const std::vector<Seen>& rows) const {
  Result expected{Tensor(std::ssize(rows), 1, kDim), {}};
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    std::fill_n(expected.out.row(row, 0), kDim, rows[row].mean);
    expected.lse.push_back(std::log(rows[row].count));
  }
  ::testing::AssertionResult result = is_close(out.download(), lse.download(), expected, 1e-5);
  for (const GpuArray* array : {&out, &lse}) {
    array->host.reset();
    array->upload();
  }
  return result;
}

}  // namespace splitfuse::test
