#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace splitfuse::detail {

inline constexpr int64_t kCacheLine = 64;

/// Uninitialised scratch that starts on a cache line, and only ever grows.
class Buffer {
 public:
  /// Growing drops the contents. If it throws, the buffer is as it was.
  void reserve(int64_t num_bytes);
  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] int64_t num_bytes() const { return num_bytes_; }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Free> data_;
  int64_t num_bytes_ = 0;
};

/// Zeroed memory that the system backs when it is first touched, with huge pages where it can.
/// Throws std::bad_alloc.
std::shared_ptr<std::byte> map_zeroed(int64_t num_bytes);

}  // namespace splitfuse::detail
