#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "core/arrays.hpp"
#include "sequences/pool.hpp"
#include "sequences/prefix_tree.hpp"
#include "sequences/sequence.hpp"
#include "splitfuse/sequences.hpp"

namespace splitfuse::detail {

/// Who holds which page and state row: the data behind `Sequences`. Nothing here depends on the
/// shard's index but `slot`, which is why all ranks decide alike.
struct PageOwners {
  PageOwners(int64_t num_pages, int64_t slots_per_page, const SequencesOptions& options);
  PageOwners(const PageOwners& other);
  PageOwners& operator=(const PageOwners&) = delete;

  /// Reads only into a new set of owners, of any sizes.
  void transfer(Archive& archive);

  Sequence& find(int64_t id);
  /// The sequences of `ids`, which must all differ, into `found`.
  void find_all(const Indices& ids, std::vector<Sequence*>& found);

  /// Gives `sequence` an id, and a share in the pages and rows that it names.
  int64_t admit(Sequence sequence);
  /// Refuses a length that the sequence cannot go on from.
  void require_resumable(int64_t id, const Sequence& sequence, int64_t length) const;
  /// Releases all that lies past `length`.
  void cut(Sequence& sequence, int64_t length);
  /// A free page, if need be that of a kept prefix.
  int32_t take_page();

  /// Where this rank stores a position, or -1.
  [[nodiscard]] int64_t slot(const Sequence& sequence, int64_t position) const;

  int64_t page_size;
  Shard shard;
  Retention retention;
  Pool pages;
  Pool rows;
  PrefixTree prefixes;
  std::unordered_map<int64_t, Sequence> sequences;

 private:
  int64_t next_id_ = 0;
  std::vector<int64_t> sorted_ids_;
};

}  // namespace splitfuse::detail
