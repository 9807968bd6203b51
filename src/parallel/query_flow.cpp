#include "parallel/query_flow.hpp"

#include <algorithm>

namespace splitfuse::detail::parallel {

QueryFlow::QueryFlow(const Link& link, Route route)
    : link_(link),
      route_(route),
      channel_(route == Route::kWhole ? Channel::kWholeRows : Channel::kSplitRows) {}

void QueryFlow::plan(const StepLayout& layout) {
  place_ = layout.place();
  num_heads_ = layout.setup().num_q_heads;
  value_dim_ = layout.setup().geometry.value_dim;
  shares_.resize(place_.pcp);
  for (Share& share : shares_) {
    share.runs.clear();
    share.num_rows = 0;
  }
  sent_.resize(std::max(place_.pcp, place_.dcp));
  received_.resize(place_.shard.count);
  queries_.resize(place_.shard.count);
  partials_.resize(sent_.size());

  sub_batch_.start_paged(layout);
  for (const RequestLayout& request : layout.requests()) {
    if (request.route != route_) {
      sub_batch_.add(SubRequest());
      continue;
    }
    const Interval queries = request.new_tokens();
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
    sub_batch_.add({&request, queries, {0, route_ == Route::kWhole ? queries.end : queries.begin}});
  }
  if (route_ == Route::kWhole) sub_batch_.follow_trees();
}

/// Whole requests are on every PCP rank already.
bool QueryFlow::sends_queries_to(int64_t pcp_index) const {
  return route_ != Route::kWhole || pcp_index == place_.p;
}

void QueryFlow::send_queries(const ConstView& q) {
  if (is_idle()) return;
  const int64_t own = place_.shard.index;
  queries_[own] = reserve_rows(received_[own], shares_[place_.p].num_rows, q);
  int64_t row = 0;
  for (const Run& run : shares_[place_.p].runs) {
    copy_array(q.slice(0, run.rank_row, run.rank_row + run.count),
               queries_[own].slice(0, row, row + run.count));
    row += run.count;
  }
  for (int64_t shard = 0; shard < place_.shard.count; ++shard) {
    const int64_t p = shard / place_.dcp;
    if (shard == own || !sends_queries_to(p)) continue;
    queries_[shard] = reserve_rows(received_[shard], shares_[p].num_rows, q);
    link_.receive(channel_, place_.holder(shard), bytes_of(queries_[shard]));
    link_.send(channel_, place_.holder(shard), bytes_of(queries_[own]));
  }
}

void QueryFlow::attend(const KVCache& cache, const RunOptions& options) {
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
    const View heads = gathered.slice(1, first_head, first_head + num_heads_);
    int64_t row = 0;
    for (const Run& run : shares_[p].runs) {
      copy_array(queries_[shard].slice(0, row, row + run.count),
                 heads.slice(0, run.flow_row, run.flow_row + run.count));
      row += run.count;
    }
  }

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
