#include "visible_columns.hpp"

#include <algorithm>
#include <bit>

#include "team.hpp"

namespace splitfuse::ggml {
namespace {

constexpr uint16_t kMinusInfinity = 0xFC00;
constexpr uint16_t kMagnitude = 0x7FFF;
/// About ten microseconds of reading.
constexpr int64_t kEntriesPerTask = 1 << 16;

/// The visible ones among up to 64 float16 entries. Clears `is_plain` if one of them is not 0.
uint64_t read_entries(const uint16_t* entries, int count, bool& is_plain) {
  if (count == 64) {
    // Most words are all alike, and this loop is vectorised.
    uint16_t any = 0;
    uint16_t all = UINT16_MAX;
    for (int index = 0; index < 64; ++index) {
      any |= entries[index];
      all &= entries[index];
    }
    if (any == 0) return UINT64_MAX;
    if (any == kMinusInfinity && all == kMinusInfinity) return 0;
  }
  uint64_t visible = 0;
  uint16_t added = 0;
  for (int index = 0; index < count; ++index) {
    const bool is_visible = entries[index] != kMinusInfinity;
    visible |= static_cast<uint64_t>(is_visible) << index;
    added |= is_visible ? entries[index] : 0;
  }
  if ((added & kMagnitude) != 0) is_plain = false;
  return visible;
}

}  // namespace

VisibleColumns::VisibleColumns(const Masking& masking)
    : num_queries_(masking.num_queries),
      num_words_((masking.num_columns() + 63) / 64),
      words_(masking.num_slices * num_queries_ * num_words_),
      rows_(masking.num_slices * num_queries_) {
  const int64_t num_columns = masking.num_columns();
  std::vector<uint64_t> with_cells(masking.num_slices * num_words_);
  for (int64_t slice = 0; slice < masking.num_slices; ++slice) {
    for (int64_t column = 0; column < num_columns; ++column) {
      const auto has_cell = static_cast<uint64_t>(masking.cell_of(slice, column) >= 0);
      with_cells[slice * num_words_ + column / 64] |= has_cell << (column % 64);
    }
  }

  const int64_t num_rows = std::ssize(rows_);
  const int64_t step = std::max<int64_t>(1, kEntriesPerTask / num_columns);
  Team::for_each(static_cast<int>((num_rows + step - 1) / step), [&](int task) {
    for (int64_t row = task * step; row < std::min(num_rows, (task + 1) * step); ++row) {
      read_row(masking, row,
               Columns(with_cells).subspan(row / num_queries_ * num_words_, num_words_));
    }
  });
}

void VisibleColumns::read_row(const Masking& masking, int64_t number, Columns with_cells) {
  const Tensor& mask = *masking.mask;
  const auto* first = static_cast<const std::byte*>(mask.data) +
                      number % num_queries_ * mask.nb[1] +
                      number / num_queries_ % mask.ne[3] * mask.nb[3];
  const int64_t num_columns = masking.num_columns();
  Row row{.is_plain = mask.ne[2] == 1};
  for (int64_t word = 0; word < num_words_; ++word) {
    const auto count = static_cast<int>(std::min<int64_t>(64, num_columns - 64 * word));
    uint64_t visible = 0;
    for (int64_t head = 0; head < mask.ne[2]; ++head) {
      const auto* entries = reinterpret_cast<const uint16_t*>(first + head * mask.nb[2]);
      visible |= read_entries(entries + 64 * word, count, row.is_plain);
    }
    visible &= with_cells[word];
    words_[number * num_words_ + word] = visible;
    row.num_visible += std::popcount(visible);
  }
  rows_[number] = row;
}

bool VisibleColumns::is_plain(int64_t slice) const {
  return std::ranges::all_of(std::span(rows_).subspan(slice * num_queries_, num_queries_),
                             &Row::is_plain);
}

int64_t VisibleColumns::most_visible() const {
  return std::ranges::max(rows_, {}, &Row::num_visible).num_visible;
}

}  // namespace splitfuse::ggml
