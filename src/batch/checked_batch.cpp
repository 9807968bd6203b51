#include "batch/checked_batch.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"

namespace splitfuse {
namespace {

using limits::kMaxLength;

Indices optional_indices(std::string_view name, const ConstView& view, std::string_view axes,
                         std::initializer_list<int64_t> sizes) {
  return view ? Indices(name, view, axes, sizes) : Indices();
}

void check_shard(const Shard& shard) {
  require_range("shard.count", shard.count, 1, kMaxLength);
  require_range("shard.index", shard.index, 0, shard.count - 1);
  require_range("shard.interleave", shard.interleave, 1, kMaxLength);
}

/// Appends the request's tokens to `nodes`, unless they are a plain chain.
void read_tree(const Indices& parents, int64_t number, Request& request,
               std::vector<DraftNode>& nodes) {
  const auto parent_of = [&](int32_t index) {
    return static_cast<int32_t>(parents.checked(request.first_row + index, -1, index - 1));
  };
  int32_t chain = 0;
  while (chain < request.q_len && parent_of(chain) == chain - 1) ++chain;
  if (chain == request.q_len) return;

  require(request.band.right <= 0, "parents branch in request {}, so it must be causal", number);
  require(request.q_start >= 0 && request.q_start + request.q_len == request.keys.kv_len,
          "parents branch in request {}, so its {} tokens must be its last keys, but they start at "
          "position {} of {}",
          number, request.q_len, request.q_start, request.keys.kv_len);
  request.first_node = std::ssize(nodes);
  nodes.resize(nodes.size() + request.q_len, {.exit = 1});
  DraftNode* tree = &nodes[request.first_node];

  // Backwards, `exit` collects subtree sizes. Forwards, it is where the next child enters.
  for (int32_t index = request.q_len - 1; index >= 0; --index) {
    const int32_t parent = tree[index].depth = parent_of(index);
    if (parent >= 0) tree[parent].exit += tree[index].exit;
  }
  DraftNode context{.depth = -1};
  for (DraftNode& node : std::span(tree, request.q_len)) {
    DraftNode& parent = node.depth < 0 ? context : tree[node.depth];
    const int32_t size = node.exit;
    node = {.depth = parent.depth + 1, .enter = parent.exit, .exit = parent.exit + 1};
    parent.exit += size;
  }
}

/// Names the first wrong entry among the columns [column, end).
[[noreturn]] void refuse_pages(const Indices& table, int64_t row, int64_t column, int64_t end,
                               int32_t last_page) {
  const auto is_right = [&](int64_t page) { return 0 <= page && page <= last_page; };
  while (column + 1 < end && is_right(table.at(row, column))) ++column;
  fail("page_table[{}][{}] is {}, but the cache has pages 0 to {}", row, column,
       table.at(row, column), last_page);
}

/// Appends the table entries that hold a visible key.
void read_pages(const Indices& table, int64_t number, const CacheGeometry& geometry,
                Request& request, std::vector<int32_t>& pages) {
  const KeyRange cached = request.visible & KeyRange{0, request.keys.num_cached()};
  if (cached.empty()) return;
  require(geometry.page_size != 0, "kv_lens[{}] is {}, but the cache's page_size is 0", number,
          request.keys.kv_len);
  const int64_t begin = (request.offset + cached.lo) / geometry.page_size;
  const int64_t end = ceil_div(request.offset + cached.hi, geometry.page_size);
  require(end <= table.size(1),
          "page_table has {} columns, but kv_lens[{}] = {} needs {} pages of size {}",
          table.size(1), number, request.keys.kv_len, end, geometry.page_size);
  request.first_page = std::ssize(pages) - begin;
  pages.resize(request.first_page + end);
  const auto last_page = static_cast<int32_t>(geometry.num_pages - 1);
  if (!table.copy_row(number, begin, end, last_page, pages.data() + (request.first_page + begin)))
    refuse_pages(table, number, begin, end, last_page);
}

/// Appends the one page of a request that has no table.
void take_own_page(int64_t number, const CacheGeometry& geometry, Request& request,
                   std::vector<int32_t>& pages) {
  const int64_t count = request.keys.num_cached();
  if (count == 0) return;
  require(geometry.packed || number < geometry.num_pages,
          "page_table is not given, so request {} needs page {}, but the cache has {} pages",
          number, number, geometry.num_pages);
  require(request.offset + count <= geometry.page_size,
          "kv_lens[{}] = {} from offset {} runs past the {} keys that it can have without a "
          "page_table",
          number, request.keys.kv_len, request.offset, geometry.page_size);
  request.first_page = std::ssize(pages);
  pages.push_back(geometry.packed ? 0 : static_cast<int32_t>(number));
}

int64_t count_positions(const Request& request, int64_t num_pages, int64_t page_size) {
  const KeyOrder& keys = request.keys;
  const int64_t slots = std::min(num_pages, limits::kMaxPages) * page_size - request.offset;
  const int64_t runs = round_up(std::clamp<int64_t>(slots, 0, kMaxLength), keys.shard.interleave);
  return std::max(keys.kv_len, runs * keys.shard.count + keys.kv_len - keys.cached_len);
}

}  // namespace

Band Band::from(const Window& window) {
  if (const auto size = window.size()) {
    require(*size >= 1, "window is {}, but must show at least 1 key", *size);
    return {std::min(*size - 1, kOpen), 0};
  }
  const Band band{std::clamp(window.left().value_or(kOpen), -kOpen, kOpen),
                  std::clamp(window.right().value_or(kOpen), -kOpen, kOpen)};
  require(band.left + band.right >= 0,
          "window is ({}, {}), which shows no key: left + right must be at least 0", band.left,
          band.right);
  return band;
}

void detail::check_geometry(const CacheGeometry& geometry) {
  require_range("num_pages", geometry.num_pages, 0, limits::kMaxPages);
  require_range("page_size", geometry.page_size, 0, limits::kMaxPages);
  require_range("num_kv_heads", geometry.num_kv_heads, 1, limits::kMaxHeads);
  require_range("head_dim", geometry.head_dim, 1, limits::kMaxHeadDim);
  require_range("value_dim", geometry.value_dim, 1, limits::kMaxHeadDim);
  require(!geometry.packed || geometry.num_pages == 1, "num_pages is {}, but a packed cache has 1",
          geometry.num_pages);
}

BatchRules detail::rules_for(const CacheGeometry& geometry, int64_t num_q_heads,
                             const PlanOptions& options) {
  check_geometry(geometry);
  require_range("num_q_heads", num_q_heads, 1, limits::kMaxHeads);
  require(num_q_heads % geometry.num_kv_heads == 0,
          "num_q_heads ({}) must be a multiple of num_kv_heads ({})", num_q_heads,
          geometry.num_kv_heads);
  const auto bound = [](std::string_view name, std::optional<int64_t> given, int64_t limit) {
    require_range(name, given.value_or(limit), 0, limit);
    return given.value_or(limit);
  };
  return {.geometry = geometry,
          .num_q_heads = num_q_heads,
          .band = Band::from(options.window),
          .needs_causal = options.window.size().has_value(),
          .separate_new_kv = options.separate_new_kv,
          .max_requests = bound("max_requests", options.max_requests, limits::kMaxRequests),
          .max_tokens = bound("max_tokens", options.max_tokens, limits::kMaxTokens),
          .max_kv_len = bound("max_kv_len", options.max_kv_len, limits::kMaxLength)};
}

void CausalFlags::assign(const Causal& causal, int64_t max_requests) {
  const ConstView& view = causal.per_request;
  per_request = static_cast<bool>(view);
  if (!per_request) return flags.assign(1, causal.all ? 1 : 0);
  require_shape("causal", view, "requests", {kAnySize});
  require(view.shape[0] <= max_requests, "causal has {} flags, but max_requests is {}",
          view.shape[0], max_requests);
  const Indices numbers =
      view.dtype == DType::kBool ? Indices() : Indices("causal", view, "requests", {kAnySize});
  flags.resize(view.shape[0]);
  for (int64_t number = 0; number < view.shape[0]; ++number) {
    flags[number] = numbers ? static_cast<uint8_t>(numbers.checked(number, 0, 1))
                            : static_cast<uint8_t>(view.data[number * view.strides[0]]);
  }
}

int64_t Batch::num_tokens() const {
  const Indices lengths("q_lens", q_lens, "requests", {kAnySize});
  require_range("the length of q_lens", lengths.size(), 0, limits::kMaxRequests);
  int64_t total = 0;
  for (int64_t number = 0; number < lengths.size(); ++number) {
    total += lengths.checked(number, 0, limits::kMaxTokens);
  }
  return total;
}

void CheckedBatch::assign(const Batch& batch, const BatchRules& rules) {
  require(!causal.per_request || std::ssize(causal.flags) == batch.num_requests(),
          "causal has {} flags, but q_lens has {} requests", causal.flags.size(),
          batch.num_requests());
  const Indices q_lens("q_lens", batch.q_lens, "requests", {kAnySize});
  const int64_t count = q_lens.size();
  require(count <= rules.max_requests, "q_lens has {} requests, but max_requests is {}", count,
          rules.max_requests);
  const int64_t total = batch.num_tokens();
  require(total <= rules.max_tokens, "q_lens has {} tokens in all, but max_tokens is {}", total,
          rules.max_tokens);
  const Indices kv_lens("kv_lens", batch.kv_lens, "requests", {count});
  const Indices table =
      optional_indices("page_table", batch.page_table, "requests, pages", {count, kAnySize});
  const Indices q_starts = optional_indices("q_starts", batch.q_starts, "requests", {count});
  const Indices offsets = optional_indices("kv_offsets", batch.kv_offsets, "requests", {count});
  const Indices parents = optional_indices("parents", batch.parents, "tokens", {total});
  check_shard(batch.shard);

  requests.clear();
  pages.clear();
  nodes.clear();
  num_tokens = max_q_len = max_kv_len = 0;
  int64_t packed_end = 0;
  for (int64_t number = 0; number < count; ++number) {
    const int64_t q_len = q_lens.checked(number, 0, total - num_tokens);
    const int64_t kv_len = kv_lens[number];
    require(0 <= kv_len && kv_len <= rules.max_kv_len,
            "kv_lens[{}] is {}, but must be from 0 to max_kv_len, {}", number, kv_len,
            rules.max_kv_len);
    require(!rules.separate_new_kv || q_len <= kv_len,
            "kv_lens[{}] is {}, but must count the request's {} new_keys", number, kv_len, q_len);
    const bool is_causal = causal.of(number);
    require(is_causal || !rules.needs_causal,
            "window is a size, which needs causal attention, but request {} is not causal: give "
            "the window as (left, right)",
            number);

    Request& request = requests.emplace_back();
    request.q_len = static_cast<int32_t>(q_len);
    request.first_row = static_cast<int32_t>(num_tokens);
    request.q_start = static_cast<int32_t>(
        q_starts ? q_starts.checked(number, -kMaxLength, kMaxLength) : kv_len - q_len);
    request.keys = {batch.shard, kv_len, rules.separate_new_kv ? kv_len - q_len : kv_len};
    request.band = is_causal ? rules.band.causal() : rules.band;
    request.offset = offsets ? offsets.checked(number, 0, kMaxBytes) : packed_end;
    if (rules.geometry.packed && !table) packed_end += request.keys.num_cached();
    num_tokens += q_len;
    if (q_len == 0) continue;

    max_q_len = std::max(max_q_len, q_len);
    max_kv_len = std::max(max_kv_len, kv_len);
    request.num_positions =
        count_positions(request, table ? table.size(1) : 1, rules.geometry.page_size);
    if (parents) read_tree(parents, number, request, nodes);
    for (int32_t index = 0; index < request.q_len; ++index) {
      request.visible = request.visible | visible(request, index);
    }
    if (table) {
      read_pages(table, number, rules.geometry, request, pages);
    } else {
      take_own_page(number, rules.geometry, request, pages);
    }
  }
}

void CheckedBatch::reserve(const BatchRules& rules) {
  const int64_t pages_each = rules.max_kv_len / std::max<int64_t>(rules.geometry.page_size, 1) + 2;
  causal.flags.reserve(rules.max_requests + 1);
  requests.reserve(rules.max_requests);
  pages.reserve(checked_product("the plan's capacity", {rules.max_requests, pages_each}));
  nodes.reserve(rules.max_tokens);
}

}  // namespace splitfuse
