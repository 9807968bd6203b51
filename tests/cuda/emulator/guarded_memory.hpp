#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <span>

#include "core/arithmetic.hpp"
#include "cuda/kernels/arguments.hpp"

namespace splitfuse::emulator {

/// Starts on a chunk's boundary, and ends within a chunk of a page that nothing may touch.
class GuardedMemory {
 public:
  explicit GuardedMemory(int64_t num_bytes)
      : num_bytes_(round_up(num_bytes, detail::cuda::kChunkBytes)),
        usable_(round_up(num_bytes_, page_bytes())),
        mapping_(
            static_cast<std::byte*>(mmap(nullptr, usable_ + 2 * page_bytes(), PROT_NONE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    allow_access(true);
  }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(mapping_, usable_ + 2 * page_bytes()); }

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {mapping_ + page_bytes() + usable_ - num_bytes_, static_cast<size_t>(num_bytes_)};
  }

  [[nodiscard]] bool holds(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(bytes().data()) <
           bytes().size();
  }

  void allow_access(bool allowed) const {
    mprotect(mapping_ + page_bytes(), usable_, allowed ? PROT_READ | PROT_WRITE : PROT_NONE);
  }

 private:
  static int64_t page_bytes() {
    static const int64_t kBytes = sysconf(_SC_PAGESIZE);
    return kBytes;
  }

  int64_t num_bytes_;
  int64_t usable_;
  std::byte* mapping_;
};

}  // namespace splitfuse::emulator
