#include "plan/selected_entries.hpp"

#include <atomic>

#include "core/arithmetic.hpp"
#include "core/require.hpp"
#include "core/tasks.hpp"

namespace splitfuse::detail {
namespace {

/// Calls refuse(KV head, entry, last allowed) for each bad entry of a token.
template <class Refuse>
void find_bad_entries(const Call& call, TokenPlace place, const Refuse& refuse) {
  const Selection& selected = call.selected;
  const int64_t end = ceil_div(call.batch->requests[place.request].num_positions, selected.block);
  const int32_t heads = selected.is_per_head() ? call.num_q_heads / call.group : 1;
  for (int32_t head = 0; head < heads; ++head) {
    selected.for_each(place, head, [&](int64_t entry) {
      if (entry < -1 || entry >= end) refuse(head, entry, end - 1);
    });
  }
}

}  // namespace

void check_selected_entries(const Call& call) {
  const CheckedBatch& batch = *call.batch;
  std::atomic<bool> is_bad = false;
  run_ranges(batch.num_tokens, call.selected.count(), [&](int64_t begin, int64_t end) {
    batch.for_each_token(begin, end, [&](TokenPlace place) {
      find_bad_entries(call, place, [&](auto... /*where*/) { is_bad = true; });
    });
  });
  if (!is_bad) return;
  batch.for_each_token(0, batch.num_tokens, [&](TokenPlace place) {
    find_bad_entries(call, place, [&](int32_t head, int64_t entry, int64_t last) {
      fail(
          "selected has the entry {} for token {} of request {} and KV head {}, but entries must "
          "be from -1 to {}: the request has room for {} positions, and selected_block is {}",
          entry, place.index, place.request, head, last,
          batch.requests[place.request].num_positions, call.selected.block);
    });
  });
}

}  // namespace splitfuse::detail
