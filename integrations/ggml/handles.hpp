#pragma once

// The C API, with exceptions and ownership.

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>

#include "splitfuse.h"

namespace splitfuse::ggml {

inline void check(splitfuse_status status) {
  if (status != SPLITFUSE_OK) throw std::runtime_error(splitfuse_last_error());
}

struct Destroy {
  void operator()(splitfuse_plan* plan) const { splitfuse_plan_destroy(plan); }
  void operator()(splitfuse_kv_cache* cache) const { splitfuse_kv_cache_destroy(cache); }
};

template <class Handle>
using Owned = std::unique_ptr<Handle, Destroy>;

struct Axis {
  int64_t size;
  int64_t stride;
};

inline splitfuse_view view_of(const void* data, splitfuse_dtype dtype,
                              std::initializer_list<Axis> axes) {
  splitfuse_view view{const_cast<void*>(data), dtype, 0, {}, {}};
  for (const Axis axis : axes) {
    view.shape[view.rank] = axis.size;
    view.strides[view.rank++] = axis.stride;
  }
  return view;
}

/// A struct of the C API with all its defaults.
template <class Struct>
Struct defaults() {
  Struct fields{};
  fields.struct_size = sizeof(Struct);
  return fields;
}

}  // namespace splitfuse::ggml
