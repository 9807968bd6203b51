#pragma once

// Where the bytes of a file go, and where they come from: a disk, or memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace splitfuse::detail {

using Bytes = std::span<const std::byte>;

class Sink {
 public:
  virtual ~Sink() = default;

  /// Comes first, with the size of the whole.
  virtual void reserve(int64_t num_bytes) = 0;
  virtual void write(int64_t offset, Bytes bytes) = 0;
};

class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual int64_t size() const = 0;
  /// The range lies within `size`.
  virtual void read(int64_t offset, std::span<std::byte> bytes) const = 0;
};

class MemorySource final : public Source {
 public:
  explicit MemorySource(Bytes bytes) : bytes_(bytes) {}

  [[nodiscard]] int64_t size() const override { return std::ssize(bytes_); }
  void read(int64_t offset, std::span<std::byte> bytes) const override {
    std::ranges::copy(bytes_.subspan(offset, bytes.size()), bytes.begin());
  }

 private:
  Bytes bytes_;
};

}  // namespace splitfuse::detail
