#pragma once

#include <cstdint>
#include <vector>

#include "parallel/grid_position.hpp"
#include "parallel/kv_message.hpp"
#include "parallel/link.hpp"
#include "splitfuse/step.hpp"

namespace splitfuse::detail::parallel {

/// Copies cached tokens from slot to slot, where the two may lie in different shards.
class SlotTransfer {
 public:
  explicit SlotTransfer(const Link& link) : link_(link) {}

  /// Checks the copies, and sorts those that concern this rank by the other shard.
  void prepare(const GridPosition& place, const KVCache& cache, const SlotCopies& copies,
               SharedArguments& shared);
  void run(const GridPosition& place, KVCache& cache);

 private:
  struct Peer {
    std::vector<int64_t> sources;
    std::vector<int64_t> targets;
    KvMessage sent;
    KvMessage received;
  };

  Link link_;
  std::vector<Peer> peers_;
};

}  // namespace splitfuse::detail::parallel
