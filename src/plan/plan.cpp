#include "splitfuse/plan.hpp"

#include <atomic>
#include <mutex>
#include <utility>

#include "cache/storage.hpp"
#include "core/turns.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "plan/arguments.hpp"
#include "plan/schedule.hpp"
#include "splitfuse/runtime.hpp"

namespace splitfuse {
namespace {

/// Everything that `update` replaces.
struct PlannedStep {
  CheckedBatch batch;
  Schedule schedule;  ///< Only on the CPU.
};

PlanOptions on_device_of(const KVCache& cache, PlanOptions options) {
  options.device = options.device.value_or(cache.device());
  require<TypeError>(options.device == cache.device(),
                     "device is {}, but must be left out or be that of the cache, {}",
                     *options.device, cache.device());
  return options;
}

}  // namespace

class Plan::State {
 public:
  State(const CacheGeometry& geometry, int64_t num_q_heads, const PlanOptions& options)
      : rules_(rules_for(geometry, num_q_heads, options)),
        current_{{}, Schedule(geometry, num_q_heads, options.share_prefixes)},
        spare_(current_),
        selected_(current_.schedule),
        shares_prefixes_(options.share_prefixes),
        has_capacity_(options.max_requests && options.max_tokens && options.max_kv_len),
        device_(options.device.value_or(Device())) {
    if (!device_.is_cpu()) on_device_ = cuda_backend(device_).make_plan(rules_, options);
    if (!has_capacity_) return;
    masked_.reserve(rules_.max_tokens);
    for (PlannedStep* step : {&current_, &spare_}) {
      step->batch.reserve(rules_);
      if (on_device_) continue;
      CpuBackend::instance().reserve(rules_, step->schedule.reserve(rules_), scratch_);
    }
  }

  /// Builds the step beside the current one, so that an error leaves that as it was.
  void update(const Batch& batch, const Causal* causal) {
    const std::scoped_lock lock(mutex_);
    spare_.batch.causal.assign(causal != nullptr ? *causal : current_.batch.causal.view(),
                               rules_.max_requests);
    spare_.batch.assign(batch, rules_);
    if (on_device_) {
      on_device_->update(spare_.batch);
    } else {
      spare_.schedule.assign(spare_.batch, num_threads());
    }
    std::swap(current_, spare_);
  }

  void run(const ConstView& q, const KVCache& cache, const View& out, const RunOptions& options) {
    const std::scoped_lock lock(mutex_);
    const CacheStorage& pages = storage_on_any_device(cache);
    Call call = checked({q, pages, out, options});
    if (on_device_) return on_device_->run(call, out);
    call.start = std::chrono::steady_clock::now();
    if (call.selected) return pages.backend->attend(call, schedule_selected(call), out, scratch_);
    const bool has_masks = call.mask || call.bias;
    const bool skips_keys = call.skip_mass != 0 && !call.alibi_slopes && call.softcap == 0;
    if (!has_masks && !skips_keys)
      return pages.backend->attend(call, current_.schedule, out, scratch_);

    // The work is divided again, over the keys that the masks leave, or for skipping keys.
    masked_.resize(has_masks ? current_.batch.num_tokens : 0);
    if (has_masks) pages.backend->scan_masks(call, masked_);
    spare_.schedule.assign(current_.batch, num_threads(), masked_, skips_keys);
    pages.backend->attend(call, spare_.schedule, out, scratch_);
  }

  [[nodiscard]] Call checked(const RunArguments& arguments) const {
    require<TypeError>(arguments.cache.keys.device == device_,
                       "cache is on {}, but the plan was made for {}", arguments.cache.keys.device,
                       device_);
    if (on_device_) cuda_backend(device_).check_options(arguments.options);
    const Call call =
        check_run(rules_, current_.batch, arguments, current_.batch.num_tokens, rules_.num_q_heads);
    if (on_device_) on_device_->check(call);
    return call;
  }

  [[nodiscard]] Device device() const { return device_; }

  [[nodiscard]] bool is_made_for(const BatchRules& rules, const PlanOptions& options) const {
    return rules == rules_ && options.share_prefixes == shares_prefixes_ &&
           options.device == device_;
  }

  /// Whether it holds so little memory that nobody would miss it.
  [[nodiscard]] bool is_small() const {
    constexpr int64_t kMostBytes = 4 << 20;
    constexpr int64_t kMostTokens = 256;
    const auto& [workspaces, partials, lists, sketch_weights] = scratch_;
    const int64_t num_bytes = workspaces.num_bytes() + partials.num_bytes() + lists.num_bytes() +
                              sketch_weights.num_bytes() + 4 * std::ssize(current_.batch.pages);
    return !on_device_ && !has_capacity_ && num_bytes <= kMostBytes &&
           std::max(current_.batch.num_tokens, std::ssize(current_.batch.requests)) <= kMostTokens;
  }

  [[nodiscard]] std::vector<int64_t> work_costs() {
    const std::scoped_lock lock(mutex_);
    if (on_device_) return on_device_->work_costs();
    std::vector<int64_t> costs;
    for (const WorkItem& item : current_.schedule.items) costs.push_back(item.cost);
    return costs;
  }

  template <class Read>
  auto inspect(const Read& read) {
    const std::scoped_lock lock(mutex_);
    return read(current_);
  }

 private:
  /// Masks are not scanned, which would take time by the length. Only the first such run takes
  /// memory for the plan's capacity, since most plans never need it.
  const Work& schedule_selected(const Call& call) {
    if (has_capacity_) selected_.reserve_selected(rules_);
    selected_.assign_selected(
        current_.batch, num_threads(),
        {.keys_per_token =
             std::min(call.selected.count() * call.selected.block, limits::kMaxLength),
         .max_kv_len = has_capacity_ ? rules_.max_kv_len : current_.batch.max_kv_len,
         .needs_masks = call.mask || call.bias});
    return selected_;
  }

  BatchRules rules_;
  PlannedStep current_;
  PlannedStep spare_;
  Schedule selected_;
  bool shares_prefixes_;
  bool has_capacity_;
  Device device_;
  std::unique_ptr<DevicePlan> on_device_;  ///< Null on the CPU.
  std::vector<MaskedKeys> masked_;
  Scratch scratch_;
  Turns mutex_;  ///< Calls on one plan take turns: they share its scratch.
};

Plan::Plan(const Batch& batch, const KVCache& cache, int64_t num_q_heads,
           const PlanOptions& options)
    : Plan(batch, cache.geometry(), num_q_heads, on_device_of(cache, options)) {}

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

void Plan::check(const ConstView& q, const KVCache& cache, const View& out,
                 const RunOptions& options) const {
  state_->inspect([&](const PlannedStep& /*step*/) {
    return state_->checked({q, storage_on_any_device(cache), out, options});
  });
}

Device Plan::device() const { return state_->device(); }

int64_t Plan::num_requests() const {
  return state_->inspect([](const PlannedStep& step) { return std::ssize(step.batch.requests); });
}

int64_t Plan::num_tokens() const {
  return state_->inspect([](const PlannedStep& step) { return step.batch.num_tokens; });
}

std::vector<int64_t> Plan::work_costs() const { return state_->work_costs(); }

Products parse_products(std::string_view name) {
  require(name == "exact" || name == "int8", "products is '{}', but must be exact or int8", name);
  return name == "int8" ? Products::kInt8 : Products::kExact;
}

void attention(const ConstView& q, const KVCache& cache, const Batch& batch, const View& out,
               const PlanOptions& plan_options, const RunOptions& run_options) {
  require_query_axes(q, batch.num_tokens(), cache.device());  // Before planning for that many.
  PlanOptions options = on_device_of(cache, plan_options);
  options.separate_new_kv |= run_options.new_keys || run_options.new_values;
  const int64_t num_q_heads = q.shape[q.rank - 2];
  const BatchRules rules = rules_for(cache.geometry(), num_q_heads, options);

  // Taking memory would cost a small call a sixth of its time, so the last one leaves its plan.
  static constinit std::atomic<Plan::State*> left = nullptr;
  std::unique_ptr<Plan::State> plan(left.exchange(nullptr));
  if (!plan || !plan->is_made_for(rules, options))
    plan = std::make_unique<Plan::State>(cache.geometry(), num_q_heads, options);
  plan->update(batch, &options.causal);
  plan->run(q, cache, out, run_options);
  if (plan->is_small()) plan.reset(left.exchange(plan.release()));
}

}  // namespace splitfuse
