#include "capi/arguments.hpp"

#include <algorithm>
#include <string>

#include "splitfuse/cuda.hpp"

namespace splitfuse::detail::capi {
namespace {

static_assert(SPLITFUSE_MAX_RANK == View::kMaxRank);
static_assert(DType{SPLITFUSE_FLOAT32} == DType::kFloat32 &&
              DType{SPLITFUSE_BFLOAT16} == DType::kBFloat16 &&
              DType{SPLITFUSE_FLOAT16} == DType::kFloat16 &&
              DType{SPLITFUSE_INT8} == DType::kInt8 && DType{SPLITFUSE_BOOL} == DType::kBool &&
              DType{SPLITFUSE_INT32} == DType::kInt32 && DType{SPLITFUSE_INT64} == DType::kInt64);

template <class Options>
Window window_of(const Options& options) {
  const auto size = optional_from_c("window_size", options.window_size);
  const auto left = optional_from_c("window_left", options.window_left);
  const auto right = optional_from_c("window_right", options.window_right);
  if (!size) return {left, right};
  if (left || right) refuse("window_size", "is given, so window_left and window_right must not be");
  return *size;
}

}  // namespace

View from_c(std::string_view name, const splitfuse_view* view) {
  View result;
  if (view == nullptr || (view->rank == 0 && view->data == nullptr)) return result;
  if (view->rank < 1 || view->rank > SPLITFUSE_MAX_RANK) {
    refuse(name, "has rank " + std::to_string(view->rank) + ", but must have 1 to 4 axes");
  }
  if (view->dtype < SPLITFUSE_FLOAT32 || view->dtype > SPLITFUSE_INT64) {
    throw TypeError(std::string(name) + " has dtype " + std::to_string(view->dtype) +
                    ", but must have one from SPLITFUSE_FLOAT32 to SPLITFUSE_INT64");
  }
  if (const Device device = device_of(view->data); !device.is_cpu()) {
    throw TypeError(std::string(name) + " is on " + to_string(device) +
                    ", but must be on the CPU in the C API");
  }
  result.data = static_cast<std::byte*>(view->data);
  result.dtype = static_cast<DType>(view->dtype);
  result.rank = view->rank;
  std::copy_n(view->shape, view->rank, result.shape.begin());
  std::copy_n(view->strides, view->rank, result.strides.begin());
  return result;
}

splitfuse_view to_c(const ConstView& view) {
  splitfuse_view result{};
  result.data = const_cast<std::byte*>(view.data);
  result.dtype = static_cast<splitfuse_dtype>(view.dtype);
  result.rank = view.rank;
  std::ranges::copy(view.shape, result.shape);
  std::ranges::copy(view.strides, result.strides);
  return result;
}

Shard from_c(const splitfuse_shard& shard) {
  const Shard given{shard.index, shard.count, shard.interleave};
  return given == Shard{0, 0, 0} ? Shard{} : given;
}

splitfuse_shard to_c(const Shard& shard) { return {shard.index, shard.count, shard.interleave}; }

Batch from_c(const splitfuse_batch* given) {
  const auto batch = read_struct("batch", &required("batch", given));
  return {.q_lens = from_c("q_lens", &batch.q_lens),
          .kv_lens = from_c("kv_lens", &batch.kv_lens),
          .page_table = from_c("page_table", &batch.page_table),
          .q_starts = from_c("q_starts", &batch.q_starts),
          .kv_offsets = from_c("kv_offsets", &batch.kv_offsets),
          .parents = from_c("parents", &batch.parents),
          .shard = from_c(batch.shard)};
}

splitfuse_batch to_c(const Batch& batch) {
  return {.struct_size = sizeof(splitfuse_batch),
          .q_lens = to_c(batch.q_lens),
          .kv_lens = to_c(batch.kv_lens),
          .page_table = to_c(batch.page_table),
          .q_starts = to_c(batch.q_starts),
          .kv_offsets = to_c(batch.kv_offsets),
          .parents = to_c(batch.parents),
          .shard = to_c(batch.shard)};
}

Causal from_c(const splitfuse_causal& causal) {
  const ConstView flags = from_c("causal_per_request", &causal.causal_per_request);
  if (!flags) return !causal.non_causal;
  if (causal.non_causal) refuse("causal_per_request", "is given, so non_causal must be false");
  return flags;
}

PlanOptions from_c(const splitfuse_plan_options* given) {
  const auto options = read_struct("the plan options", given);
  return {.causal = from_c(splitfuse_causal{options.non_causal, options.causal_per_request}),
          .window = window_of(options),
          .separate_new_kv = options.separate_new_kv,
          .share_prefixes = options.share_prefixes,
          .max_requests = optional_from_c("max_requests", options.max_requests),
          .max_tokens = optional_from_c("max_tokens", options.max_tokens),
          .max_kv_len = optional_from_c("max_kv_len", options.max_kv_len)};
}

RunOptions from_c(const splitfuse_run_options* given) {
  const auto options = read_struct("the run options", given);
  return {.scale = optional_from_c("scale", options.scale),
          .softcap = optional_from_c("softcap", options.softcap),
          .alibi_slopes = from_c("alibi_slopes", &options.alibi_slopes),
          .sink_keys = from_c("sink_keys", &options.sink_keys),
          .sink_values = from_c("sink_values", &options.sink_values),
          .sink_logits = from_c("sink_logits", &options.sink_logits),
          .mask = from_c("mask", &options.mask),
          .bias = from_c("bias", &options.bias),
          .q_rope = from_c("q_rope", &options.q_rope),
          .new_keys = from_c("new_keys", &options.new_keys),
          .new_values = from_c("new_values", &options.new_values),
          .lse = from_c("lse", &options.lse),
          .bias_scales = from_c("bias_scales", &options.bias_scales),
          .selected = from_c("selected", &options.selected),
          .selected_block = optional_from_c("selected_block", options.selected_block).value_or(1),
          .skip_mass = options.skip_mass,
          .products = parse_products(options.products != nullptr ? options.products : "exact")};
}

SelectOptions from_c(const splitfuse_select_options* given) {
  const auto options = read_struct("options", given);
  return {.causal = from_c(splitfuse_causal{options.non_causal, options.causal_per_request}),
          .window = window_of(options),
          .scores = from_c("scores", &options.scores)};
}

ConvolutionState from_c(const splitfuse_convolution_state* given) {
  const auto state = read_struct("state", given);
  return {.rows = from_c("state.rows", &state.rows),
          .reads = from_c("state.reads", &state.reads),
          .writes = from_c("state.writes", &state.writes)};
}

ConvolutionOptions from_c(const splitfuse_convolution_options* given) {
  const auto options = read_struct("options", given);
  return {.residual = options.residual, .zero_start = options.zero_start};
}

}  // namespace splitfuse::detail::capi

splitfuse_view splitfuse_dense_view(const void* data, splitfuse_dtype dtype, int32_t rank,
                                    const int64_t* shape) {
  splitfuse_view view{const_cast<void*>(data), dtype, rank, {}, {}};
  if (shape == nullptr || rank == 0) view.rank = -1;
  if (view.rank < 0 || view.rank > SPLITFUSE_MAX_RANK) return view;
  uint64_t stride = 1;  // Unsigned: an absurd shape is refused where it is used.
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(shape[axis]);
  }
  return view;
}
