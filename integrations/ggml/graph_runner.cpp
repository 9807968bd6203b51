#include "graph_runner.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <exception>
#include <span>
#include <vector>

namespace splitfuse::ggml {
namespace {

void copy_operator(const Tensor& from, Tensor& to) {
  to.op = from.op;
  std::ranges::copy(from.op_params, to.op_params);
}

const Tensor* owner_of(const Tensor& tensor) {
  return tensor.view_src != nullptr ? tensor.view_src : &tensor;
}

}  // namespace

GraphRunner::GraphRunner(const Host& host, ComputeGraph compute, CallCounts& counts)
    : host_(host), compute_(compute), counts_(counts) {
  const OwnedContext context = host.new_context(4 * host.tensor_overhead());
  custom_node_ = *host.custom_4d(context.get(), kF32, 1, 1, 1, 1, nullptr, 0, on_each_thread,
                                 kAllThreads, this);
}

Status GraphRunner::run(Backend* backend, Graph* graph) noexcept {
  try {
    claim_nodes(graph);
  } catch (const std::bad_alloc&) {
    return kAllocFailed;
  }
  has_failed_ = false;
  for (Claim& claim : claims_) copy_operator(custom_node_, *claim.tensor);
  const Status status = compute_(backend, graph);
  for (Claim& claim : claims_) copy_operator(claim.original, *claim.tensor);
  return has_failed_ ? kFailed : status;
}

void GraphRunner::claim_nodes(Graph* graph) {
  claims_.clear();
  // Each run refills the masks. Within one, only a node that is a view of a mask can write it.
  bool masks_may_differ = true;
  std::vector<const Tensor*> masks;
  const auto is_mask = [&](const Tensor* tensor) { return std::ranges::count(masks, tensor) != 0; };

  for (Tensor* tensor : std::span(host_.graph_nodes(graph), host_.graph_n_nodes(graph))) {
    if (tensor->view_src != nullptr && is_mask(tensor->view_src)) masks_may_differ = true;
    if (tensor->op != host_.attention_op || std::ranges::count(tensor->ne, 0) != 0 ||
        (tensor->flags & host_.compute_flags) != host_.compute_flags) {
      continue;
    }
    const std::optional<Node> node = read_node(host_, *tensor);
    if (!node || !attention_.accepts(*node)) {
      ++counts_.all;
      continue;
    }
    claims_.emplace_back(tensor, *node, masks_may_differ);
    masks_may_differ = false;
    for (const Tensor* input : {node->mask, node->kv_rows}) {
      if (input != nullptr && !is_mask(owner_of(*input))) masks.push_back(owner_of(*input));
    }
  }
}

void GraphRunner::on_each_thread(Tensor* tensor, int thread, int num_threads, void* runner) {
  auto& self = *static_cast<GraphRunner*>(runner);
  Claim& claim = *std::ranges::find(self.claims_, tensor, &Claim::tensor);
  if (thread != 0) return claim.team.help();
  claim.team.lead([&] { self.compute(claim, num_threads); });
}

void GraphRunner::compute(const Claim& claim, int num_threads) noexcept {
  ++counts_.all;
  try {
    // Backends that run at once may overwrite each other's count. That changes no result.
    check(splitfuse_set_num_threads(num_threads));
    if (claim.masks_may_differ) attention_.forget_masks();
    attention_.compute(claim.node);
    ++counts_.served;
  } catch (const std::exception& error) {
    // It is too late to hand the node back. The rest of the graph runs on zeros, and then fails.
    if (!has_failed_) std::fprintf(stderr, "splitfuse: attention failed: %s\n", error.what());
    has_failed_ = true;
    std::memset(claim.tensor->data, 0, claim.tensor->ne[3] * claim.tensor->nb[3]);
  }
}

}  // namespace splitfuse::ggml
