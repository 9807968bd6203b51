#pragma once

#include <cstdint>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/link.hpp"
#include "parallel/step_layout.hpp"
#include "parallel/token_fetch.hpp"
#include "splitfuse/convolution.hpp"

namespace splitfuse::detail::parallel {

/// The convolution on one rank's rows. Each chunk becomes a request of its own, whose state is the
/// inputs before it, from the caller's state or from the ranks that have them.
class SplitConvolution {
 public:
  struct Arguments {
    ConstView x;
    ConstView weight;
    ConvolutionState state;
    View out;
    ConvolutionOptions options;
  };

  /// Checks the arguments, and copies the indices that `run` needs.
  void prepare(const StepLayout& layout, const Arguments& arguments, SharedArguments& shared);
  void run(const StepLayout& layout, const Arguments& arguments, TokenFetch& fetch);

 private:
  void list_wishes(const StepLayout& layout, int64_t pcp_index, std::vector<int64_t>& tokens) const;
  void add_request(int64_t q_len, int64_t q_start);
  void plan_chunks(const StepLayout& layout);

  int64_t history_ = 0;  ///< The width less one.
  std::vector<int64_t> written_tokens_;
  std::vector<int64_t> written_rows_;
  /// The rank's own state has the rows `remembered_` of the caller's, then the fetched tokens.
  std::vector<int64_t> remembered_;
  std::vector<int64_t> first_remembered_;  ///< By request.
  std::vector<int64_t> wishes_;

  std::vector<int64_t> q_lens_;
  std::vector<int64_t> q_starts_;
  std::vector<int64_t> parents_;
  std::vector<int64_t> reads_;
  Buffer inputs_;
};

}  // namespace splitfuse::detail::parallel
