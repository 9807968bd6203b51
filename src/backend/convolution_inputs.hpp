#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace splitfuse::detail {

/// The inputs that a step reads, each linked to the one before it: a token to its parent, and a
/// request's first tokens to its state rows. So chunks, chains and trees are all the same walk.
/// It is a checked copy of the caller's indices, which may change while the threads run.
struct ConvolutionInputs {
  static constexpr int64_t kNone = -1;

  struct Link {
    const std::byte* data = nullptr;
    int64_t previous = kNone;
    int64_t position = 0;
  };
  struct Save {
    const std::byte* source = nullptr;
    std::byte* target = nullptr;
  };

  int64_t num_tokens = 0;
  std::vector<Link> links;  ///< The tokens in order, then the state rows.
  std::vector<Save> saves;
};

}  // namespace splitfuse::detail
