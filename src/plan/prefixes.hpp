#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/checked_batch.hpp"

namespace splitfuse::detail {

/// Finds, from the page table alone, the leading pages that requests have in common. Prefixes
/// nest: some of the requests that share a system prompt may also share a document after it.
class SharedPrefixes {
 public:
  static constexpr int kMaxNesting = 4;

  struct Prefix {
    KeyRange keys;
    int32_t first_member;
    int32_t num_members;
  };

  void reserve(int64_t max_requests);
  void find(const CheckedBatch& batch, int64_t page_size, int64_t group);

  /// An outer prefix comes before those within it.
  [[nodiscard]] std::span<const Prefix> all() const { return prefixes_; }

  struct Member {
    int32_t request;
    std::span<const int32_t> pages;  ///< Those that all its tokens see whole.
  };
  [[nodiscard]] std::span<const Member> members(const Prefix& prefix) const {
    return std::span(members_).subspan(prefix.first_member, prefix.num_members);
  }

 private:
  void descend(size_t begin, size_t end, size_t first_page, int nesting);

  int64_t page_size_ = 0;
  std::vector<Member> members_;
  std::vector<Prefix> prefixes_;
};

}  // namespace splitfuse::detail
