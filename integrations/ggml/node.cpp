#include "node.hpp"

#include <algorithm>
#include <bit>
#include <span>

namespace splitfuse::ggml {
namespace {

const RowType* row_type_of(const Tensor& tensor) {
  const auto* found = std::ranges::find(kRowTypes, tensor.type, &RowType::type);
  return found != kRowTypes.end() ? found : nullptr;
}

/// Not empty, with a contiguous first axis, and other strides that are whole elements.
bool has_rows(const Tensor& tensor, size_t first_stride, size_t element_bytes) {
  return tensor.data != nullptr && tensor.nb[0] == first_stride &&
         std::ranges::all_of(tensor.ne, [](int64_t size) { return size > 0; }) &&
         std::ranges::all_of(tensor.nb, [&](size_t stride) { return stride % element_bytes == 0; });
}

bool is_array_of(Type type, const Tensor& tensor) {
  const size_t bytes = type == kF16 ? 2 : 4;
  return tensor.type == type && has_rows(tensor, bytes, bytes);
}

bool has_sizes(const Tensor& tensor, std::array<int64_t, 4> sizes) {
  return std::ranges::equal(tensor.ne, sizes);
}

/// A later ggml may give a meaning to a source or a parameter that is unused today.
bool uses_only_known_fields(const Functions& ggml, const Tensor& tensor) {
  const size_t num_sources = ggml.flash_attn_ext_rows != nullptr ? 6 : 5;
  // After the three floats come hints that change no result: a precision, and a bound on the keys.
  const size_t num_params = ggml.flash_attn_ext_set_n_kv_max != nullptr ? 5 : 4;
  const auto is_unset = [](auto field) { return !field; };
  return std::ranges::all_of(std::span(tensor.src).subspan(num_sources), is_unset) &&
         std::ranges::all_of(std::span(tensor.op_params).subspan(num_params), is_unset);
}

bool is_cache(const Tensor& tensor, const RowType* type, int64_t dim, const Node& node) {
  const int64_t slices = node.kv_rows != nullptr ? 1 : node.num_slices();
  return type != nullptr && has_rows(tensor, type->block_bytes, type->element_bytes()) &&
         dim % type->block_channels == 0 && node.num_cells() <= INT32_MAX &&
         has_sizes(tensor, {dim, node.num_cells(), node.num_kv_heads(), slices});
}

bool has_usual_mask(const Node& node) {
  if (node.mask == nullptr) return node.kv_rows == nullptr;
  const Tensor& mask = *node.mask;
  if (!is_array_of(kF16, mask) || mask.ne[1] < node.num_queries() ||
      node.num_heads() % mask.ne[2] != 0) {
    return false;
  }
  if (node.kv_rows == nullptr) return mask.ne[0] >= node.num_cells();
  return is_array_of(kI32, *node.kv_rows) &&
         has_sizes(*node.kv_rows, {mask.ne[0], node.num_slices(), 1, 1});
}

bool has_dense_output(const Node& node) {
  const Tensor& out = *node.out;
  return is_array_of(kF32, out) &&
         has_sizes(out, {node.v->ne[0], node.num_heads(), node.num_queries(), node.num_slices()}) &&
         out.nb[1] == out.nb[0] * out.ne[0] && out.nb[2] == out.nb[1] * out.ne[1] &&
         out.nb[3] == out.nb[2] * out.ne[2];
}

}  // namespace

std::optional<int64_t> Node::slice_pitch() const {
  if (num_slices() == 1) return 0;
  if (num_queries() > 1 && q->nb[3] != q->nb[1] * num_queries()) return std::nullopt;
  if (kv_rows != nullptr) return 0;
  if (k->nb[1] == 0) return std::nullopt;
  const size_t pitch = k->nb[3] / k->nb[1];
  const bool is_even = k->nb[3] == pitch * k->nb[1] && v->nb[3] == pitch * v->nb[1];
  const bool fits_int32 = pitch <= static_cast<size_t>((INT32_MAX - num_cells()) / num_slices());
  return is_even && fits_int32 ? std::optional<int64_t>(pitch) : std::nullopt;
}

std::optional<Node> read_node(const Functions& ggml, const Tensor& tensor) {
  const auto& src = tensor.src;
  if (src[kQ] == nullptr || src[kK] == nullptr || src[kV] == nullptr) return std::nullopt;
  const Node node{.q = src[kQ],
                  .k = src[kK],
                  .v = src[kV],
                  .out = &tensor,
                  .mask = src[kMask],
                  .sinks = src[kSinks],
                  .kv_rows = src[kKvRows],
                  .key_type = row_type_of(*src[kK]),
                  .value_type = row_type_of(*src[kV]),
                  .scale = std::bit_cast<float>(tensor.op_params[0]),
                  .max_bias = std::bit_cast<float>(tensor.op_params[1]),
                  .softcap = std::bit_cast<float>(tensor.op_params[2])};
  const bool is_understood =
      uses_only_known_fields(ggml, tensor) && is_array_of(kF32, *node.q) &&
      is_cache(*node.k, node.key_type, node.q->ne[0], node) &&
      is_cache(*node.v, node.value_type, node.v->ne[0], node) &&
      node.num_heads() % node.num_kv_heads() == 0 && has_usual_mask(node) &&
      has_dense_output(node) &&
      (node.sinks == nullptr ||
       (is_array_of(kF32, *node.sinks) && has_sizes(*node.sinks, {node.num_heads(), 1, 1, 1})));
  return is_understood ? std::optional(node) : std::nullopt;
}

}  // namespace splitfuse::ggml
