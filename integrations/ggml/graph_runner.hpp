#pragma once

#include <atomic>
#include <cstdint>
#include <deque>

#include "attention.hpp"
#include "host.hpp"
#include "node.hpp"
#include "team.hpp"

namespace splitfuse::ggml {

struct CallCounts {
  std::atomic<int64_t> served = 0;
  std::atomic<int64_t> all = 0;
};

/// Runs the graphs of one CPU backend. For the length of a run it relabels the attention nodes that
/// splitfuse takes as custom operators. ggml still computes the whole graph in one go, so its
/// threads, their affinity and its abort check stay as they are.
class GraphRunner {
 public:
  /// `compute` is ggml's own function for the backend.
  GraphRunner(const Host& host, ComputeGraph compute, CallCounts& counts);
  GraphRunner(const GraphRunner&) = delete;
  GraphRunner& operator=(const GraphRunner&) = delete;

  Status run(Backend* backend, Graph* graph) noexcept;

 private:
  struct Claim {
    Claim(Tensor* tensor, const Node& node, bool masks_may_differ)
        : tensor(tensor), original(*tensor), node(node), masks_may_differ(masks_may_differ) {}

    Tensor* tensor;
    Tensor original;
    Node node;
    /// Whether a mask that was read for an earlier node may have been written since.
    bool masks_may_differ;
    Team team;
  };

  void claim_nodes(Graph* graph);
  static void on_each_thread(Tensor* tensor, int thread, int num_threads, void* runner);
  void compute(const Claim& claim, int num_threads) noexcept;

  const Host& host_;
  ComputeGraph compute_;
  CallCounts& counts_;
  Tensor custom_node_{};  ///< Its operator and parameters lead to `on_each_thread`.
  Attention attention_;
  std::deque<Claim> claims_;
  bool has_failed_ = false;
};

}  // namespace splitfuse::ggml
