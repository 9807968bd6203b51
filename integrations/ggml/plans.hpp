#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "handles.hpp"
#include "passes.hpp"

namespace splitfuse::ggml {

/// Keeps plans, and their scratch memory, from layer to layer and from step to step.
class Plans {
 public:
  /// A plan that holds `pass`, good until the next call.
  splitfuse_plan* for_pass(const Pass& pass, const splitfuse_kv_cache* cache, int64_t num_q_heads);

 private:
  /// What an update cannot change.
  struct Shape {
    splitfuse_cache_geometry geometry;
    int64_t num_q_heads;
    std::optional<int64_t> window;

    [[nodiscard]] auto fields() const {
      const auto& [pages, page_size, heads, head_dim, value_dim, packed] = geometry;
      return std::tuple(pages, page_size, heads, head_dim, value_dim, packed, num_q_heads, window);
    }
  };

  struct Entry {
    Shape shape;
    uint64_t pass_id;
    Owned<splitfuse_plan> plan;
  };

  std::vector<Entry> entries_;  ///< The last one used comes last.
};

}  // namespace splitfuse::ggml
