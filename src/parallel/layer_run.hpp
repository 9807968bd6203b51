#pragma once

#include "core/buffer.hpp"
#include "parallel/key_flows.hpp"
#include "parallel/link.hpp"
#include "parallel/query_flow.hpp"
#include "parallel/step_layout.hpp"

namespace splitfuse::detail::parallel {

/// One layer's attention on one rank: the flows, interleaved so that transfers have work to hide
/// behind.
class LayerRun {
 public:
  struct Arguments {
    const ConstView& q;
    const ConstView& k;
    const ConstView& v;
    KVCache& cache;
    const View& out;
    const RunOptions& options;
  };

  /// Takes the memory for the setup's capacity, and for caches like this one.
  LayerRun(const Link& link, const Setup& setup, const KVCache& cache);

  /// After this, nothing in `run` can find fault with the arguments.
  static void check(const StepLayout& layout, const Arguments& arguments, SharedArguments& shared);

  /// The next `run` has another step.
  void forget_step() { is_planned_ = false; }
  void run(StepLayout& layout, const Arguments& arguments);

 private:
  ConstView whole_queries(const ConstView& q, const ConstView& q_rope);
  void start_new_keys(const StepLayout& layout, const Arguments& arguments);

  bool is_planned_ = false;
  CacheStorage plain_rows_;  ///< How separate new keys travel.
  std::array<QueryFlow, 2> query_flows_;
  NewKeyFlow new_keys_;
  CachedKeyFlow cached_keys_;
  Accumulator accumulator_;
  Buffer queries_;
  Buffer total_;
  Merger merger_{1};
};

}  // namespace splitfuse::detail::parallel
