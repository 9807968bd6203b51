#pragma once

#include <cstdint>
#include <vector>

#include "parallel/link.hpp"
#include "parallel/parcel.hpp"
#include "parallel/place.hpp"
#include "splitfuse/step.hpp"

namespace splitfuse::parallel {

/// Copies cached tokens from slot to slot, where the two may lie in different shards.
class SlotTransfer {
 public:
  explicit SlotTransfer(const Link& link) : link_(link) {}

  /// Checks the copies, and sorts those that concern this rank by the other shard.
  void prepare(const Place& place, const KVCache& cache, const SlotCopies& copies, Terms& terms);
  void run(const Place& place, KVCache& cache);

 private:
  struct Peer {
    std::vector<int64_t> sources;
    std::vector<int64_t> targets;
    Parcel sent;
    Parcel received;
  };

  Link link_;
  std::vector<Peer> peers_;
};

}  // namespace splitfuse::parallel
