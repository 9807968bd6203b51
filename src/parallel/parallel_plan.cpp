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

Setup make_setup(const Link& link, const Grid& grid, const KVCache& cache, int64_t num_q_heads,
                 const PlanOptions& plan_options, const ParallelOptions& options) {
  require(grid.num_ranks() == link.size(), "grid has {} ranks, but the communicator has {}",
          grid.num_ranks(), link.size());
  const CacheGeometry& geometry = cache.geometry();
  require_range("num_q_heads", num_q_heads, 1, limits::kMaxHeads / grid.dcp);
  require(geometry.num_kv_heads % grid.dcp == 0 || grid.dcp % geometry.num_kv_heads == 0,
          "num_kv_heads ({}) must be a multiple or a divisor of dcp ({})", geometry.num_kv_heads,
          grid.dcp);
  require(num_q_heads * grid.dcp % geometry.num_kv_heads == 0,
          "num_q_heads ({}) times dcp ({}) must be a multiple of num_kv_heads ({})", num_q_heads,
          grid.dcp, geometry.num_kv_heads);
  require(!plan_options.separate_new_kv,
          "separate_new_kv does not apply to a ParallelPlan, which stores the new keys itself");
  require_range("decode_threshold", options.decode_threshold, 0, limits::kMaxTokens);
  require(options.context_route <= ContextRoute::kMoveKeys, "context_route is {}, which is none",
          static_cast<int>(options.context_route));

  const int64_t query_size = cache.dtype() == DType::kFloat32 ? 4 : 2;  // The likely one.
  return {.place = GridPosition(grid, link.rank()),
          .rules = rules_for(geometry, grid.dcp * num_q_heads, plan_options),
          .geometry = geometry,
          .num_q_heads = num_q_heads,
          .window = plan_options.window,
          .share_prefixes = plan_options.share_prefixes,
          .options = options,
          .query_bytes = geometry.head_dim * query_size + (geometry.value_dim + 1) * 4,
          .key_bytes = storage_of(cache).arrays.bytes_per_key()};
}

void add_shared(const Setup& setup, SharedArguments& shared) {
  shared.add("pcp", setup.place.pcp);
  shared.add("dcp", setup.place.dcp);
  shared.add("interleave", setup.place.shard.interleave);
  shared.add("num_q_heads", setup.num_q_heads);
  shared.add("num_kv_heads", setup.geometry.num_kv_heads);
  shared.add("head_dim", setup.geometry.head_dim);
  shared.add("value_dim", setup.geometry.value_dim);
  shared.add("the type of the cache", Digest().add(setup.key_bytes).add(setup.query_bytes));
  shared.add("decode_threshold", setup.options.decode_threshold);
  shared.add("context_route", Digest().add(static_cast<int64_t>(setup.options.context_route)));
}

/// The batch as this rank's cache holds it.
Batch sharded(Batch batch, const Shard& shard) {
  require(!batch.q_starts && !batch.kv_offsets,
          "{} does not apply to a ParallelPlan: a request's keys start at its first page, and its "
          "queries are its last positions",
          batch.q_starts ? "q_starts" : "kv_offsets");
  require(static_cast<bool>(batch.page_table), "page_table is required for a ParallelPlan");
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
  explicit State(Communicator& communicator)
      : link_(communicator), layer_(link_), fetch_(link_), transfer_(link_) {}

  void start(const Grid& grid, const Batch& batch, const KVCache& cache, int64_t num_q_heads,
             const PlanOptions& plan_options, const ParallelOptions& options) {
    plan_step(batch, plan_options.causal,
              [&] { setup_ = make_setup(link_, grid, cache, num_q_heads, plan_options, options); });
  }

  void update(const Batch& batch, const Causal& causal) {
    plan_step(batch, causal, [] {});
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
      require_no_sketch(cache);
      const CacheGeometry& sizes = cache.geometry();
      shared.add("the type of the cache", format_of(cache));
      shared.add("the sizes of the cache", Digest().add(sizes.num_kv_heads).add(sizes.head_dim));
      transfer_.prepare(setup_.place, cache, copies, shared);
    };
    call("copy_slots", check, [&] { transfer_.run(setup_.place, cache); });
  }

  [[nodiscard]] const StepLayout& layout() const { return layout_; }

 private:
  /// Lays the step out beside the current one, so that an error on any rank leaves that as it was.
  template <class Check>
  void plan_step(const Batch& batch, const Causal& causal, const Check& check) {
    Digest identity;
    link_.agree("plan", [&](SharedArguments& shared) {
      check();
      spare_.assign(setup_, sharded(batch, setup_.place.shard), causal);
      add_shared(setup_, shared);
      spare_.add_shared(shared);
      for (size_t entry = 0; entry < SharedArguments::kCapacity; ++entry)
        identity.add(shared[entry].value);
    });
    std::swap(layout_, spare_);
    identity_ = identity;
    layer_.forget_step();
  }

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

  LayerRun layer_;
  TokenFetch fetch_;
  std::vector<int64_t> wanted_;
  SplitConvolution convolution_;
  SlotTransfer transfer_;
};

ParallelPlan::ParallelPlan(Communicator& communicator, const Grid& grid, const Batch& batch,
                           const KVCache& cache, int64_t num_q_heads,
                           const PlanOptions& plan_options, const ParallelOptions& options)
    : state_(std::make_shared<State>(communicator)) {
  state_->start(grid, batch, cache, num_q_heads, plan_options, options);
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
