#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/work.hpp"
#include "core/arithmetic.hpp"
#include "cpu/simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

// A rank is a score as an integer that sorts alike. NaN is the highest, and zero has no sign.

inline constexpr int32_t kHiddenRank = INT32_MIN;

SPLITFUSE_INLINE Ints to_ranks(Floats scores) {
  const auto bits = as<Ints>(scores + 0.0F);
  return (bits & INT32_MAX) > 0x7F800000 ? splat(INT32_MAX) : bits ^ (bits >> 31 & INT32_MAX);
}

inline float to_score(int32_t rank) { return as<float>(rank ^ (rank >> 31 & INT32_MAX)); }

/// Keeps the best `count` of the keys that it is offered in ascending order. It takes any key above
/// the bar, and when it has twice too many, raises that and drops the rest. Nothing is ever sorted.
class BestKeys {
 public:
  /// Of `memory`.
  static int64_t words_for(int64_t count) { return 2 * room_for(count); }

  BestKeys() = default;
  BestKeys(int32_t count, int32_t* memory)
      : count_(count), ranks_(memory), keys_(memory + room_for(count)) {}

  /// key_at(index) gives the key of ranks[index].
  template <class KeyAt>
  SPLITFUSE_INLINE void offer(const int32_t* ranks, int32_t num_keys, const KeyAt& key_at) {
    for (int32_t first = 0; first < num_keys; first += kMaxTileKeys) {
      const int32_t bar = bar_;
      int32_t size = size_;
      for (int32_t index = first; index < std::min(num_keys, first + kMaxTileKeys); ++index) {
        const int32_t rank = ranks_[size] = ranks[index];
        keys_[size] = key_at(index);
        size += rank > bar ? 1 : 0;
      }
      size_ = size;
      if (size_ > 2 * count_) keep_best();
    }
  }

  [[gnu::noinline]] void keep_best() {
    if (size_ <= count_) return;
    store(ranks_ + size_, splat(kHiddenRank));
    bar_ = find_bar();
    const int32_t bar = bar_;
    int32_t ties = count_ - count_above(bar);
    int32_t size = 0;
    for (int32_t index = 0, end = size_; index < end; ++index) {
      const int32_t rank = ranks_[size] = ranks_[index];
      keys_[size] = keys_[index];
      size += rank > bar ? 1 : 0;
      if (rank == bar && ties-- > 0) ++size;
    }
    size_ = size;
  }

  [[nodiscard]] int32_t size() const { return size_; }
  [[nodiscard]] const int32_t* ranks() const { return ranks_; }
  [[nodiscard]] const int32_t* keys() const { return keys_; }

 private:
  static int64_t room_for(int64_t count) {
    return round_up(2 * count + kMaxTileKeys + kLanes, kLanes);
  }

  [[nodiscard]] int32_t count_above(int32_t bar) const {
    Ints counts{};
    for (int32_t index = 0; index < size_; index += kLanes)
      counts -= load<Ints>(ranks_ + index) > bar;
    int32_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += counts[lane];
    return total;
  }

  /// At most `count` ranks lie above it, and at least as many at or above it. Each step of the
  /// bisection reads them all, but as vectors and without a branch to mispredict.
  [[nodiscard]] int32_t find_bar() const {
    int64_t low = bar_;
    int64_t high = INT32_MAX;
    while (low < high) {
      const auto middle = static_cast<int32_t>((low + high) >> 1);
      const int32_t above = count_above(middle);
      if (above == count_) return middle;
      if (above > count_) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return static_cast<int32_t>(low);
  }

  int32_t count_ = 0;
  int32_t size_ = 0;
  int32_t bar_ = kHiddenRank;
  int32_t* ranks_ = nullptr;
  int32_t* keys_ = nullptr;
};

SPLITFUSE_TARGET_END
