#include "parallel/selected_rows.hpp"

#include <atomic>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail::parallel {
namespace {

/// Calls visit(row, entry) for the entries of these rows, in order.
template <class Visit>
void for_each_entry(const ConstView& selected, Interval rows, const Visit& visit) {
  const auto read = [&]<class Entry>(const Entry* first) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t head = 0; head < selected.shape[1]; ++head) {
        const int64_t start = row * selected.strides[0] + head * selected.strides[1];
        for (int64_t index = 0; index < selected.shape[2]; ++index) {
          visit(row, first[start + index * selected.strides[2]]);
        }
      }
    }
  };
  selected.dtype == DType::kInt32 ? read(reinterpret_cast<const int32_t*>(selected.data))
                                  : read(reinterpret_cast<const int64_t*>(selected.data));
}

int64_t entries_per_row(const ConstView& selected) { return selected.shape[1] * selected.shape[2]; }

}  // namespace

void check_selected_rows(const StepLayout& layout, const ConstView& selected, int64_t block) {
  for (const RequestLayout& request : layout.requests()) {
    const int64_t room = layout.batch().requests[request.index].num_positions;
    const Interval allowed{-1, ceil_div(room, block)};
    for (const Chunk& chunk : layout.chunks(request, layout.place().p)) {
      const int64_t first = chunk.first_row;
      const int64_t count = chunk.positions.size();
      std::atomic<bool> is_bad = false;
      run_ranges(count, 4 * entries_per_row(selected), [&](int64_t begin, int64_t end) {
        for_each_entry(selected, {first + begin, first + end}, [&](int64_t /*row*/, int64_t entry) {
          if (!allowed.contains(entry)) is_bad = true;
        });
      });
      if (!is_bad) continue;
      for_each_entry(selected, {first, first + count}, [&](int64_t row, int64_t entry) {
        require(
            allowed.contains(entry),
            "selected has the entry {} in row {}, but entries must be from -1 to {}: request {} "
            "has room for {} positions, and selected_block is {}",
            entry, row, allowed.end - 1, request.index, room, block);
      });
    }
  }
}

void shift_selected(const ConstView& selected, int64_t block, Interval keys, const View& shifted) {
  const Interval blocks =
      keys.empty() ? Interval() : Interval{keys.begin / block, ceil_div(keys.end, block)};
  const int64_t width = entries_per_row(selected);
  run_ranges(selected.shape[0], 4 * width, [&](int64_t begin, int64_t end) {
    auto* target = reinterpret_cast<int32_t*>(shifted.data) + begin * width;
    for_each_entry(selected, {begin, end}, [&](int64_t /*row*/, int64_t entry) {
      *target++ = blocks.contains(entry) ? static_cast<int32_t>(entry - blocks.begin) : -1;
    });
  });
}

}  // namespace splitfuse::detail::parallel
