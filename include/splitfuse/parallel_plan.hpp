#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "splitfuse/batch.hpp"
#include "splitfuse/communicator.hpp"
#include "splitfuse/convolution.hpp"
#include "splitfuse/grid.hpp"
#include "splitfuse/kv_cache.hpp"
#include "splitfuse/options.hpp"
#include "splitfuse/step.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse {

/// How a prompt's rows meet the keys that earlier steps left on other ranks.
enum class ContextRoute : uint8_t {
  kCheapest,     ///< For each request, the one of the two that sends fewer bytes.
  kMoveQueries,  ///< The queries visit every shard, and partial results come back.
  kMoveKeys,     ///< Every shard visits the queries.
};

struct ParallelOptions {
  /// A request with more new tokens is split over the PCP ranks, unless they form a tree. Every
  /// rank has all the rows of the others.
  int64_t decode_threshold = 16;
  ContextRoute context_route = ContextRoute::kCheapest;
};

/// The work of one step on one rank of a grid. All ranks make the same calls with the same batch,
/// though each may have its own page table and `kv_offsets`. If they differ, or one has bad input,
/// the call throws `Error` on all of them and changes nothing.
///
/// A rank works on its own *rows*: for each request in turn either all its tokens, or a head and a
/// tail chunk of them, padded so that all ranks have as many rows and as much work.
///
///     10 tokens, pcp 3:   rank 0: 0 1 . .    rank 1: 2 3 8 9    rank 2: 4 5 6 7
class ParallelPlan {
 public:
  /// `batch` is the whole step. `cache` gives the geometry and the type, and `num_q_heads` counts
  /// this rank's heads. With a capacity, the plan takes the memory for `update` and `run` at once.
  /// The communicator must outlive the plan.
  ParallelPlan(Communicator& communicator, const Grid& grid, const Batch& batch,
               const KVCache& cache, int64_t num_q_heads, const PlanOptions& plan_options = {},
               const ParallelOptions& options = {});
  ParallelPlan(ParallelPlan&& other) noexcept;
  ParallelPlan& operator=(ParallelPlan&& other) noexcept;
  ~ParallelPlan();

  /// Plans the next step in place.
  void update(const Batch& batch);
  void update(const Batch& batch, const Causal& causal);

  /// Stores the step's keys and values in the shards that own them, then attends. q, k, v and out
  /// are [rows, heads, dim], with the heads that `Grid` gives this rank; `v` is left out where the
  /// values lie in the keys. Pad rows, and any beyond `num_rows()`, get 0 and an LSE of -inf.
  ///
  /// A key is stored at its token's position, if that is from 0 to kv_len - 1. Without `k` and `v`,
  /// as `separate_new_kv` requires, nothing is stored and the cache may be read-only.
  ///
  /// `q_rope`, `new_keys`, `new_values`, `selected` and `lse` go by rows. The other options are
  /// those that a single rank would have for the whole batch and the heads of its DCP group.
  void run(const ConstView& q, const ConstView& k, const ConstView& v, KVCache& cache,
           const View& out, const RunOptions& options = {});

  /// Collects the rows x [rows, ...] of all PCP ranks into out [tokens, ...], in the batch's order.
  /// With `tokens`, a list of indices into the batch's tokens, it collects only those.
  void gather(const ConstView& x, const View& out, const ConstView& tokens = {});

  /// `splitfuse::convolve` on this rank's rows of x and out. `state` is that of the whole batch,
  /// and every rank keeps all of it.
  void convolve(const ConstView& x, const ConstView& weight, const ConvolutionState& state,
                const View& out, const ConvolutionOptions& options = {});

  /// Carries out the copies of `Sequences::accept`, between ranks where a token changes its shard.
  /// All sources are read before any target is written.
  void copy_slots(KVCache& cache, const SlotCopies& copies);

  [[nodiscard]] int64_t num_rows() const;
  [[nodiscard]] int64_t num_tokens() const;
  /// [rows]: the batch's token in each row, or -1 for a pad. Good until the next `update`.
  [[nodiscard]] std::span<const int64_t> row_tokens() const;
  /// [rows]: the position of each, or 0 for a pad. A draft in a tree follows its parent.
  [[nodiscard]] std::span<const int64_t> row_positions() const;
  /// [tokens]: where each token lies among the rows of all PCP ranks, laid end to end.
  [[nodiscard]] std::span<const int64_t> restore_order() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace splitfuse
