#include "sequences/pool.hpp"

namespace splitfuse::detail {

void Pool::grow(int64_t size) {
  num_free_ += size - size_;
  size_ = size;
}

void Pool::reserve(int64_t count) {
  reserve_for(entries_, std::min(size_, std::ssize(entries_) + count));
}

int32_t Pool::take() {
  int32_t item = front_;
  if ((item == kNone || entries_[item].kept) && std::ssize(entries_) < size_) {
    item = static_cast<int32_t>(entries_.size());
    entries_.emplace_back();
  } else {
    dequeue(item);
  }
  entries_[item] = {.generation = entries_[item].generation + 1, .holders = 1};
  --num_free_;
  return item;
}

void Pool::retain(int32_t item) {
  if (entries_[item].holders++ != 0) return;
  dequeue(item);
  --num_free_;
}

void Pool::release(int32_t item) {
  if (--entries_[item].holders != 0) return;
  enqueue(item);
  ++num_free_;
}

Pool::VersionedItem Pool::keep(int32_t item) {
  entries_[item].kept = true;
  return {item, entries_[item].generation};
}

void Pool::forget(int32_t item) {
  entries_[item].kept = false;
  if (is_held(item)) return;
  dequeue(item);
  enqueue(item);
}

int64_t Pool::num_free_after(std::span<int32_t> releases) const {
  std::sort(releases.begin(), releases.end());
  int64_t count = num_free_;
  for (auto run = releases.begin(); run != releases.end();) {
    const auto end = std::upper_bound(run, releases.end(), *run);
    if (end - run == entries_[*run].holders) ++count;
    run = end;
  }
  return count;
}

void Pool::enqueue(int32_t item) {
  Entry& entry = entries_[item];
  entry.previous = entry.kept ? back_ : kNone;
  entry.next = entry.kept ? kNone : front_;
  (entry.previous == kNone ? front_ : entries_[entry.previous].next) = item;
  (entry.next == kNone ? back_ : entries_[entry.next].previous) = item;
}

void Pool::dequeue(int32_t item) {
  const Entry& entry = entries_[item];
  (entry.previous == kNone ? front_ : entries_[entry.previous].next) = entry.next;
  (entry.next == kNone ? back_ : entries_[entry.next].previous) = entry.previous;
}

}  // namespace splitfuse::detail
