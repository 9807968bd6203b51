#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "node.hpp"
#include "passes.hpp"
#include "plans.hpp"

namespace splitfuse::ggml {

/// Computes the attention nodes of one backend with splitfuse.
class Attention {
 public:
  /// Whether splitfuse takes the node's sizes and options. Reads no tensor's data.
  bool accepts(const Node& node);

  /// Reads the node's mask, unless it has done so since `forget_masks`.
  void compute(const Node& node);
  void forget_masks() { analyses_.clear(); }

 private:
  struct Analysis {
    Masking masking;
    std::optional<int64_t> slice_pitch;
    std::vector<Pass> passes;
  };

  const std::vector<Pass>& passes_of(const Node& node);

  std::vector<Analysis> analyses_;
  Plans plans_;
  Plans empty_plans_;  ///< For `accepts`, which must not push the others out.
};

}  // namespace splitfuse::ggml
