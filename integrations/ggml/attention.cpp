#include "attention.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include "settings.hpp"

namespace splitfuse::ggml {
namespace {

/// Query heads that go into one call, and the KV heads that they read.
struct Heads {
  int64_t first;
  int64_t count;
  int64_t first_kv;
  int64_t num_kv;
};

Masking masking_of(const Node& node) {
  return {node.mask, node.kv_rows, node.num_queries(), node.num_slices(), node.num_cells()};
}

/// The element at these indices of the three outer axes.
const std::byte* at(const Tensor& tensor, int64_t index1, int64_t index2, int64_t index3) {
  return static_cast<const std::byte*>(tensor.data) + index1 * tensor.nb[1] +
         index2 * tensor.nb[2] + index3 * tensor.nb[3];
}

int64_t stride_of(const Tensor& tensor, int axis, int64_t element_bytes) {
  return static_cast<int64_t>(tensor.nb[axis]) / element_bytes;
}

splitfuse_view cells_of(const Tensor& tensor, const RowType& type, const Pass& pass, Heads heads) {
  const std::byte* first = at(tensor, 0, heads.first_kv, pass.first_slice % tensor.ne[3]);
  const int64_t bytes = type.element_bytes();
  const int64_t step = stride_of(tensor, 1, bytes);
  const Axis head{heads.num_kv, stride_of(tensor, 2, bytes)};
  const Axis row{tensor.ne[0] / type.block_channels * type.block_bytes / bytes, 1};
  if (!pass.page_size) return view_of(first, type.dtype, {{pass.num_cells, step}, head, row});
  const int64_t size = *pass.page_size;
  return view_of(first, type.dtype,
                 {{pass.num_cells / size, size * step}, {size, step}, head, row});
}

Owned<splitfuse_kv_cache> wrap_cache(const Node& node, const Pass& pass, Heads heads) {
  const splitfuse_view keys = cells_of(*node.k, *node.key_type, pass, heads);
  const splitfuse_view values = cells_of(*node.v, *node.value_type, pass, heads);
  auto options = defaults<splitfuse_wrap_options>();
  options.layout = SPLITFUSE_NHD;
  options.read_only = true;
  options.dtype = node.key_type->format;
  options.value_dtype = node.value_type->format;
  splitfuse_kv_cache* cache = nullptr;
  check(splitfuse_kv_cache_wrap(&keys, &values, &options, &cache));
  return Owned<splitfuse_kv_cache>(cache);
}

splitfuse_view queries_of(const Node& node, const Pass& pass, Heads heads) {
  const Tensor& q = *node.q;
  const int token_axis = node.num_queries() == 1 ? 3 : 1;
  return view_of(at(q, 0, heads.first, pass.first_slice), SPLITFUSE_FLOAT32,
                 {{pass.num_slices * node.num_queries(), stride_of(q, token_axis, 4)},
                  {heads.count, stride_of(q, 2, 4)},
                  {q.ne[0], 1}});
}

splitfuse_view output_of(const Node& node, const Pass& pass, Heads heads) {
  const Tensor& out = *node.out;
  return view_of(at(out, heads.first, 0, pass.first_slice), SPLITFUSE_FLOAT32,
                 {{pass.num_slices * node.num_queries(), stride_of(out, 2, 4)},
                  {heads.count, stride_of(out, 1, 4)},
                  {out.ne[0], 1}});
}

/// What ALiBi multiplies the mask with, for each head. Empty without ALiBi.
std::vector<float> slopes_of(const Node& node) {
  std::vector<float> slopes(node.max_bias > 0 ? node.num_heads() : 0);
  const auto power = static_cast<double>(std::bit_floor(slopes.size()));
  for (size_t head = 0; head < slopes.size(); ++head) {
    const auto index = static_cast<double>(head);
    const double steps = index < power ? index + 1 : index - power + 0.5;
    slopes[head] = static_cast<float>(std::exp2(-node.max_bias * steps / power));
  }
  return slopes;
}

splitfuse_run_options options_of(const Node& node, const Pass& pass, Heads heads,
                                 const std::vector<float>& slopes) {
  const auto per_head = [&](const void* numbers) {
    return view_of(static_cast<const float*>(numbers) + heads.first, SPLITFUSE_FLOAT32,
                   {{heads.count, 1}});
  };
  auto options = defaults<splitfuse_run_options>();
  options.scale = SPLITFUSE_SOME(node.scale);
  if (approximates()) options.products = "int8";
  if (node.softcap != 0) options.softcap = SPLITFUSE_SOME(node.softcap);
  if (node.sinks != nullptr) options.sink_logits = per_head(node.sinks->data);
  if (!pass.is_key.empty()) {
    // Either each request is one token, or there is one request, whose tokens all share the row.
    const int64_t rows = std::ssize(pass.q_lens);
    const int64_t width = std::ssize(pass.is_key) / rows;
    options.mask = view_of(pass.is_key.data(), SPLITFUSE_BOOL, {{rows, width}, {width, 1}});
  }
  if (!pass.bias_columns) return options;

  const Tensor& mask = *node.mask;
  const Axis keys{pass.bias_columns->size(), 1};
  const std::byte* row = at(mask, 0, heads.first % mask.ne[2], pass.first_slice % mask.ne[3]);
  options.bias = view_of(row + 2 * pass.bias_columns->begin, SPLITFUSE_FLOAT16,
                         {{node.num_queries(), stride_of(mask, 1, 2)},
                          {mask.ne[2] == 1 ? 1 : heads.count, stride_of(mask, 2, 2)},
                          keys});
  if (!slopes.empty()) options.bias_scales = per_head(slopes.data());
  return options;
}

/// All of them, unless a mask with fewer heads repeats over them. A view cannot say that, so a
/// call then takes heads that lie within one repeat and share a KV head.
int64_t heads_per_call(const Node& node, const Pass& pass) {
  const int64_t mask_heads = pass.bias_columns ? node.mask->ne[2] : 1;
  if (mask_heads == 1 || mask_heads == node.num_heads()) return node.num_heads();
  return std::gcd(mask_heads, node.num_heads() / node.num_kv_heads());
}

/// `function` is `splitfuse_plan_run` or `splitfuse_plan_check`.
template <class Function>
void call(Function function, const Node& node, const Pass& pass, Plans& plans) {
  const std::vector<float> slopes = slopes_of(node);
  const int64_t group = node.num_heads() / node.num_kv_heads();
  const int64_t count = heads_per_call(node, pass);
  for (int64_t first = 0; first < node.num_heads(); first += count) {
    const Heads heads{first, count, first / group, (count + group - 1) / group};
    const Owned<splitfuse_kv_cache> cache = wrap_cache(node, pass, heads);
    const splitfuse_view q = queries_of(node, pass, heads);
    const splitfuse_view out = output_of(node, pass, heads);
    const splitfuse_run_options options = options_of(node, pass, heads, slopes);
    check(function(plans.for_pass(pass, cache.get(), count), &q, cache.get(), &out, &options));
  }
}

}  // namespace

bool Attention::accepts(const Node& node) {
  try {
    call(splitfuse_plan_check, node, empty_pass(masking_of(node)), empty_plans_);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

void Attention::compute(const Node& node) {
  for (const Pass& pass : passes_of(node)) call(splitfuse_plan_run, node, pass, plans_);
}

const std::vector<Pass>& Attention::passes_of(const Node& node) {
  const Masking masking = masking_of(node);
  const std::optional<int64_t> pitch = node.slice_pitch();
  for (const Analysis& known : analyses_) {
    if (known.masking == masking && known.slice_pitch == pitch) return known.passes;
  }
  analyses_.push_back({masking, pitch, make_passes(masking, pitch)});
  return analyses_.back().passes;
}

}  // namespace splitfuse::ggml
