// Counts at the level of malloc, since an OpenMP runtime does not go through operator new.

#include "support/allocations.hpp"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <fstream>

namespace {

std::atomic<int64_t> total_count = 0;
std::atomic<int64_t> total_bytes = 0;
std::atomic<int64_t> failing_number = -1;

/// Returns whether the allocation is to succeed.
bool record(size_t size) {
  total_bytes.fetch_add(static_cast<int64_t>(size), std::memory_order_relaxed);
  return total_count.fetch_add(1, std::memory_order_relaxed) != failing_number;
}

}  // namespace

#ifndef __has_feature
#define __has_feature(name) 0
#endif

// NOLINTBEGIN: the names and signatures are those of the C library and the sanitizers.
extern "C" {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                              void (*)(const volatile void*));
[[maybe_unused]] static const int hooked = __sanitizer_install_malloc_and_free_hooks(
    [](const volatile void*, size_t size) { record(size); }, [](const volatile void*) {});
// LLVM's OpenMP runtime never frees what it takes for a thread that calls into it.
const char* __lsan_default_suppressions() { return "leak:libomp.so"; }
#else
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) noexcept { return record(size) ? __libc_malloc(size) : nullptr; }
void* calloc(size_t count, size_t size) noexcept {
  return record(count * size) ? __libc_calloc(count, size) : nullptr;
}
void* realloc(void* old, size_t size) noexcept {
  return record(size) ? __libc_realloc(old, size) : nullptr;
}
void* memalign(size_t alignment, size_t size) noexcept {
  return record(size) ? __libc_memalign(alignment, size) : nullptr;
}
void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** memory, size_t alignment, size_t size) noexcept {
  *memory = memalign(alignment, size);
  return *memory == nullptr ? ENOMEM : 0;
}
#endif
}
// NOLINTEND

namespace splitfuse::test {

Allocations allocations() { return {total_count, total_bytes}; }

void fail_allocation(int64_t skipped) { failing_number = skipped < 0 ? -1 : total_count + skipped; }

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace splitfuse::test
