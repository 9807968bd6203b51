#pragma once

// Keys that visit the queries of split requests. They travel in turns: in turn n a rank sends to
// the rank n places ahead and hears from the one n places behind, while it attends to what came in
// the turn before. So it never holds more than a few messages, however many ranks there are.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/buffer.hpp"
#include "parallel/kv_message.hpp"
#include "parallel/link.hpp"
#include "parallel/rows.hpp"
#include "parallel/step_layout.hpp"
#include "parallel/sub_batch.hpp"

namespace splitfuse::detail::parallel {

/// The keys of one request in a message; see `SubRequest`.
struct RequestKeys {
  const RequestLayout* request = nullptr;
  Interval keys;
  int64_t first_row = 0;
};

/// Attends the rank's rows of split requests to one message after another, and sums the results.
class Accumulator {
 public:
  explicit Accumulator(const Setup& setup);

  /// `options` have the rank's own heads. `total` is empty, and has all the rank's rows.
  void start(const StepLayout& layout, const ConstView& q, const RunOptions& options,
             const Partial& total);
  /// `requests` are in the batch's order. The first call counts the sinks, so it needs an entry, if
  /// only an empty one, for each split request.
  void attend(const KVCache& message, const Shard& shard, std::span<const RequestKeys> requests);

 private:
  /// An entry of `selected` counts from a sub-request's first key. So keys that begin within a
  /// block are attended in two parts.
  enum Part : uint8_t { kFromBlockStart, kBeforeBlockStart };

  [[nodiscard]] RequestKeys part_of(RequestKeys held, Part part) const;
  void attend(const KVCache& message, const Shard& shard, std::span<const RequestKeys> requests,
              Part part);

  const StepLayout* layout_ = nullptr;
  ConstView q_;
  RunOptions options_;
  Partial total_;
  bool is_first_ = true;
  std::vector<Interval> skipped_rows_;
  SubBatch sub_batch_;
  Buffer partial_;
  Merger merger_{2};
};

/// The step's own keys, among the PCP ranks. A rank gets those that it sees or must store.
class NewKeyFlow {
 public:
  /// The sender's head chunks, or its tail chunks.
  enum Side : uint8_t { kHeads, kTails };

  NewKeyFlow(const Link& link, const Setup& setup, const CacheStorage& like);

  /// Turn 0 is the rank's own keys, which are converted as `like` would store them. Without `k`,
  /// all messages are empty.
  void start(const StepLayout& layout, const ConstView& k, const ConstView& v,
             const CacheStorage& like);
  void send(int64_t turn);
  /// Waits for the message, and writes the tokens of this shard to `cache`.
  void receive(int64_t turn, KVCache& cache);
  void attend(int64_t turn, Side side, Accumulator& accumulator);

 private:
  /// What goes from one PCP index to another.
  struct Manifest {
    std::array<std::vector<RequestKeys>, 2> requests;
    std::vector<int64_t> sender_rows;   ///< For each row of the message.
    std::vector<int64_t> stored_rows;   ///< The rows that the receiver's shard owns,
    std::vector<int64_t> stored_slots;  ///< and their slots, if this rank is the receiver.

    void clear();
  };
  struct Delivery {
    Manifest manifest;
    KvMessage message;

    void reserve(const CacheStorage& like, int64_t num_requests, int64_t num_rows);
  };

  void list(int64_t sender, int64_t receiver, Manifest& manifest) const;
  Delivery& delivery(int64_t turn) { return turn == 0 ? own_ : incoming_.at(turn % 2); }

  Link link_;
  const StepLayout* layout_ = nullptr;
  const CacheStorage* like_ = nullptr;
  Delivery own_;
  Delivery outgoing_;
  std::array<Delivery, 2> incoming_;
};

/// The cached keys of requests on the route `kMoveKeys`, among all shards.
class CachedKeyFlow {
 public:
  CachedKeyFlow(const Link& link, const Setup& setup, const CacheStorage& like);

  /// Packs what can be seen of this shard, and starts the first transfer.
  void start(const StepLayout& layout, const KVCache& cache, int64_t selected_block);
  void attend(Accumulator& accumulator);

 private:
  int64_t list(const Shard& shard);
  void send(int64_t turn);
  [[nodiscard]] Shard source(int64_t turn) const;

  Link link_;
  const StepLayout* layout_ = nullptr;
  const KVCache* cache_ = nullptr;
  std::vector<RequestKeys> requests_;
  std::vector<int64_t> slots_;
  int64_t alignment_ = 1;  ///< Of the first position that is sent of a request.
  KvMessage own_{KvMessage::kToAttend};
  std::array<KvMessage, 2> incoming_{KvMessage(KvMessage::kToAttend),
                                     KvMessage(KvMessage::kToAttend)};
};

}  // namespace splitfuse::detail::parallel
