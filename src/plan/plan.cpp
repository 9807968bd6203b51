#include "splitfuse/plan.hpp"

#include <mutex>
#include <utility>

#include "batch/checked_batch.hpp"
#include "cache/storage.hpp"
#include "core/arrays.hpp"
#include "core/tasks.hpp"
#include "core/turns.hpp"
#include "plan/arguments.hpp"
#include "plan/execute.hpp"
#include "plan/schedule.hpp"
#include "splitfuse/limits.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse {
namespace {

BatchRules rules_for(const CacheGeometry& geometry, int64_t num_q_heads,
                     const PlanOptions& options) {
  check_geometry(geometry);
  require_range("num_q_heads", num_q_heads, 1, limits::kMaxHeads);
  require(num_q_heads % geometry.num_kv_heads == 0,
          "num_q_heads ({}) must be a multiple of num_kv_heads ({})", num_q_heads,
          geometry.num_kv_heads);
  const auto bound = [](std::string_view name, std::optional<int64_t> given, int64_t limit) {
    require_range(name, given.value_or(limit), 0, limit);
    return given.value_or(limit);
  };
  return {.geometry = geometry,
          .band = Band::from(options.window),
          .needs_causal = options.window.size().has_value(),
          .separate_new_kv = options.separate_new_kv,
          .max_requests = bound("max_requests", options.max_requests, limits::kMaxRequests),
          .max_tokens = bound("max_tokens", options.max_tokens, limits::kMaxTokens),
          .max_kv_len = bound("max_kv_len", options.max_kv_len, limits::kMaxLength)};
}

/// A copy of a `Causal`, which outlives the caller's flags.
struct CausalFlags {
  std::vector<uint8_t> flags;
  bool per_request = false;

  void assign(const Causal& causal, int64_t max_requests) {
    const ConstView& view = causal.per_request;
    per_request = static_cast<bool>(view);
    if (!per_request) return flags.assign(1, causal.all ? 1 : 0);
    require_shape("causal", view, "requests", {kAnySize});
    require(view.shape[0] <= max_requests, "causal has {} flags, but max_requests is {}",
            view.shape[0], max_requests);
    const Indices numbers =
        view.dtype == DType::kBool ? Indices() : Indices("causal", view, "requests", {kAnySize});
    flags.resize(view.shape[0]);
    for (int64_t number = 0; number < view.shape[0]; ++number) {
      flags[number] = numbers ? static_cast<uint8_t>(numbers.checked(number, 0, 1))
                              : static_cast<uint8_t>(view.data[number * view.strides[0]]);
    }
  }
};

/// Everything that `update` replaces.
struct Step {
  CausalFlags causal;
  CheckedBatch batch;
  Schedule schedule;
};

}  // namespace

class Plan::State {
 public:
  State(const CacheGeometry& geometry, int64_t num_q_heads, const PlanOptions& options)
      : rules_(rules_for(geometry, num_q_heads, options)),
        num_q_heads_(num_q_heads),
        current_{{}, {}, Schedule(geometry, num_q_heads, options.share_prefixes)},
        spare_(current_),
        executor_(geometry, num_q_heads) {
    if (!options.max_requests || !options.max_tokens || !options.max_kv_len) return;
    for (Step* step : {&current_, &spare_}) {
      step->causal.flags.reserve(rules_.max_requests + 1);
      step->batch.reserve(rules_);
      executor_.reserve(step->schedule.reserve(rules_));
    }
    start_threads();
  }

  /// Builds the step beside the current one, so that an error leaves that as it was.
  void update(const Batch& batch, const Causal* causal) {
    const std::scoped_lock lock(mutex_);
    if (causal != nullptr) {
      spare_.causal.assign(*causal, rules_.max_requests);
    } else {
      spare_.causal = current_.causal;
    }
    const std::vector<uint8_t>& flags = spare_.causal.flags;
    require(!spare_.causal.per_request || std::ssize(flags) == batch.num_requests(),
            "causal has {} flags, but q_lens has {} requests", flags.size(), batch.num_requests());
    spare_.batch.assign(batch, flags, rules_);
    spare_.schedule.assign(spare_.batch, num_threads());
    std::swap(current_, spare_);
  }

  void run(const ConstView& q, const KVCache& cache, const View& out, const RunOptions& options) {
    const std::scoped_lock lock(mutex_);
    const Call call =
        make_call(current_.batch, rules_, num_q_heads_, q, storage_of(cache), out, options);
    executor_.run(current_.schedule, call, out);
  }

  template <class Read>
  auto inspect(const Read& read) {
    const std::scoped_lock lock(mutex_);
    return read(current_);
  }

 private:
  BatchRules rules_;
  int64_t num_q_heads_;
  Step current_;
  Step spare_;
  Executor executor_;
  Turns mutex_;  ///< Calls on one plan take turns: they share its scratch.
};

Plan::Plan(const Batch& batch, const KVCache& cache, int64_t num_q_heads,
           const PlanOptions& options)
    : Plan(batch, cache.geometry(), num_q_heads, options) {}

Plan::Plan(const Batch& batch, const CacheGeometry& geometry, int64_t num_q_heads,
           const PlanOptions& options)
    : state_(std::make_unique<State>(geometry, num_q_heads, options)) {
  update(batch, options.causal);
}

Plan::Plan(Plan&& other) noexcept = default;
Plan& Plan::operator=(Plan&& other) noexcept = default;
Plan::~Plan() = default;

void Plan::update(const Batch& batch) { state_->update(batch, nullptr); }

void Plan::update(const Batch& batch, const Causal& causal) { state_->update(batch, &causal); }

void Plan::run(const ConstView& q, const KVCache& cache, const View& out,
               const RunOptions& options) {
  state_->run(q, cache, out, options);
}

int64_t Plan::num_requests() const {
  return state_->inspect([](const Step& step) { return std::ssize(step.batch.requests); });
}

int64_t Plan::num_tokens() const {
  return state_->inspect([](const Step& step) { return step.batch.num_tokens; });
}

std::vector<int64_t> Plan::work_costs() const {
  return state_->inspect([](const Step& step) {
    std::vector<int64_t> costs;
    for (const WorkItem& item : step.schedule.items) costs.push_back(item.cost);
    return costs;
  });
}

void attention(const ConstView& q, const KVCache& cache, const Batch& batch, const View& out,
               const PlanOptions& plan_options, const RunOptions& run_options) {
  require_query_axes(q, batch.num_tokens());  // Before planning for that many.
  PlanOptions options = plan_options;
  options.separate_new_kv |= run_options.new_keys || run_options.new_values;
  Plan(batch, cache, q.shape[q.rank - 2], options).run(q, cache, out, run_options);
}

}  // namespace splitfuse
