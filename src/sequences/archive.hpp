#pragma once

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "core/require.hpp"

namespace splitfuse::detail {

/// Writes objects as a list of integers, or reads them back. A class lists its members once, in
/// `void transfer(Archive& archive) { archive(a, b, c); }`. Pickles hold these lists, so a change
/// to one needs a new version and a way to read the old.
class Archive {
 public:
  Archive() = default;
  explicit Archive(std::span<const int64_t> numbers) : unread_(numbers), is_reading_(true) {}

  [[nodiscard]] bool is_reading() const { return is_reading_; }
  [[nodiscard]] const std::vector<int64_t>& written() const { return written_; }

  template <class... Members>
  void operator()(Members&... members) {
    (transfer(members), ...);
  }

 private:
  template <class T>
  void transfer(T& member) {
    if constexpr (!std::is_integral_v<T>) {
      member.transfer(*this);
    } else if (is_reading_) {
      require(!unread_.empty(), "the saved sequences are cut short");
      member = static_cast<T>(unread_.front());
      unread_ = unread_.subspan(1);
    } else {
      written_.push_back(static_cast<int64_t>(member));
    }
  }

  template <class T>
  void transfer(std::vector<T>& items) {
    size_t size = items.size();
    transfer(size);
    require(!is_reading_ || size <= unread_.size(), "the saved sequences are cut short");
    items.resize(size);
    for (T& item : items) transfer(item);
  }

  std::vector<int64_t> written_;
  std::span<const int64_t> unread_;
  bool is_reading_ = false;
};

}  // namespace splitfuse::detail
