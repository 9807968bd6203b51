#include "parallel/query_flow.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace splitfuse::detail::parallel {

QueryFlow::QueryFlow(const Link& link, const Setup& setup, Route route)
    : link_(link),
      route_(route),
      channel_(route == Route::kWhole ? Channel::kWholeRows : Channel::kSplitRows),
      setup_(setup),
      place_(setup.place),
      num_heads_(setup.num_q_heads),
      value_dim_(setup.geometry.value_dim),
      most_(setup.capacity_for(route)),
      most_share_rows_(route == Route::kWhole ? most_.tokens : most_.split_rows),
      shares_(place_.pcp),
      sub_batch_(SubBatch::for_own_shard(setup, route)),
      sent_(std::max(place_.pcp, place_.dcp)),
      received_(place_.shard.count),
      queries_(place_.shard.count),
      partials_(sent_.size()),
      merger_(std::ssize(sent_) + 1) {
  reserve();
}

/// For float32 queries. A buffer holds queries first and results later: those of the whole flow if
/// it is of a DCP index, and otherwise those of a share.
void QueryFlow::reserve() {
  const CacheGeometry& sizes = setup_.geometry;
  const auto bytes = [&](int64_t rows, int64_t heads) {
    return checked_product("the plan's capacity",
                           {rows, heads, std::max(sizes.head_dim, value_dim_ + 1), sizeof(float)});
  };
  for (int64_t index = 0; index < place_.shard.count; ++index) {
    const bool is_of_dcp = place_.dcp > 1 && index < place_.dcp;
    const int64_t rows = std::max(is_of_dcp ? most_.tokens : 0, most_share_rows_);
    received_[index].reserve(bytes(rows, num_heads_));
    if (index < std::ssize(sent_)) sent_[index].reserve(bytes(rows, num_heads_));
  }
  gathered_.reserve(bytes(most_.tokens, place_.dcp * num_heads_));
  attended_.reserve(bytes(most_.tokens, place_.dcp * num_heads_));
  for (Share& share : shares_) share.runs.reserve(2 * most_.requests);
  if (route_ != Route::kWhole || !setup_.rules.separate_new_kv) return;
  new_keys_.reserve(bytes(most_.tokens, sizes.num_kv_heads));
  new_values_.reserve(bytes(most_.tokens, sizes.num_kv_heads));
}

void QueryFlow::Share::pack(const ConstView& rows, const View& message) const {
  int64_t row = 0;
  for (const Run& run : runs) {
    copy_array(rows.slice(0, run.rank_row, run.rank_row + run.count),
               message.slice(0, row, row + run.count));
    row += run.count;
  }
}

void QueryFlow::Share::spread(const ConstView& message, const View& flow) const {
  int64_t row = 0;
  for (const Run& run : runs) {
    copy_array(message.slice(0, row, row + run.count),
               flow.slice(0, run.flow_row, run.flow_row + run.count));
    row += run.count;
  }
}

void QueryFlow::plan(const StepLayout& layout) {
  for (Share& share : shares_) {
    share.runs.clear();
    share.num_rows = 0;
  }
  sub_batch_.start(layout, place_.shard);
  if (!layout.has(route_)) return;
  for (const RequestLayout& request : layout.requests()) {
    if (request.route != route_) {
      sub_batch_.add(SubRequest());
      continue;
    }
    const Interval queries = request.queries();
    for (int64_t p = 0; p < place_.pcp; ++p) {
      Share& share = shares_[p];
      for (const Chunk& chunk : layout.chunks(request, p)) {
        if (chunk.positions.empty()) continue;
        const Run run{chunk.first_row,
                      sub_batch_.num_rows() + chunk.positions.begin - queries.begin,
                      chunk.positions.size()};
        Run* last = share.runs.empty() ? nullptr : &share.runs.back();
        if (last != nullptr && last->rank_row + last->count == run.rank_row &&
            last->flow_row + last->count == run.flow_row) {
          last->count += run.count;
        } else {
          share.runs.push_back(run);
        }
        share.num_rows += run.count;
      }
    }
    const int64_t num_keys = route_ == Route::kWhole ? request.kv_len : request.num_cached;
    sub_batch_.add({&request, queries, {0, num_keys}, request.offset});
  }
  if (route_ == Route::kWhole) sub_batch_.follow_trees();
}

/// Whole requests are on every PCP rank already.
bool QueryFlow::sends_queries_to(int64_t pcp_index) const {
  return route_ != Route::kWhole || pcp_index == place_.p;
}

void QueryFlow::send_queries(const ConstView& q, const ConstView& selected) {
  if (is_idle()) return;
  const int64_t own = place_.shard.index;
  queries_[own] = reserve_rows(received_[own], shares_[place_.p].num_rows, q);
  shares_[place_.p].pack(q, queries_[own]);
  for (int64_t shard = 0; shard < place_.shard.count; ++shard) {
    const int64_t p = shard / place_.dcp;
    if (shard == own || !sends_queries_to(p)) continue;
    queries_[shard] = reserve_rows(received_[shard], shares_[p].num_rows, q);
    link_.receive(channel_, place_.holder(shard), bytes_of(queries_[shard]));
    link_.send(channel_, place_.holder(shard), bytes_of(queries_[own]));
  }
  if (selected) send_selected(selected);
}

/// The ranks of a DCP group have the same rows and KV heads, so it crosses only PCP.
void QueryFlow::send_selected(const ConstView& selected) {
  for (int64_t p = 0; p < place_.pcp; ++p) {
    Share& share = shares_[p];
    if (sends_queries_to(p))
      share.selected =
          reserve_rows(share.selected_memory, share.num_rows, selected, most_share_rows_);
  }
  const Share& own = shares_[place_.p];
  own.pack(selected, own.selected);
  for (int64_t p = 0; p < place_.pcp; ++p) {
    if (p == place_.p || !sends_queries_to(p)) continue;
    link_.receive(channel_, place_.peer(p, place_.d), bytes_of(shares_[p].selected));
    link_.send(channel_, place_.peer(p, place_.d), bytes_of(own.selected));
  }
}

ConstView QueryFlow::gather_selected() {
  const View& own = shares_[place_.p].selected;
  if (route_ == Route::kWhole) return own;
  const View all = reserve_rows(selected_, sub_batch_.num_rows(), own, most_.tokens);
  for (const Share& share : shares_) share.spread(share.selected, all);
  return all;
}

/// Separate new keys, or values. Those of split requests take the `NewKeyFlow` instead.
ConstView QueryFlow::pack_new_rows(const ConstView& rows, Buffer& buffer) const {
  if (!rows || route_ != Route::kWhole) return {};
  const View packed = reserve_rows(buffer, sub_batch_.num_rows(), rows);
  shares_[place_.p].pack(rows, packed);
  return packed;
}

void QueryFlow::attend(const KVCache& cache, RunOptions options) {
  if (is_idle()) return;
  link_.wait(channel_);
  const int64_t num_rows = sub_batch_.num_rows();
  ConstView model = queries_[place_.shard.index];
  model.shape[1] = place_.dcp * num_heads_;
  const View gathered = reserve_rows(gathered_, num_rows, model);
  for (int64_t shard = 0; shard < place_.shard.count; ++shard) {
    const int64_t p = shard / place_.dcp;
    if (!sends_queries_to(p)) continue;
    const int64_t first_head = shard % place_.dcp * num_heads_;
    shares_[p].spread(queries_[shard], gathered.slice(1, first_head, first_head + num_heads_));
  }
  if (options.selected) options.selected = gather_selected();
  options.new_keys = pack_new_rows(options.new_keys, new_keys_);
  options.new_values = pack_new_rows(options.new_values, new_values_);

  const Partial attended = Partial::reserve(attended_, num_rows, model.shape[1], value_dim_);
  const bool counts_sinks = route_ == Route::kWhole && place_.shard.index == 0;
  sub_batch_.run(gathered, cache, attended, counts_sinks ? options : without_sinks(options));

  for (int64_t d = 0; d < place_.dcp; ++d) {
    partials_[d] = attended.heads(d * num_heads_, num_heads_);
    if (d == place_.d) continue;
    const Partial message = Partial::reserve(sent_[d], num_rows, num_heads_, value_dim_);
    message.copy_from(partials_[d]);
    partials_[d] = Partial::reserve(received_[d], num_rows, num_heads_, value_dim_);
    link_.receive(channel_, place_.peer(place_.p, d), partials_[d].bytes());
    link_.send(channel_, place_.peer(place_.p, d), message.bytes());
  }
}

void QueryFlow::merge_over_dcp() {
  if (is_idle()) return;
  link_.wait(channel_);
  const Partial merged = partials_[place_.d];
  if (place_.dcp > 1) {
    for (int64_t d = 0; d < place_.dcp; ++d) merger_.add(partials_[d]);
    merger_.merge_into(merged);
  }

  const int64_t num_own_rows = shares_[place_.p].num_rows;
  for (int64_t p = 0; p < place_.pcp; ++p) {
    const Partial message = Partial::reserve(sent_[p], shares_[p].num_rows, num_heads_, value_dim_);
    int64_t row = 0;
    for (const Run& run : shares_[p].runs) {
      message.rows(row, run.count).copy_from(merged.rows(run.flow_row, run.count));
      row += run.count;
    }
    partials_[p] = message;
    if (p == place_.p) continue;
    partials_[p] = Partial::reserve(received_[p], num_own_rows, num_heads_, value_dim_);
    link_.receive(channel_, place_.peer(p, place_.d), partials_[p].bytes());
    link_.send(channel_, place_.peer(p, place_.d), message.bytes());
  }
}

void QueryFlow::merge_over_pcp(const Partial& total) {
  if (is_idle()) return;
  link_.wait(channel_);
  int64_t row = 0;
  for (const Run& run : shares_[place_.p].runs) {
    // In the same order on every rank, so that all copies of a row get the same bits.
    const Partial target = total.rows(run.rank_row, run.count);
    merger_.add(target);
    for (int64_t p = 0; p < place_.pcp; ++p) merger_.add(partials_[p].rows(row, run.count));
    merger_.merge_into(target);
    row += run.count;
  }
}

}  // namespace splitfuse::detail::parallel
