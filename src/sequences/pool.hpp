#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "sequences/archive.hpp"

namespace splitfuse::detail {

/// Makes room for `size` elements, so that adding them cannot throw. Doubles like push_back.
template <class T>
void reserve_for(std::vector<T>& items, int64_t size) {
  const auto needed = static_cast<size_t>(size);
  if (needed > items.capacity()) items.reserve(std::max(needed, 2 * items.capacity()));
}

/// The numbers of pages, or of state rows, with a count of the sequences that hold each. One that
/// nobody holds is free. If it is also kept, its contents are still of use and it is taken last.
class Pool {
 public:
  /// Names the present contents of an item, which end when it is taken again.
  struct VersionedItem {
    int32_t item = 0;
    uint64_t generation = 0;

    void transfer(Archive& archive) { archive(item, generation); }
  };

  explicit Pool(int64_t size) : size_(size), num_free_(size) {}

  void transfer(Archive& archive) { archive(size_, num_free_, entries_, front_, back_); }
  void grow(int64_t size);
  /// The next `count` calls of `take` will not allocate.
  void reserve(int64_t count);
  /// One must be free.
  int32_t take();
  void retain(int32_t item);
  void release(int32_t item);

  /// For an item that is held.
  VersionedItem keep(int32_t item);
  void forget(int32_t item);

  [[nodiscard]] bool is_held(int32_t item) const { return entries_[item].holders != 0; }
  /// Whether its one holder may write to it.
  [[nodiscard]] bool is_private(int32_t item) const {
    return entries_[item].holders == 1 && !entries_[item].kept;
  }
  [[nodiscard]] bool is_valid(const VersionedItem& versioned) const {
    return entries_[versioned.item].generation == versioned.generation;
  }

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t num_free() const { return num_free_; }
  /// How many would be free after these releases, which it sorts.
  [[nodiscard]] int64_t num_free_after(std::span<int32_t> releases) const;

 private:
  static constexpr int32_t kNone = -1;

  struct Entry {
    uint64_t generation = 0;
    int64_t holders = 0;
    int32_t previous = kNone;
    int32_t next = kNone;
    bool kept = false;

    void transfer(Archive& archive) { archive(generation, holders, previous, next, kept); }
  };

  void enqueue(int32_t item);
  void dequeue(int32_t item);

  int64_t size_;
  int64_t num_free_;
  /// Only the items that were ever taken, so that a large pool costs nothing until it is used.
  std::vector<Entry> entries_;
  /// The free ones among them: first those that are not kept, then the longest unused.
  int32_t front_ = kNone;
  int32_t back_ = kNone;
};

}  // namespace splitfuse::detail
