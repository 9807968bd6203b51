#pragma once

#include <cstdint>

namespace splitfuse::test {

/// What the process has asked of the heap so far, on all threads, by malloc or new. Memory that was
/// freed again still counts.
struct Allocations {
  int64_t count = 0;
  int64_t bytes = 0;
};
Allocations allocations();

/// Makes one allocation fail, after `skipped` others; -1 calls that off. Not under a sanitizer.
void fail_allocation(int64_t skipped);

/// The process's resident memory.
int64_t resident_bytes();

}  // namespace splitfuse::test
