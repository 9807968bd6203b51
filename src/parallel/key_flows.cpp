#include "parallel/key_flows.hpp"

#include <numeric>

#include "core/arithmetic.hpp"

namespace splitfuse::detail::parallel {

void Accumulator::start(const StepLayout& layout, const ConstView& q, const RunOptions& options,
                        const Partial& total) {
  layout_ = &layout;
  q_ = q;
  options_ = options;
  total_ = total;
  is_first_ = true;
}

void Accumulator::attend(SubBatch& sub_batch, const KVCache& message, const Shard& shard,
                         std::span<const RequestKeys> requests) {
  sub_batch.start_packed(*layout_, shard);
  skipped_rows_.clear();
  Interval rows;
  for (const RequestKeys& held : requests) {
    for (const Chunk& chunk : layout_->chunks(*held.request, layout_->place().p)) {
      const bool sees_keys =
          !overlap(layout_->visible(*held.request, chunk.positions), held.keys).empty();
      if (chunk.positions.empty() || !(sees_keys || is_first_)) continue;
      if (rows.empty()) rows = {chunk.first_row, chunk.first_row};
      skipped_rows_.push_back({rows.end, chunk.first_row});
      sub_batch.skip_rows(chunk.first_row - rows.end);
      sub_batch.add({held.request, chunk.positions, held.keys, held.first_row});
      rows.end = chunk.first_row + chunk.positions.size();
    }
  }
  if (rows.empty()) return;

  const ConstView q = q_.slice(0, rows.begin, rows.end);
  const Partial total = total_.rows(rows.begin, rows.size());
  if (is_first_) {
    sub_batch.run(q, message, total, options_);
    // The rows in between have seen the sinks too, but belong to no request or to another flow.
    for (const Interval skipped : skipped_rows_) total_.rows(skipped.begin, skipped.size()).clear();
    is_first_ = false;
    return;
  }
  const Partial partial = Partial::reserve(partial_, rows.size(), q.shape[1], total.out.shape[2]);
  sub_batch.run(q, message, partial, without_sinks(options_));
  merger_.add(total);
  merger_.add(partial);
  merger_.merge_into(total);
}

void NewKeyFlow::start(const StepLayout& layout, const ConstView& k, const ConstView& v,
                       const KVCache& cache) {
  layout_ = &layout;
  cache_ = &cache;
  Manifest& manifest = own_.manifest;
  for (std::vector<RequestKeys>& requests : manifest.requests) requests.clear();
  for (const RequestLayout& request : layout.requests()) {
    if (request.route == Route::kWhole) continue;
    const std::array chunks = layout.chunks(request, layout.place().p);
    for (const Side side : {kHeads, kTails}) {
      manifest.requests.at(side).push_back(
          {&request, chunks.at(side).positions, chunks.at(side).first_row});
    }
  }
  manifest.sender_rows.resize(layout.num_rows());
  std::iota(manifest.sender_rows.begin(), manifest.sender_rows.end(), 0);
  own_.message.reserve(cache, layout.num_rows(), layout.num_rows());
  own_.message.write(k, v, manifest.sender_rows);
}

void NewKeyFlow::list(int64_t sender, int64_t receiver, Manifest& manifest) const {
  const GridPosition& place = layout_->place();
  Shard shard = place.shard;
  shard.index = receiver * place.dcp + place.d;
  for (std::vector<RequestKeys>& requests : manifest.requests) requests.clear();
  for (auto* rows : {&manifest.sender_rows, &manifest.stored_rows, &manifest.stored_slots}) {
    rows->clear();
  }

  for (const RequestLayout& request : layout_->requests()) {
    if (request.route == Route::kWhole) continue;
    for (const Side side : {kHeads, kTails}) {
      const Chunk chunk = layout_->chunks(request, sender).at(side);
      Interval seen;
      for (const Chunk& queries : layout_->chunks(request, receiver)) {
        seen = hull(seen, overlap(layout_->visible(request, queries.positions), chunk.positions));
      }
      const auto append = [&](int64_t position) {
        manifest.sender_rows.push_back(chunk.first_row + position - chunk.positions.begin);
        return std::ssize(manifest.sender_rows) - 1;
      };
      const int64_t first_row = std::ssize(manifest.sender_rows);
      manifest.requests.at(side).push_back({&request, seen, first_row});
      for (int64_t position = seen.begin; position < seen.end; ++position) append(position);

      const Interval owned = local_indices(shard, chunk.positions);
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
  incoming.message.reserve(*cache_, std::ssize(incoming.manifest.sender_rows), layout_->num_rows());
  link_.receive(Channel::kNewKeys, place.peer(sender, place.d), incoming.message.bytes());

  const int64_t receiver = (place.p + turn) % place.pcp;
  list(place.p, receiver, outgoing_.manifest);
  outgoing_.message.reserve(*cache_, std::ssize(outgoing_.manifest.sender_rows),
                            layout_->num_rows());
  outgoing_.message.pack(own_.message, outgoing_.manifest.sender_rows);
  link_.send(Channel::kNewKeys, place.peer(receiver, place.d), outgoing_.message.bytes());
}

void NewKeyFlow::receive(int64_t turn, KVCache& cache) {
  link_.wait(Channel::kNewKeys);
  const Delivery& incoming = delivery(turn);
  incoming.message.unpack(incoming.manifest.stored_rows, cache, incoming.manifest.stored_slots);
}

void NewKeyFlow::attend(int64_t turn, Side side, Accumulator& accumulator) {
  const Delivery& visitor = delivery(turn);
  accumulator.attend(sub_batch_, visitor.message.as_cache(layout_->kv_heads_of(layout_->place().d)),
                     Shard{}, visitor.manifest.requests.at(side));
}

/// Fills `requests_` for the message of `shard`, and returns its rows.
int64_t CachedKeyFlow::list(const Shard& shard) {
  requests_.clear();
  int64_t num_rows = 0;
  for (const RequestLayout& request : layout_->requests()) {
    if (request.route != Route::kMoveKeys) continue;
    Interval keys = layout_->visible_context(request);
    keys.begin = round_down(keys.begin, shard.count * shard.interleave);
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

void CachedKeyFlow::start(const StepLayout& layout, const KVCache& cache) {
  layout_ = &layout;
  cache_ = &cache;
  const Shard shard = source(0);
  capacity_ = list({0, shard.count, shard.interleave});  // No shard has more than the first.
  own_.reserve(cache, list(shard), capacity_);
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
  incoming.reserve(*cache_, list(source(turn)), capacity_, layout_->kv_heads_of(place.d));
  link_.receive(Channel::kCachedKeys, place.holder(source(turn).index), incoming.bytes());
  const int64_t receiver = (place.shard.index + turn) % place.shard.count;
  link_.send(Channel::kCachedKeys, place.holder(receiver),
             own_.bytes(layout_->kv_heads_of(receiver % place.dcp)));
}

void CachedKeyFlow::attend(Accumulator& accumulator) {
  const GridPosition& place = layout_->place();
  for (int64_t turn = 0; turn < place.shard.count; ++turn) {
    if (turn > 0) {
      link_.wait(Channel::kCachedKeys);
      send(turn + 1);
    }
    if (list(source(turn)) == 0) continue;
    const KvMessage& message = turn == 0 ? own_ : incoming_.at(turn % 2);
    accumulator.attend(sub_batch_, message.as_cache(layout_->kv_heads_of(place.d)), source(turn),
                       requests_);
  }
}

}  // namespace splitfuse::detail::parallel
