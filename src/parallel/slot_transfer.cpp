#include "parallel/slot_transfer.hpp"

#include "core/arrays.hpp"

namespace splitfuse::detail::parallel {

void SlotTransfer::prepare(const GridPosition& place, const KVCache& cache,
                           const SlotCopies& copies, SharedArguments& shared) {
  const Indices sources("sources", copies.sources, "copies", {kAnySize});
  const Indices targets("targets", copies.targets, "copies", {sources.size()});
  const Indices source_shards("source_shards", copies.source_shards, "copies", {sources.size()});
  const Indices target_shards("target_shards", copies.target_shards, "copies", {sources.size()});
  const int64_t last_slot = cache.geometry().num_pages * cache.geometry().page_size - 1;
  peers_.resize(place.shard.count);
  for (Peer& peer : peers_) {
    peer.sources.clear();
    peer.targets.clear();
  }
  Digest shards;
  for (int64_t pair = 0; pair < sources.size(); ++pair) {
    const int64_t from = source_shards.checked(pair, 0, place.shard.count - 1);
    const int64_t to = target_shards.checked(pair, 0, place.shard.count - 1);
    if (from == place.shard.index)
      peers_[to].sources.push_back(sources.checked(pair, 0, last_slot));
    if (to == place.shard.index)
      peers_[from].targets.push_back(targets.checked(pair, 0, last_slot));
    shards.add(from).add(to);
  }
  shared.add("the shards of the copies", shards);
}

void SlotTransfer::run(const GridPosition& place, KVCache& cache) {
  for (int64_t shard = 0; shard < place.shard.count; ++shard) {
    Peer& peer = peers_[shard];
    peer.sent.reserve(storage_of(cache), std::ssize(peer.sources));
    peer.sent.pack(cache, peer.sources);
    if (shard == place.shard.index) continue;
    peer.received.reserve(storage_of(cache), std::ssize(peer.targets));
    link_.receive(Channel::kCachedKeys, place.holder(shard), peer.received.bytes());
    link_.send(Channel::kCachedKeys, place.holder(shard), peer.sent.bytes());
  }
  link_.wait(Channel::kCachedKeys);
  for (int64_t shard = 0; shard < place.shard.count; ++shard) {
    const Peer& peer = peers_[shard];
    (shard == place.shard.index ? peer.sent : peer.received).unpack({}, cache, peer.targets);
  }
}

}  // namespace splitfuse::detail::parallel
