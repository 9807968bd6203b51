#pragma once

// Keys that visit the queries of split requests. They travel in turns: in turn n a rank sends to
// the rank n places ahead and hears from the one n places behind, while it attends to what came in
// the turn before. So it never holds more than a few parcels, however many ranks there are.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/link.hpp"
#include "parallel/parcel.hpp"
#include "parallel/pass.hpp"
#include "parallel/rows.hpp"
#include "parallel/step_layout.hpp"

namespace splitfuse::parallel {

/// The keys of one request in a parcel; see `Piece`.
struct Lot {
  const RequestLayout* request = nullptr;
  Interval keys;
  int64_t first_row = 0;
};

/// Attends the rank's rows of split requests to one parcel after another, and sums the results.
class Accumulator {
 public:
  /// `options` have the rank's own heads. `total` is empty, and has all the rank's rows.
  void start(const StepLayout& layout, const ConstView& q, const RunOptions& options,
             const Partial& total);
  /// `lots` are in the batch's order. The first call counts the sinks, so it needs a lot, if only
  /// an empty one, for each split request. A flow brings its own `pass`, whose plan fits its
  /// parcels.
  void attend(Pass& pass, const KVCache& parcel, const Shard& shard, std::span<const Lot> lots);

 private:
  const StepLayout* layout_ = nullptr;
  ConstView q_;
  RunOptions options_;
  Partial total_;
  bool is_first_ = true;
  std::vector<Interval> skipped_rows_;
  Buffer partial_;
  Merger merger_;
};

/// The step's own keys, among the PCP ranks. A rank gets those that it sees or must store.
class NewKeyFlow {
 public:
  /// The sender's head chunks, or its tail chunks.
  enum Side : uint8_t { kHeads, kTails };

  explicit NewKeyFlow(const Link& link) : link_(link) {}

  /// Turn 0 is the rank's own keys, which are converted as the cache would store them.
  void start(const StepLayout& layout, const ConstView& k, const ConstView& v,
             const KVCache& cache);
  void send(int64_t turn);
  /// Waits for the parcel, and writes the tokens of this shard to `cache`.
  void receive(int64_t turn, KVCache& cache);
  void attend(int64_t turn, Side side, Accumulator& accumulator);

 private:
  /// What goes from one PCP index to another.
  struct Manifest {
    std::array<std::vector<Lot>, 2> lots;
    std::vector<int64_t> sender_rows;   ///< For each row of the parcel.
    std::vector<int64_t> stored_rows;   ///< The rows that the receiver's shard owns,
    std::vector<int64_t> stored_slots;  ///< and their slots, if this rank is the receiver.
  };
  struct Delivery {
    Manifest manifest;
    Parcel parcel;
  };

  void list(int64_t sender, int64_t receiver, Manifest& manifest) const;
  Delivery& delivery(int64_t turn) { return turn == 0 ? own_ : incoming_.at(turn % 2); }

  Link link_;
  const StepLayout* layout_ = nullptr;
  const KVCache* cache_ = nullptr;
  Pass pass_;
  Delivery own_;
  Delivery outgoing_;
  std::array<Delivery, 2> incoming_;
};

/// The cached keys of requests on the route `kMoveKeys`, among all shards.
class CachedKeyFlow {
 public:
  explicit CachedKeyFlow(const Link& link) : link_(link) {}

  /// Packs what can be seen of this shard, and starts the first transfer.
  void start(const StepLayout& layout, const KVCache& cache);
  void attend(Accumulator& accumulator);

 private:
  int64_t list(const Shard& shard);
  void send(int64_t turn);
  [[nodiscard]] Shard source(int64_t turn) const;

  Link link_;
  const StepLayout* layout_ = nullptr;
  const KVCache* cache_ = nullptr;
  std::vector<Lot> lots_;
  std::vector<int64_t> slots_;
  int64_t capacity_ = 0;
  Pass pass_;
  Parcel own_;
  std::array<Parcel, 2> incoming_;
};

}  // namespace splitfuse::parallel
