#include <algorithm>

#include "core/tasks.hpp"
#include "cpu/attention/mask_rows.hpp"
#include "cpu/backend.hpp"

namespace splitfuse::detail {
namespace {

/// It goes by position, so on a shard it also counts the elements of other shards' keys.
MaskedKeys scan(const Call& call, const Request& request, TokenPlace place) {
  const KeyRange visible = call.batch->visible(request, place.index);
  if (visible.empty()) return {};
  int64_t begin = request.keys.position(visible.lo);
  int64_t end = request.keys.position(visible.hi - 1) + 1;
  const auto num_heads = [&](const TokenInput& array) {
    return array ? (array.head_stride == 0 ? 1 : call.num_q_heads) : 0;
  };
  for (const TokenInput* array : {&call.mask, &call.bias}) {
    if (!*array) continue;
    const Pattern hidden = Pattern::hidden(array->dtype);
    int64_t first = end;
    int64_t last = begin;
    for (int head = 0; head < num_heads(*array); ++head) {
      const MaskRow row(*array, array->at(place, head));
      first = row.skip(hidden, begin, first);
      last = row.skip_back(hidden, std::max(first, last), end);
      if (first == end) last = begin;  // This head sees nothing.
    }
    if (first >= last) return {};
    begin = first;
    end = last;
  }
  MaskedKeys masked{{request.keys.count_below(begin), request.keys.count_below(end)}};
  for (const TokenInput* array : {&call.mask, &call.bias}) {
    for (int head = 0; head < num_heads(*array) && !masked.needs_masks; ++head) {
      const MaskRow row(*array, array->at(place, head));
      masked.needs_masks = row.skip(Pattern::plain(array->dtype), begin, end) != end;
    }
  }
  return masked;
}

}  // namespace

void CpuBackend::scan_masks(const Call& call, std::span<MaskedKeys> tokens) const {
  const std::vector<Request>& requests = call.batch->requests;
  run_ranges(std::ssize(tokens), call.batch->max_kv_len, [&](int64_t begin, int64_t end) {
    call.batch->for_each_token(begin, end, [&](TokenPlace place) {
      tokens[place.row] = scan(call, requests[place.request], place);
    });
  });
}

}  // namespace splitfuse::detail
