#include "parallel/step_layout.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"

namespace splitfuse::detail::parallel {

StepLayout::StepLayout(const Setup& setup) : setup_(&setup) {
  const Capacity& most = setup.capacity;
  if (!most) return;
  batch_.reserve(setup.rules);
  requests_.reserve(most.requests);
  page_table_.reserve(batch_.pages.capacity());
  for (auto* list : {&row_tokens_, &row_positions_, &row_slots_}) list->reserve(most.rows);
  for (auto* list : {&parents_, &restore_order_}) list->reserve(most.tokens);
  is_split_.reserve(most.tokens);
}

void StepLayout::assign(const Batch& batch, const Causal& causal) {
  batch_.causal.assign(causal, setup_->rules.max_requests);
  batch_.assign(batch, setup_->rules);
  read_requests(batch);
  stores_keys_ = !setup_->rules.separate_new_kv;
  choose_routes();
  int64_t num_rows = 0;
  has_split_requests_ = false;
  for (RequestLayout& request : requests_) {
    request.first_row = num_rows;
    num_rows += rows_of(request);
    has_split_requests_ = has_split_requests_ || request.route != Route::kWhole;
  }
  copy_page_table(batch.page_table);
  list_rows(num_rows);
}

bool StepLayout::set_stores_keys(bool stores_keys) {
  if (std::exchange(stores_keys_, stores_keys) == stores_keys) return false;
  choose_routes();
  return true;
}

void StepLayout::read_requests(const Batch& batch) {
  requests_.clear();
  for (const Request& request : batch_.requests) {
    const int64_t index = std::ssize(requests_);
    requests_.push_back(
        {.index = index,
         .q_len = request.q_len,
         .kv_len = request.keys.kv_len,
         .q_start = request.q_start,
         .first_token = request.first_row,
         .first_new_key = setup_->rules.separate_new_kv ? request.keys.cached_len : request.q_start,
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

void StepLayout::choose_routes() {
  for (RequestLayout& request : requests_) {
    const bool is_split = splits(request);
    // Keys that are stored amid others are read back with them, so that the cached ones are a
    // range.
    const bool are_last = request.first_new_key + request.q_len == request.kv_len;
    const bool are_apart = setup_->rules.separate_new_kv || (is_split && stores_keys_ && are_last);
    request.num_cached = are_apart ? request.first_new_key : request.kv_len;
    request.route = is_split ? route_of_split(request) : Route::kWhole;
  }
}

/// Not where a chunk's position, or its distance from some keys, might be beyond the limit.
bool StepLayout::splits(const RequestLayout& request) const {
  return place().shard.count > 1 && request.q_len > setup_->options.decode_threshold &&
         request.q_start >= 0 && request.queries().end <= limits::kMaxLength &&
         !batch_.requests[request.index].branches();
}

Route StepLayout::route_of_split(const RequestLayout& request) const {
  const int64_t context = visible_context(request).size();
  if (context == 0) return Route::kNewKeysOnly;
  const ContextRoute chosen = setup_->options.context_route;
  const bool moves_keys = chosen == ContextRoute::kCheapest
                              ? context <= setup_->most_keys_to_move(request.q_len)
                              : chosen == ContextRoute::kMoveKeys;
  return moves_keys ? Route::kMoveKeys : Route::kMoveQueries;
}

int64_t StepLayout::rows_of(const RequestLayout& request) const {
  if (request.route == Route::kWhole || place().pcp == 1) return request.q_len;
  return 2 * ceil_div(request.q_len, 2 * place().pcp);
}

std::array<Chunk, 2> StepLayout::chunks(const RequestLayout& request, int64_t pcp_index) const {
  const Interval all = request.queries();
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
  return overlap(visible(request, request.queries()), {0, request.num_cached});
}

/// Only the entries that are needed: the others may hold anything. Pages that `kv_offsets` skips
/// are left out, and a batch without a table gets one.
void StepLayout::copy_page_table(const ConstView& table) {
  const Indices pages =
      table ? Indices("page_table", table, "requests, pages", {std::ssize(requests_), kAnySize})
            : Indices();
  const int64_t num_columns = pages ? pages.size(1) : 1;
  const CacheGeometry& geometry = setup_->geometry;
  const int64_t page_size = std::max<int64_t>(geometry.page_size, 1);
  table_width_ = 0;
  for (RequestLayout& request : requests_) {
    const Request& checked = batch_.requests[request.index];
    request.offset = checked.offset % page_size;
    const int64_t end = request.q_len == 0 ? 0 : request.offset + checked.keys.num_cached();
    table_width_ = std::max(table_width_, std::min(ceil_div(end, page_size), num_columns));
  }
  page_table_.assign(checked_product("page_table", {std::ssize(requests_), table_width_}), -1);

  for (const RequestLayout& request : requests_) {
    const Request& checked = batch_.requests[request.index];
    const int64_t skipped = checked.offset / page_size;
    const int64_t own_page = geometry.packed ? 0 : request.index;
    const Interval queries = request.queries();
    for (const Interval keys : {visible(request, queries), request.keys_of(queries)}) {
      const Interval local =
          local_indices(place().shard, overlap(keys, {0, checked.keys.cached_len}));
      if (local.empty()) continue;
      const int64_t end = ceil_div(checked.offset + local.end, page_size);
      require(end <= num_columns && geometry.page_size > 0,
              "page_table has {} columns, but kv_lens[{}] = {} needs {} pages of size {} here",
              num_columns, request.index, request.kv_len, end, geometry.page_size);
      for (int64_t column = (checked.offset + local.begin) / page_size; column < end; ++column) {
        const int64_t page = pages ? pages.at(request.index, column) : own_page;
        require(0 <= page && page < geometry.num_pages,
                "page_table[{}][{}] is {}, but the cache has pages 0 to {}", request.index, column,
                page, geometry.num_pages - 1);
        page_table_[request.index * table_width_ + column - skipped] = static_cast<int32_t>(page);
      }
    }
  }
}

int64_t StepLayout::slot(const RequestLayout& request, int64_t local_index) const {
  const int64_t page_size = setup_->geometry.page_size;
  const int64_t place = request.offset + local_index;
  return page_table_[request.index * table_width_ + place / page_size] * page_size +
         place % page_size;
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
        if (stores_keys_ && 0 <= position && position < request.kv_len &&
            shard.owner(position) == shard.index) {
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
  Digest q_starts;
  Digest causal;
  Digest parents;
  for (const RequestLayout& request : requests_) {
    q_lens.add(request.q_len);
    kv_lens.add(request.kv_len);
    q_starts.add(request.q_start);
    causal.add(request.causal ? 1 : 0);
  }
  for (const int64_t parent : parents_) parents.add(parent);
  shared.add("the number of requests in the batch", std::ssize(requests_));
  shared.add("the batch's q_lens", q_lens);
  shared.add("the batch's kv_lens", kv_lens);
  shared.add("the batch's q_starts", q_starts);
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
