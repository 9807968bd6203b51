#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/link.hpp"
#include "parallel/step_layout.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail::parallel {

/// Brings each PCP rank the rows that it wants of an array that is divided like the queries.
class TokenFetch {
 public:
  /// Appends the tokens that a PCP index wants. All ranks must give the same answers.
  using Wishes = std::function<void(int64_t pcp_index, std::vector<int64_t>& tokens)>;

  explicit TokenFetch(const Link& link) : link_(link) {}

  /// Row i of `out` gets the i-th token that this rank wants.
  void run(const StepLayout& layout, const ConstView& x, const Wishes& wishes, const View& out);

 private:
  struct Peer {
    std::vector<int64_t> targets;  ///< The rows of `out` that it fills.
    Buffer sent;
    Buffer received;
    View message;
  };

  Link link_;
  std::vector<Peer> peers_;
  std::vector<int64_t> tokens_;
  std::vector<int64_t> rows_;
};

}  // namespace splitfuse::detail::parallel
