#include "core/buffer.hpp"

#include <sys/mman.h>

#include <new>

#include "core/arithmetic.hpp"

namespace splitfuse::detail {

void Buffer::Free::operator()(std::byte* data) const {
  ::operator delete (data, std::align_val_t{kCacheLine});
}

void Buffer::reserve(int64_t num_bytes) {
  if (num_bytes <= num_bytes_) return;
  data_.reset(static_cast<std::byte*>(::operator new (num_bytes, std::align_val_t{kCacheLine})));
  num_bytes_ = num_bytes;
}

std::shared_ptr<std::byte> map_zeroed(int64_t num_bytes) {
  const auto length = static_cast<size_t>(round_up(num_bytes + 1, kCacheLine));  // Never empty.
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, length, MADV_HUGEPAGE);  // Advice: a refusal costs only speed.
#endif
  return {static_cast<std::byte*>(memory), [length](std::byte* data) { munmap(data, length); }};
}

}  // namespace splitfuse::detail
