#include "splitfuse/parallel_plan.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/arrays.hpp"
#include "parallel/layer_run.hpp"
#include "parallel/link.hpp"
#include "parallel/slot_transfer.hpp"
#include "parallel/split_convolution.hpp"
#include "parallel/step_layout.hpp"
#include "parallel/token_fetch.hpp"

namespace splitfuse {

using namespace parallel;  // NOLINT(google-build-using-namespace)

namespace {

/// The batch as this rank's cache holds it.
Batch sharded(Batch batch, const Shard& shard) {
  require(batch.shard == Shard{} || batch.shard == shard,
          "the batch's shard is {} of {} with interleave {}, but the grid gives this rank {} of {} "
          "with interleave {}",
          batch.shard.index, batch.shard.count, batch.shard.interleave, shard.index, shard.count,
          shard.interleave);
  batch.shard = shard;
  return batch;
}

}  // namespace

class ParallelPlan::State : public std::enable_shared_from_this<State> {
 public:
  State(const Link& link, const Setup& setup, const KVCache& cache)
      : link_(link),
        setup_(setup),
        layout_(setup_),
        spare_(setup_),
        layer_(link_, setup_, cache),
        fetch_(link_),
        transfer_(link_) {}

  /// Lays a step out beside the current one, so that an error on any rank leaves that as it was.
  void propose(const Batch& batch, const Causal& causal, SharedArguments& shared) {
    spare_.assign(sharded(batch, setup_.place.shard), causal);
    setup_.add_shared(shared);
    spare_.add_shared(shared);
    spare_identity_ = {};
    for (size_t entry = 0; entry < SharedArguments::kCapacity; ++entry)
      spare_identity_.add(shared[entry].value);
  }

  void accept() {
    std::swap(layout_, spare_);
    identity_ = spare_identity_;
    layer_.forget_step();
  }

  void update(const Batch& batch, const Causal& causal) {
    link_.agree("plan", [&](SharedArguments& shared) { propose(batch, causal, shared); });
    accept();
  }

  void run(const LayerRun::Arguments& arguments) {
    call(
        "run", [&](SharedArguments& shared) { LayerRun::check(layout_, arguments, shared); },
        [&] { layer_.run(layout_, arguments); });
  }

  void gather(const ConstView& x, const View& out, const ConstView& tokens) {
    const auto wishes = [&](int64_t /*pcp_index*/, std::vector<int64_t>& list) { list = wanted_; };
    call(
        "gather", [&](SharedArguments& shared) { check_gather(x, out, tokens, shared); },
        [&] { fetch_.run(layout_, x, wishes, out); });
  }

  void convolve(const SplitConvolution::Arguments& arguments) {
    call(
        "convolve",
        [&](SharedArguments& shared) { convolution_.prepare(layout_, arguments, shared); },
        [&] { convolution_.run(layout_, arguments, fetch_); });
  }

  void copy_slots(KVCache& cache, const SlotCopies& copies) {
    const auto check = [&](SharedArguments& shared) {
      check_writable(storage_of(cache));
      const CacheGeometry& sizes = cache.geometry();
      shared.add("the type of the cache", format_of(cache));
      shared.add("the sizes of the cache", Digest().add(sizes.num_kv_heads).add(sizes.head_dim));
      transfer_.prepare(setup_.place, cache, copies, shared);
    };
    call("copy_slots", check, [&] { transfer_.run(setup_.place, cache); });
  }

  [[nodiscard]] const StepLayout& layout() const { return layout_; }

 private:
  template <class Check, class Exchange>
  void call(std::string_view name, const Check& check, const Exchange& exchange) {
    link_.agree(name, [&](SharedArguments& shared) {
      shared.add("the batch or the options of the plan in use", identity_);
      check(shared);
    });
    link_.exchange(shared_from_this(), exchange);
  }

  void check_gather(const ConstView& x, const View& out, const ConstView& tokens,
                    SharedArguments& shared) {
    layout_.require_all_rows("x", x);
    const Indices chosen = tokens ? Indices("tokens", tokens, "tokens", {kAnySize}) : Indices();
    wanted_.resize(chosen ? chosen.size() : layout_.num_tokens());
    Digest digest;
    for (int64_t index = 0; index < std::ssize(wanted_); ++index) {
      wanted_[index] = chosen ? chosen.checked(index, 0, layout_.num_tokens() - 1) : index;
      digest.add(wanted_[index]);
    }
    require_valid("out", out);
    require_dtype("out", out, x.dtype);
    require(out.rank == x.rank && out.shape[0] == std::ssize(wanted_) &&
                std::equal(&x.shape[1], x.shape.data() + x.rank, &out.shape[1]),
            "out has shape {}, but must have {} rows like those of x, {}", out, wanted_.size(), x);
    require_writable("out", out);
    require_apart("out", out, "x", x);

    Digest row;
    for (int axis = 1; axis < x.rank; ++axis) row.add(x.shape[axis]);
    shared.add("tokens", digest);
    shared.add("the shape of a row of x", row);
    shared.add("the type of x", Digest().add(static_cast<int64_t>(x.dtype)));
  }

  Link link_;
  Setup setup_;
  StepLayout layout_;
  StepLayout spare_;
  Digest identity_;
  Digest spare_identity_;

  LayerRun layer_;
  TokenFetch fetch_;
  std::vector<int64_t> wanted_;
  SplitConvolution convolution_;
  SlotTransfer transfer_;
};

ParallelPlan::ParallelPlan(Communicator& communicator, const Grid& grid, const Batch& batch,
                           const KVCache& cache, int64_t num_q_heads,
                           const PlanOptions& plan_options, const ParallelOptions& options) {
  const Link link(communicator);
  link.agree("plan", [&](SharedArguments& shared) {
    const Setup setup(link, grid, cache, num_q_heads, plan_options, options);
    state_ = std::make_shared<State>(link, setup, cache);
    state_->propose(batch, plan_options.causal, shared);
  });
  state_->accept();
}

ParallelPlan::ParallelPlan(ParallelPlan&& other) noexcept = default;
ParallelPlan& ParallelPlan::operator=(ParallelPlan&& other) noexcept = default;
ParallelPlan::~ParallelPlan() = default;

void ParallelPlan::update(const Batch& batch) { state_->update(batch, state_->layout().causal()); }

void ParallelPlan::update(const Batch& batch, const Causal& causal) {
  state_->update(batch, causal);
}

void ParallelPlan::run(const ConstView& q, const ConstView& k, const ConstView& v, KVCache& cache,
                       const View& out, const RunOptions& options) {
  state_->run({q, k, v, cache, out, options});
}

void ParallelPlan::gather(const ConstView& x, const View& out, const ConstView& tokens) {
  state_->gather(x, out, tokens);
}

void ParallelPlan::convolve(const ConstView& x, const ConstView& weight,
                            const ConvolutionState& state, const View& out,
                            const ConvolutionOptions& options) {
  state_->convolve({x, weight, state, out, options});
}

void ParallelPlan::copy_slots(KVCache& cache, const SlotCopies& copies) {
  state_->copy_slots(cache, copies);
}

int64_t ParallelPlan::num_rows() const { return state_->layout().num_rows(); }
int64_t ParallelPlan::num_tokens() const { return state_->layout().num_tokens(); }
std::span<const int64_t> ParallelPlan::row_tokens() const { return state_->layout().row_tokens(); }

std::span<const int64_t> ParallelPlan::row_positions() const {
  return state_->layout().row_positions();
}

std::span<const int64_t> ParallelPlan::restore_order() const {
  return state_->layout().restore_order();
}

}  // namespace splitfuse
