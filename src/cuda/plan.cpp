#include "cuda/plan.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "cuda/rows.hpp"
#include "cuda/support.hpp"

namespace splitfuse::detail::cuda {

CudaPlan::CudaPlan(Gpu gpu, SpareWorkspaces& spares, const BatchRules& rules,
                   const PlanOptions& options)
    : gpu_(gpu),
      spares_(spares),
      num_q_heads_(rules.num_q_heads),
      dim_(rules.geometry.head_dim),
      current_(rules),
      spare_(rules) {
  require_supported(rules.geometry, options);
  const Queue queue(gpu_);
  queue.require_no_capture("making a plan, as attention does,",
                           "make it before, and capture only its run");
  if (!options.max_requests || !options.max_tokens || !options.max_kv_len) {
    workspace_ = spares_.take();
    return;
  }
  capacity_ = current_.reserve(rules);
  spare_.reserve(rules);
  workspace_ = std::make_unique<Workspace>();
  reserve(*capacity_);
}

CudaPlan::~CudaPlan() {
  // No event tells when a graph's replay ends, so memory that one may use is not handed on.
  if (!capacity_) spares_.give_back(std::move(workspace_));
}

void CudaPlan::reserve(const StepSizes& sizes) {
  workspace_->reserve(sizes.step_bytes(),
                      checked_product("the plan's partial results",
                                      {sizes.partials, num_q_heads_, dim_ + kWeightFloats, 4}));
}

void CudaPlan::update(const CheckedBatch& batch) {
  require_supported(batch);
  const Queue queue(gpu_);
  queue.require_no_capture("update", "call it before each replay");
  spare_.assign(batch);
  reserve(spare_.sizes());
  workspace_->upload(spare_, queue);
  std::swap(current_, spare_);
}

void CudaPlan::check(const Call& call) const {
  require_supported(call);
  if (capacity_) return;
  Queue(gpu_).require_no_capture("a plan without a capacity",
                                 "give it max_requests, max_tokens and max_kv_len");
}

AttentionArguments CudaPlan::arguments_of(const Call& call, const View& out) const {
  const bool by_request = out.rank == 4;
  return {.step = workspace_->step(),
          .partials = workspace_->partials(),
          .num_kv_heads = call.num_q_heads / call.group,
          .group = call.group,
          .dim = call.head_dim,
          .page_size = static_cast<uint32_t>(call.page_size),
          .num_sinks = call.num_sinks,
          .scale = call.scale,
          .softcap = call.softcap,
          .by_request = by_request,
          .request_axis = static_cast<int32_t>(by_request ? out.shape[0] : 1),
          .token_axis = static_cast<int32_t>(out.shape[by_request ? 1 : 0]),
          .q = rows_of(call.q),
          .out = rows_of(call.out),
          .lse = rows_of(call.lse),
          .keys = rows_of(call.cache.keys),
          .values = rows_of(call.cache.values),
          .sink_keys = rows_of(call.sinks.keys),
          .sink_values = rows_of(call.sinks.values),
          .alibi_slopes = rows_of(call.alibi_slopes),
          .sink_logits = rows_of(call.sink_logits)};
}

void CudaPlan::run(const Call& call, const View& out) {
  if (is_empty(out)) return;
  const AttentionArguments arguments = arguments_of(call, out);
  const int64_t num_rows = int64_t{arguments.request_axis} * arguments.token_axis;
  const Queue queue(gpu_);
  const auto launch = [&](const StepSizes& sizes, bool may_have_padding) {
    for (const Shape shape : {kPrefill, kDecode}) {
      queue.launch(attention_kernel(arguments.keys.dtype, arguments.dim, shape),
                   sizes.items[shape] * arguments.num_kv_heads, arguments);
    }
    const int64_t merges = std::min(sizes.split_tokens, num_rows) * num_q_heads_;
    queue.launch(finish_kernel(), std::max(merges, may_have_padding ? num_rows : 0), arguments);
  };
  // A graph must serve every later step. The kernels find their counts in the workspace.
  if (capacity_ && queue.is_capturing()) return launch(*capacity_, true);
  const StepSizes sizes = current_.sizes();
  workspace_->use(queue, [&] { launch(sizes, num_rows != sizes.tokens); });
}

}  // namespace splitfuse::detail::cuda
