#include "parallel/key_flows.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// The most rows of a shard that a step within the capacity sends. Where the route is forced, that
/// goes by the size of the cache, since no machine may have room for every request at full length.
int64_t most_cached_rows(const Setup& setup, const Capacity& most) {
  const Shard first{0, setup.place.shard.count, setup.place.shard.interleave};
  const int64_t keys = setup.options.context_route == ContextRoute::kCheapest
                           ? ceil_div(setup.most_keys_to_move(most.tokens), first.count)
                           : setup.geometry.num_pages * setup.geometry.page_size;
  const int64_t for_rounding = most.split_requests * 2 * first.interleave;
  return std::min(keys + for_rounding, most.split_requests * first.local_length(most.kv_len));
}

}  // namespace

Accumulator::Accumulator(const Setup& setup) : sub_batch_(SubBatch::for_messages(setup)) {
  const Capacity most = setup.capacity_for(Route::kNewKeysOnly);
  skipped_rows_.reserve(2 * most.split_requests);
  Partial::reserve(partial_, most.rows, setup.num_q_heads, setup.geometry.value_dim);
}

void Accumulator::start(const StepLayout& layout, const ConstView& q, const RunOptions& options,
                        const Partial& total) {
  layout_ = &layout;
  q_ = q;
  options_ = options;
  total_ = total;
  is_first_ = true;
}

void Accumulator::attend(const KVCache& message, const Shard& shard,
                         std::span<const RequestKeys> requests) {
  attend(message, shard, requests, kFromBlockStart);
  if (options_.selected_block > 1) attend(message, shard, requests, kBeforeBlockStart);
}

/// Only new keys are ever cut: a shard's begin with a block.
RequestKeys Accumulator::part_of(RequestKeys held, Part part) const {
  const int64_t cut = std::min(round_up(held.keys.begin, options_.selected_block), held.keys.end);
  if (part == kBeforeBlockStart) return {held.request, {held.keys.begin, cut}, held.first_row};
  return {held.request, {cut, held.keys.end}, held.first_row + cut - held.keys.begin};
}

void Accumulator::attend(const KVCache& message, const Shard& shard,
                         std::span<const RequestKeys> requests, Part part) {
  sub_batch_.start(*layout_, shard);
  skipped_rows_.clear();
  Interval rows;
  for (const RequestKeys& all : requests) {
    const RequestKeys held = part_of(all, part);
    for (const Chunk& chunk : layout_->chunks(*held.request, layout_->place().p)) {
      const bool sees_keys =
          !overlap(layout_->visible(*held.request, chunk.positions), held.keys).empty();
      if (chunk.positions.empty() || !(sees_keys || is_first_)) continue;
      if (rows.empty()) rows = {chunk.first_row, chunk.first_row};
      skipped_rows_.push_back({rows.end, chunk.first_row});
      sub_batch_.skip_rows(chunk.first_row - rows.end);
      sub_batch_.add({held.request, chunk.positions, held.keys, held.first_row});
      rows.end = chunk.first_row + chunk.positions.size();
    }
  }
  if (rows.empty()) return;

  const ConstView q = q_.slice(0, rows.begin, rows.end);
  const Partial total = total_.rows(rows.begin, rows.size());
  RunOptions options = options_;
  if (options.selected) options.selected = options.selected.slice(0, rows.begin, rows.end);
  if (is_first_) {
    sub_batch_.run(q, message, total, options);
    // The rows in between have seen the sinks too, but belong to no request or to another flow.
    for (const Interval skipped : skipped_rows_) total_.rows(skipped.begin, skipped.size()).clear();
    is_first_ = false;
    return;
  }
  const Partial partial = Partial::reserve(partial_, rows.size(), q.shape[1], total.out.shape[2]);
  sub_batch_.run(q, message, partial, without_sinks(options));
  merger_.add(total);
  merger_.add(partial);
  merger_.merge_into(total);
}

void NewKeyFlow::Manifest::clear() {
  for (std::vector<RequestKeys>& side : requests) side.clear();
  for (auto* rows : {&sender_rows, &stored_rows, &stored_slots}) rows->clear();
}

void NewKeyFlow::Delivery::reserve(const CacheStorage& like, int64_t num_requests,
                                   int64_t num_rows) {
  for (std::vector<RequestKeys>& side : manifest.requests) side.reserve(num_requests);
  for (auto* rows : {&manifest.sender_rows, &manifest.stored_rows, &manifest.stored_slots}) {
    rows->reserve(num_rows);
  }
  message.reserve(like, num_rows);
}

NewKeyFlow::NewKeyFlow(const Link& link, const Setup& setup, const CacheStorage& like)
    : link_(link) {
  const Capacity most = setup.capacity_for(Route::kNewKeysOnly);
  own_.reserve(like, most.split_requests, most.rows);
  if (setup.place.pcp == 1) return;
  outgoing_.reserve(like, most.split_requests, most.split_rows);
  for (Delivery& incoming : incoming_) incoming.reserve(like, most.split_requests, most.split_rows);
}

void NewKeyFlow::start(const StepLayout& layout, const ConstView& k, const ConstView& v,
                       const CacheStorage& like) {
  layout_ = &layout;
  like_ = &like;
  Manifest& manifest = own_.manifest;
  manifest.clear();
  for (const RequestLayout& request : layout.requests()) {
    if (request.route == Route::kWhole) continue;
    for (const Side side : {kHeads, kTails}) {
      const Chunk chunk = layout.chunks(request, layout.place().p).at(side);
      const Interval keys = overlap(request.keys_of(chunk.positions), request.uncached());
      manifest.requests.at(side).push_back({&request, keys, chunk.first_row});
    }
  }
  manifest.sender_rows.resize(k ? layout.num_rows() : 0);
  std::iota(manifest.sender_rows.begin(), manifest.sender_rows.end(), 0);
  own_.message.reserve(like, std::ssize(manifest.sender_rows));
  if (k) own_.message.write(k, v, manifest.sender_rows);
}

void NewKeyFlow::list(int64_t sender, int64_t receiver, Manifest& manifest) const {
  const GridPosition& place = layout_->place();
  Shard shard = place.shard;
  shard.index = receiver * place.dcp + place.d;
  manifest.clear();

  for (const RequestLayout& request : layout_->requests()) {
    if (request.route == Route::kWhole) continue;
    for (const Side side : {kHeads, kTails}) {
      const Chunk chunk = layout_->chunks(request, sender).at(side);
      const Interval keys = request.keys_of(chunk.positions);
      Interval seen;
      for (const Chunk& queries : layout_->chunks(request, receiver)) {
        seen = hull(seen, overlap(layout_->visible(request, queries.positions), keys));
      }
      seen = overlap(seen, request.uncached());
      const auto append = [&](int64_t position) {
        manifest.sender_rows.push_back(chunk.first_row + position - keys.begin);
        return std::ssize(manifest.sender_rows) - 1;
      };
      const int64_t first_row = std::ssize(manifest.sender_rows);
      manifest.requests.at(side).push_back({&request, seen, first_row});
      for (int64_t position = seen.begin; position < seen.end; ++position) append(position);

      const Interval owned = layout_->stores_keys() ? local_indices(shard, keys) : Interval();
      for (int64_t index = owned.begin; index < owned.end; ++index) {
        const int64_t position = shard.position(index);
        manifest.stored_rows.push_back(seen.contains(position) ? first_row + position - seen.begin
                                                               : append(position));
        if (receiver == place.p) manifest.stored_slots.push_back(layout_->slot(request, index));
      }
    }
  }
}

void NewKeyFlow::send(int64_t turn) {
  const GridPosition& place = layout_->place();
  const int64_t sender = (place.p - turn + place.pcp) % place.pcp;
  Delivery& incoming = delivery(turn);
  list(sender, place.p, incoming.manifest);
  incoming.message.reserve(*like_, std::ssize(incoming.manifest.sender_rows));
  link_.receive(Channel::kNewKeys, place.peer(sender, place.d), incoming.message.bytes());

  const int64_t receiver = (place.p + turn) % place.pcp;
  list(place.p, receiver, outgoing_.manifest);
  outgoing_.message.reserve(*like_, std::ssize(outgoing_.manifest.sender_rows));
  outgoing_.message.pack(own_.message, outgoing_.manifest.sender_rows);
  link_.send(Channel::kNewKeys, place.peer(receiver, place.d), outgoing_.message.bytes());
}

void NewKeyFlow::receive(int64_t turn, KVCache& cache) {
  link_.wait(Channel::kNewKeys);
  const Delivery& incoming = delivery(turn);
  incoming.message.unpack(incoming.manifest.stored_rows, cache, incoming.manifest.stored_slots);
}

void NewKeyFlow::attend(int64_t turn, Side side, Accumulator& accumulator) {
  Delivery& visitor = delivery(turn);
  const HeadRange heads = layout_->setup().kv_heads_of(layout_->place().d);
  accumulator.attend(visitor.message.as_cache(heads), Shard{}, visitor.manifest.requests.at(side));
}

CachedKeyFlow::CachedKeyFlow(const Link& link, const Setup& setup, const CacheStorage& like)
    : link_(link) {
  const Capacity most = setup.capacity_for(Route::kMoveKeys);
  const int64_t num_rows = most_cached_rows(setup, most);
  requests_.reserve(most.split_requests);
  slots_.reserve(num_rows);
  own_.reserve(like, num_rows);
  for (KvMessage& incoming : incoming_) incoming.reserve(like, num_rows, setup.kv_heads_of(0));
}

/// Fills `requests_` for the message of `shard`, and returns its rows.
int64_t CachedKeyFlow::list(const Shard& shard) {
  requests_.clear();
  int64_t num_rows = 0;
  for (const RequestLayout& request : layout_->requests()) {
    if (request.route != Route::kMoveKeys) continue;
    Interval keys = layout_->visible_context(request);
    keys.begin = round_down(keys.begin, alignment_);
    requests_.push_back({&request, keys, num_rows});
    num_rows += local_indices(shard, keys).size();
  }
  return num_rows;
}

Shard CachedKeyFlow::source(int64_t turn) const {
  Shard shard = layout_->place().shard;
  shard.index = (shard.index - turn + shard.count) % shard.count;
  return shard;
}

void CachedKeyFlow::start(const StepLayout& layout, const KVCache& cache, int64_t selected_block) {
  layout_ = &layout;
  cache_ = &cache;
  const Shard shard = source(0);
  // No position lies past the limit, so a larger alignment would be the same.
  alignment_ =
      std::lcm(std::min(shard.count * shard.interleave, limits::kMaxLength), selected_block);
  own_.reserve(storage_of(cache), list(shard));
  slots_.clear();
  for (const RequestKeys& held : requests_) {
    const Interval sent = local_indices(shard, held.keys);
    const Interval seen = local_indices(shard, layout.visible_context(*held.request));
    for (int64_t index = sent.begin; index < sent.end; ++index) {
      slots_.push_back(seen.contains(index) ? layout.slot(*held.request, index) : -1);
    }
  }
  own_.pack(cache, slots_);
  send(1);
}

void CachedKeyFlow::send(int64_t turn) {
  const GridPosition& place = layout_->place();
  if (turn == place.shard.count) return;
  KvMessage& incoming = incoming_.at(turn % 2);
  incoming.reserve(storage_of(*cache_), list(source(turn)), layout_->setup().kv_heads_of(place.d));
  link_.receive(Channel::kCachedKeys, place.holder(source(turn).index), incoming.bytes());
  const int64_t receiver = (place.shard.index + turn) % place.shard.count;
  link_.send(Channel::kCachedKeys, place.holder(receiver),
             own_.bytes(layout_->setup().kv_heads_of(receiver % place.dcp)));
}

void CachedKeyFlow::attend(Accumulator& accumulator) {
  const GridPosition& place = layout_->place();
  for (int64_t turn = 0; turn < place.shard.count; ++turn) {
    if (turn > 0) {
      link_.wait(Channel::kCachedKeys);
      send(turn + 1);
    }
    if (list(source(turn)) == 0) continue;
    KvMessage& message = turn == 0 ? own_ : incoming_.at(turn % 2);
    accumulator.attend(message.as_cache(layout_->setup().kv_heads_of(place.d)), source(turn),
                       requests_);
  }
}

}  // namespace splitfuse::detail::parallel
