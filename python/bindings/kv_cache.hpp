#pragma once

#include <utility>
#include <vector>

#include "frameworks.hpp"
#include "splitfuse/kv_cache.hpp"

namespace splitfuse::python {

/// Python's `KVCache`: the cache, and a hold on the arrays that it wraps.
class PyCache {
 public:
  explicit PyCache(KVCache cache, std::vector<Anchor> anchors = {},
                   Framework framework = Framework::kNumPy)
      : cache_(std::move(cache)), anchors_(std::move(anchors)), framework_(framework) {}

  /// The cache, once its memory is known to be in place. Needs the GIL, and is good for one call.
  KVCache& checked() {
    for (const Anchor& anchor : anchors_) anchor.require_in_place();
    return cache_;
  }

  /// The same for a call that writes to it.
  KVCache& written() {
    for (const Anchor& anchor : anchors_) anchor.mark_written();
    return checked();
  }

  [[nodiscard]] const CacheGeometry& geometry() const { return cache_.geometry(); }
  [[nodiscard]] Device device() const { return cache_.device(); }
  [[nodiscard]] std::string_view dtype() const { return cache_.key_format(); }
  [[nodiscard]] std::string_view value_dtype() const { return cache_.value_format(); }
  [[nodiscard]] int64_t num_bytes() const { return cache_.num_bytes(); }
  /// That of the wrapped keys. Of its own pages: NumPy on the CPU, and PyTorch on a GPU.
  [[nodiscard]] Framework framework() const { return framework_; }

 private:
  KVCache cache_;
  std::vector<Anchor> anchors_;
  Framework framework_;
};

}  // namespace splitfuse::python
