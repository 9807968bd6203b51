#include "plan/prefixes.hpp"

#include <algorithm>

namespace splitfuse::detail {
namespace {

/// A shorter prefix does not repay its partial results.
constexpr int64_t kMinSharedKeys = 64;
/// A request with more rows per KV head is bound by arithmetic, and gains nothing from company.
constexpr int64_t kMaxMemberRows = 64;

}  // namespace

void SharedPrefixes::reserve(int64_t max_requests) {
  members_.reserve(max_requests);
  prefixes_.reserve(max_requests);
}

void SharedPrefixes::find(const CheckedBatch& batch, int64_t page_size, int64_t group) {
  page_size_ = page_size;
  members_.clear();
  prefixes_.clear();
  for (int32_t number = 0; number < std::ssize(batch.requests); ++number) {
    const Request& request = batch.requests[number];
    if (request.q_len == 0 || request.q_len * group > kMaxMemberRows || request.offset != 0)
      continue;
    KeyRange common{0, request.keys.num_cached()};
    if (request.branches()) common.hi = request.keys.count_below(request.q_start);
    for (int32_t index = 0; index < request.q_len; ++index) {
      common = common & batch.visible(request, index);
    }
    if (common.lo != 0 || common.hi < std::max(page_size, kMinSharedKeys)) continue;
    members_.push_back(
        {number, std::span(batch.pages).subspan(request.first_page, common.hi / page_size)});
  }
  std::sort(members_.begin(), members_.end(), [](const Member& a, const Member& b) {
    return std::ranges::lexicographical_compare(a.pages, b.pages);
  });
  descend(0, members_.size(), 0, 0);
}

/// The members [begin, end) have read their pages before `first_page` together.
void SharedPrefixes::descend(size_t begin, size_t end, size_t first_page, int nesting) {
  if (end - begin < 2 || nesting == kMaxNesting) return;
  // They are sorted, so what the first and the last have in common, all have.
  const std::span<const int32_t> first = members_[begin].pages;
  const size_t common = std::ranges::mismatch(first, members_[end - 1].pages).in1 - first.begin();
  const KeyRange keys{static_cast<int32_t>(first_page * page_size_),
                      static_cast<int32_t>(common * page_size_)};
  if (keys.size() >= kMinSharedKeys) {
    prefixes_.push_back({keys, static_cast<int32_t>(begin), static_cast<int32_t>(end - begin)});
    first_page = common;
    ++nesting;
  }
  while (begin < end && members_[begin].pages.size() == common) ++begin;
  for (size_t next = begin; begin < end; begin = next) {
    while (next < end && members_[next].pages[common] == members_[begin].pages[common]) ++next;
    descend(begin, next, first_page, nesting);
  }
}

}  // namespace splitfuse::detail
