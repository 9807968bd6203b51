#include "parallel/step_layout.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"

namespace splitfuse::detail::parallel {

void StepLayout::assign(const Setup& setup, const Batch& batch, const Causal& causal) {
  setup_ = &setup;
  batch_.causal.assign(causal, setup.rules.max_requests);
  batch_.assign(batch, setup.rules);
  read_requests(batch);
  int64_t num_rows = 0;
  has_split_requests_ = false;
  for (RequestLayout& request : requests_) {
    request.route = choose_route(request);
    request.first_row = num_rows;
    num_rows += rows_of(request);
    has_split_requests_ = has_split_requests_ || request.route != Route::kWhole;
  }
  copy_page_table(batch.page_table);
  list_rows(num_rows);
}

void StepLayout::read_requests(const Batch& batch) {
  requests_.clear();
  for (const Request& request : batch_.requests) {
    const int64_t index = std::ssize(requests_);
    requests_.push_back({.index = index,
                         .q_len = request.q_len,
                         .kv_len = request.keys.kv_len,
                         .first_token = request.first_row,
                         .causal = batch_.causal.of(index)});
  }
  restore_order_.resize(batch_.num_tokens);

  parents_.clear();
  if (batch_.nodes.empty()) return;
  const Indices parents("parents", batch.parents, "tokens", {batch_.num_tokens});
  for (const RequestLayout& request : requests_) {
    for (int64_t index = 0; index < request.q_len; ++index) {
      parents_.push_back(parents.checked(request.first_token + index, -1, index - 1));
    }
  }
}

Route StepLayout::choose_route(const RequestLayout& request) const {
  const GridPosition& place = this->place();
  if (place.shard.count == 1 || request.q_len <= setup_->options.decode_threshold ||
      request.q_len > request.kv_len || batch_.requests[request.index].branches()) {
    return Route::kWhole;
  }
  const int64_t context = visible_context(request).size();
  if (context == 0) return Route::kNewKeysOnly;
  if (setup_->options.context_route == ContextRoute::kMoveQueries) return Route::kMoveQueries;
  if (setup_->options.context_route == ContextRoute::kMoveKeys) return Route::kMoveKeys;

  // Each rank sends the other shards either its 1 / pcp of the rows, and gets as many results, or
  // its 1 / (pcp * dcp) of the keys.
  const int64_t for_queries = request.q_len * setup_->num_q_heads * setup_->query_bytes;
  const int64_t for_keys = context * kv_heads_of(0).size() * setup_->key_bytes / place.dcp;
  return for_keys <= for_queries ? Route::kMoveKeys : Route::kMoveQueries;
}

int64_t StepLayout::rows_of(const RequestLayout& request) const {
  if (request.route == Route::kWhole || place().pcp == 1) return request.q_len;
  return 2 * ceil_div(request.q_len, 2 * place().pcp);
}

std::array<Chunk, 2> StepLayout::chunks(const RequestLayout& request, int64_t pcp_index) const {
  const Interval all = request.new_tokens();
  const int64_t pcp = place().pcp;
  if (request.route == Route::kWhole || pcp == 1) return {Chunk{all, request.first_row}, Chunk{}};
  const int64_t length = rows_of(request) / 2;
  const auto span = [&](int64_t first, int64_t count) {
    return overlap({all.begin + first * length, all.begin + (first + count) * length}, all);
  };
  if (pcp_index == pcp - 1) return {Chunk{span(pcp_index, 2), request.first_row}, Chunk{}};
  return {Chunk{span(pcp_index, 1), request.first_row},
          Chunk{span(2 * pcp - 1 - pcp_index, 1), request.first_row + length}};
}

Interval StepLayout::visible(const RequestLayout& request, Interval queries) const {
  if (queries.empty()) return {};
  const KeyOrder keys{.shard = {}, .kv_len = request.kv_len, .cached_len = request.kv_len};
  const Band band = batch_.requests[request.index].band;
  if (band.left + band.right < 0) return {};  // A window wholly ahead of a causal query.
  return {keys.visible(queries.begin, band).lo, keys.visible(queries.end - 1, band).hi};
}

Interval StepLayout::visible_context(const RequestLayout& request) const {
  return overlap(visible(request, request.new_tokens()), {0, request.new_tokens().begin});
}

/// Only the entries that are needed: the others may hold anything.
void StepLayout::copy_page_table(const ConstView& table) {
  const Indices pages("page_table", table, "requests, pages", {std::ssize(requests_), kAnySize});
  const CacheGeometry& geometry = setup_->geometry;
  const int64_t page_size = std::max<int64_t>(geometry.page_size, 1);
  table_width_ = 0;
  for (const RequestLayout& request : requests_) {
    const int64_t length = request.q_len == 0 ? 0 : place().shard.local_length(request.kv_len);
    table_width_ = std::max(table_width_, std::min(ceil_div(length, page_size), pages.size(1)));
  }
  page_table_.assign(checked_product("page_table", {std::ssize(requests_), table_width_}), -1);

  for (const RequestLayout& request : requests_) {
    for (const Interval keys : {visible(request, request.new_tokens()), request.new_tokens()}) {
      const Interval local = local_indices(place().shard, keys);
      if (local.empty()) continue;
      const int64_t end = ceil_div(local.end, page_size);
      require(end <= table_width_ && geometry.page_size > 0,
              "page_table has {} columns, but kv_lens[{}] = {} needs {} pages of size {} here",
              pages.size(1), request.index, request.kv_len, end, geometry.page_size);
      for (int64_t column = local.begin / page_size; column < end; ++column) {
        const int64_t page = pages.at(request.index, column);
        require(0 <= page && page < geometry.num_pages,
                "page_table[{}][{}] is {}, but the cache has pages 0 to {}", request.index, column,
                page, geometry.num_pages - 1);
        page_table_[request.index * table_width_ + column] = static_cast<int32_t>(page);
      }
    }
  }
}

int64_t StepLayout::slot(const RequestLayout& request, int64_t local_index) const {
  const int64_t page_size = setup_->geometry.page_size;
  return page_table_[request.index * table_width_ + local_index / page_size] * page_size +
         local_index % page_size;
}

void StepLayout::list_rows(int64_t num_rows) {
  const Shard& shard = place().shard;
  row_tokens_.assign(num_rows, -1);
  row_positions_.assign(num_rows, 0);
  row_slots_.assign(num_rows, -1);
  is_split_.clear();
  for (const RequestLayout& request : requests_) {
    const bool is_split = request.route != Route::kWhole;
    is_split_.insert(is_split_.end(), request.q_len, is_split);
    for (int64_t p = 0; p < (is_split ? place().pcp : 1); ++p) {
      for (const auto& [positions, first_row] : chunks(request, p)) {
        for (int64_t index = 0; index < positions.size(); ++index) {
          restore_order_[request.token_at(positions.begin + index)] =
              p * num_rows + first_row + index;
        }
      }
    }
    for (const auto& [positions, first_row] : chunks(request, place().p)) {
      for (int64_t position = positions.begin; position < positions.end; ++position) {
        const int64_t row = first_row + position - positions.begin;
        row_tokens_[row] = request.token_at(position);
        row_positions_[row] = position;
        if (!is_split && !parents_.empty()) {
          const int64_t parent = parents_[row_tokens_[row]];
          row_positions_[row] =
              parent < 0 ? positions.begin : row_positions_[first_row + parent] + 1;
        }
        if (position >= 0 && shard.owner(position) == shard.index) {
          row_slots_[row] = slot(request, shard.local_length(position));
        }
      }
    }
  }
}

bool StepLayout::has(Route route) const {
  return std::ranges::find(requests_, route, &RequestLayout::route) != requests_.end();
}

void StepLayout::add_shared(SharedArguments& shared) const {
  Digest q_lens;
  Digest kv_lens;
  Digest causal;
  Digest parents;
  for (const RequestLayout& request : requests_) {
    q_lens.add(request.q_len);
    kv_lens.add(request.kv_len);
    causal.add(request.causal ? 1 : 0);
  }
  for (const int64_t parent : parents_) parents.add(parent);
  shared.add("the number of requests in the batch", std::ssize(requests_));
  shared.add("the batch's q_lens", q_lens);
  shared.add("the batch's kv_lens", kv_lens);
  shared.add("the batch's parents", parents);
  shared.add("causal", causal);
  shared.add("window", Digest().add(setup_->rules.band.left).add(setup_->rules.band.right));
}

void StepLayout::require_all_rows(std::string_view name, const ConstView& array) const {
  require_valid(name, array);
  require(array.shape[0] >= num_rows(), "{} has {} rows, but this rank has {} of the batch", name,
          array.shape[0], num_rows());
}

}  // namespace splitfuse::detail::parallel
