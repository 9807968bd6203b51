#include "passes.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace splitfuse::ggml {
namespace {

/// A slice's requests, with cells as their keys.
struct Slice {
  std::vector<Request> requests;
  std::optional<ColumnRange> bias_columns{};
  std::vector<uint8_t> is_key{};
};

Request over_range(int64_t num_queries, ColumnRange range) {
  Request request{
      .num_queries = num_queries, .is_causal = false, .keys = std::vector<int32_t>(range.size())};
  std::iota(request.keys.begin(), request.keys.end(), range.begin);
  return request;
}

void turn_columns_into_cells(const Masking& masking, int64_t number, Slice& slice) {
  if (masking.kv_rows == nullptr) return;
  for (Request& request : slice.requests) {
    for (int32_t& key : request.keys) {
      key = masking.cell_of(number, key);
      if (key < masking.num_cells) continue;
      throw std::runtime_error("kv_rows holds " + std::to_string(key) + ", but the cache has " +
                               std::to_string(masking.num_cells) + " cells");
    }
  }
  // Only a masked request can span padding. ggml hides that, whatever the mask says.
  std::vector<int32_t>& cells = slice.requests.front().keys;
  if (std::ranges::none_of(cells, [](int32_t cell) { return cell < 0; })) return;
  for (int32_t& cell : cells) {
    slice.is_key.push_back(cell >= 0 ? 1 : 0);
    cell = std::max(cell, 0);
  }
}

std::vector<Slice> read_slices(const Masking& masking, int64_t& window) {
  const int64_t num_queries = masking.num_queries;
  if (masking.mask == nullptr) {
    return std::vector<Slice>(masking.num_slices,
                              {{over_range(num_queries, {0, masking.num_cells})}});
  }
  const VisibleColumns visible(masking);
  window = visible.most_visible();
  std::vector<Slice> slices(masking.num_slices);
  for (int64_t number = 0; number < masking.num_slices; ++number) {
    Slice& slice = slices[number];
    auto requests = visible.is_plain(number) ? find_requests(visible, number, num_queries, window)
                                             : std::nullopt;
    if (requests) {
      slice.requests = std::move(*requests);
    } else {
      const ColumnRange range = visible_range(visible, number, num_queries);
      slice.requests.push_back(over_range(num_queries, range));
      if (range.size() > 0) slice.bias_columns = range;
    }
    turn_columns_into_cells(masking, number, slice);
  }
  return slices;
}

/// The largest power of two such that the requests' cells jump only from the end of one page to
/// the start of another. Nothing if they never jump.
std::optional<int64_t> page_size_for(const std::vector<Request>& requests, int64_t num_cells) {
  int64_t edges = 0;
  for (const Request& request : requests) {
    for (size_t index = 1; index < request.keys.size(); ++index) {
      const int32_t expected = request.keys[index - 1] + 1;
      if (request.keys[index] != expected) edges |= expected | request.keys[index];
    }
  }
  if (edges == 0) return std::nullopt;
  edges |= num_cells;
  return edges & -edges;
}

/// Decoding from pages of one cell takes 20 to 40% longer than from pages of 32, on Zen 4.
/// Sequences in a shared cache are mostly long runs, so it pays to take whole pages and mask the
/// gaps.
void fill_small_gaps(Slice& slice, int64_t num_cells) {
  constexpr int32_t kPage = 32;
  constexpr int64_t kKeysPerFiller = 8;
  const auto is_decode = [](const Request& request) { return request.num_queries == 1; };
  if (slice.bias_columns || num_cells % kPage != 0 ||
      !std::ranges::all_of(slice.requests, is_decode) ||
      page_size_for(slice.requests, num_cells).value_or(kPage) >= kPage) {
    return;
  }
  const auto starts_page = [](const std::vector<int32_t>& cells, size_t index) {
    return index == 0 || cells[index] <= cells[index - 1] ||
           cells[index] / kPage != cells[index - 1] / kPage;
  };
  int64_t num_keys = 0;
  int64_t num_filled = 0;
  int64_t longest = 0;
  for (const Request& request : slice.requests) {
    int64_t length = 0;
    for (size_t index = 0; index < request.keys.size(); ++index)
      length += starts_page(request.keys, index) ? kPage : 0;
    num_keys += std::ssize(request.keys);
    num_filled += length;
    longest = std::max(longest, length);
  }
  if ((num_filled - num_keys) * kKeysPerFiller > num_keys) return;

  slice.is_key.resize(slice.requests.size() * longest);
  for (size_t number = 0; number < slice.requests.size(); ++number) {
    std::vector<int32_t>& filled = slice.requests[number].keys;
    const std::vector<int32_t> cells = std::exchange(filled, {});
    for (size_t index = 0; index < cells.size(); ++index) {
      const int32_t row = cells[index] % kPage;
      if (starts_page(cells, index)) {
        filled.resize(filled.size() + kPage);
        std::iota(filled.end() - kPage, filled.end(), cells[index] - row);
      }
      slice.is_key[number * longest + filled.size() - kPage + row] = 1;
    }
  }
}

/// Returns the request's `kv_offset`.
int64_t add_pages(const std::vector<int32_t>& cells, Pass& pass) {
  if (cells.empty()) return 0;
  if (!pass.page_size) return cells.front();
  const int64_t size = *pass.page_size;
  const int64_t skipped = cells.front() % size;
  const int64_t offset = std::ssize(pass.pages) * size + skipped;
  for (int64_t index = -skipped; index < std::ssize(cells); index += size) {
    pass.pages.push_back(static_cast<int32_t>(cells[std::max<int64_t>(index, 0)] / size));
  }
  return offset;
}

Pass make_pass(Slice slice, int64_t num_cells, int64_t window) {
  static std::atomic<uint64_t> last_id = 0;
  fill_small_gaps(slice, num_cells);
  Pass pass;
  pass.id = ++last_id;
  pass.num_cells = num_cells;
  pass.page_size = page_size_for(slice.requests, num_cells);
  pass.bias_columns = slice.bias_columns;
  pass.is_key = std::move(slice.is_key);
  for (const Request& request : slice.requests) {
    const int64_t num_keys = std::ssize(request.keys);
    pass.q_lens.push_back(request.num_queries);
    pass.kv_lens.push_back(num_keys);
    // Queries that see every key stand before them all, where a window to the left hides nothing.
    pass.q_starts.push_back((request.is_causal ? num_keys : 0) - request.num_queries);
    pass.kv_offsets.push_back(add_pages(request.keys, pass));
    pass.causal.push_back(request.is_causal ? 1 : 0);
    if (request.slides) pass.window = window;
  }
  return pass;
}

Slice joined(std::vector<Slice> slices, int64_t pitch) {
  Slice all;
  for (size_t number = 0; number < slices.size(); ++number) {
    for (Request& request : slices[number].requests) {
      for (int32_t& cell : request.keys) cell += static_cast<int32_t>(number * pitch);
      all.requests.push_back(std::move(request));
    }
  }
  return all;
}

}  // namespace

std::vector<Pass> make_passes(const Masking& masking, std::optional<int64_t> slice_pitch) {
  int64_t window = 0;
  std::vector<Slice> slices = read_slices(masking, window);
  std::vector<Pass> passes;
  const auto has_bias = [](const Slice& slice) { return slice.bias_columns.has_value(); };
  if (slice_pitch && std::ranges::none_of(slices, has_bias)) {
    const int64_t num_cells = (masking.num_slices - 1) * *slice_pitch + masking.num_cells;
    passes.push_back(make_pass(joined(std::move(slices), *slice_pitch), num_cells, window));
    passes.back().num_slices = masking.num_slices;
    return passes;
  }
  for (int64_t number = 0; number < masking.num_slices; ++number) {
    passes.push_back(make_pass(std::move(slices[number]), masking.num_cells, window));
    passes.back().first_slice = number;
  }
  return passes;
}

Pass empty_pass(const Masking& masking) {
  Slice slice{.requests = {Request{}}};
  if (masking.mask != nullptr) slice.bias_columns = ColumnRange{0, masking.num_columns()};
  return make_pass(std::move(slice), masking.num_cells, 0);
}

}  // namespace splitfuse::ggml
