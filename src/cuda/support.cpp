#include "cuda/support.hpp"

#include <algorithm>

#include "cuda/kernels/kernels.hpp"
#include "cuda/rows.hpp"

namespace splitfuse::detail::cuda {
namespace {

void require_head_dims(const CacheGeometry& geometry) {
  require(std::ranges::count(kHeadDims, geometry.head_dim) != 0,
          "head_dim is {}, but must be 64, 128 or 256 on CUDA", geometry.head_dim);
  require(geometry.value_dim == geometry.head_dim,
          "value_dim is {}, but must equal head_dim, {}, on CUDA", geometry.value_dim,
          geometry.head_dim);
}

void require_aligned(std::string_view name, const Rows& rows) {
  const auto address = reinterpret_cast<intptr_t>(rows.data);
  require((address | rows.strides[0] | rows.strides[1] | rows.strides[2]) % kChunkBytes == 0,
          "{} has rows that are not aligned to {} bytes, as they must be on CUDA", name,
          kChunkBytes);
}

/// Tensor cores multiply two operands of one type.
void require_operand(std::string_view name, const Rows& rows, DType of_cache) {
  require<TypeError>(rows.dtype == of_cache,
                     "{} is {}, but must have the cache's type, {}, on CUDA", name, rows.dtype,
                     of_cache);
  require_aligned(name, rows);
}

}  // namespace

void require_supported(const CacheGeometry& geometry, const Format& keys, const Format& values,
                       const CacheOptions& options) {
  require<TypeError>(std::ranges::count(kElementTypes, keys.element) != 0,
                     "dtype is {}, but a cache on CUDA must be bfloat16 or float16", keys.name);
  require<TypeError>(&values == &keys,
                     "value_dtype is {}, but must be that of the keys, {}, on CUDA", values.name,
                     keys.name);
  refuse_if(options.values_in_keys, "values_in_keys");
  require_head_dims(geometry);
  refuse_if(options.key_quantization.scale, "key_scale");
  refuse_if(options.key_quantization.offset, "key_offset");
  refuse_if(options.value_quantization.scale, "value_scale");
  refuse_if(options.value_quantization.offset, "value_offset");
  refuse_if(options.rotate, "rotate");
  refuse_if(options.key_center, "key_center");
  refuse_if(options.sketch, "sketch");
}

void require_supported(const KeySource& cache) {
  refuse_if(cache.rope, "key_rope");
  require_aligned("keys", rows_of(cache.keys));
  require_aligned("values", rows_of(cache.values));
}

void require_supported(const CacheGeometry& geometry, const PlanOptions& options) {
  require_head_dims(geometry);
  refuse_if(options.separate_new_kv, "separate_new_kv, with new_keys and new_values,");
  refuse_if(options.share_prefixes, "share_prefixes");
}

void require_supported(const CheckedBatch& batch) {
  for (const Request& request : batch.requests) {
    refuse_if(request.keys.shard.count != 1, "shard");
    refuse_if(request.branches(), "parents with a branch");
  }
}

void require_supported(const RunOptions& options) {
  refuse_if(options.mask, "mask");
  refuse_if(options.bias, "bias");
  refuse_if(options.bias_scales, "bias_scales");
  refuse_if(options.q_rope, "q_rope");
  refuse_if(options.new_keys, "new_keys");
  refuse_if(options.new_values, "new_values");
  refuse_if(options.selected, "selected");
  refuse_if(options.skip_mass != 0, "skip_mass");
  refuse_if(options.products != Products::kExact, "products");
}

void require_supported(const Call& call) {
  const DType element = call.cache.keys.format->element;
  require_operand("q", rows_of(call.q), element);
  if (call.num_sinks == 0) return;
  require_operand("sink_keys", rows_of(call.sinks.keys), element);
  require_operand("sink_values", rows_of(call.sinks.values), element);
}

}  // namespace splitfuse::detail::cuda
