#pragma once

// Runs a kernel on the CPU. A block's threads are fibers, which meet at barriers and at a warp's
// joint operations. Whatever a GPU leaves open is made as unkind as it can be:
//
// - A warp runs all the way to the next barrier before another starts, in changing orders.
// - An asynchronous copy spoils its target at once, and fills it only when its thread waits.
// - Shared memory starts as NaN, and ends at a guard page.

#include <cstddef>
#include <span>

#include "cuda/kernels/arguments.hpp"

namespace splitfuse::emulator {

using detail::cuda::kLanes;

struct Entry {
  void (*run)(const void* arguments);
  size_t argument_bytes;
};

/// One at a time.
void run_kernel(const Entry& entry, int blocks, int shared_bytes, const void* arguments);

/// Ends the process with this message unless the condition holds, as a GPU ends its context.
void expect(bool condition, const char* rule);

// The rest is for a kernel's threads.

int thread_index();
int block_index();
int num_blocks();
void* shared_memory();
void sync_block();
bool any_thread(bool condition);
void copy_async(void* target, const void* source, bool is_read);
void wait_for_copies();

/// Expects an aligned chunk in shared memory.
void expect_shared_chunk(const void* chunk);

using WarpOperation = void (*)(std::span<void* const, kLanes> operands);
/// Returns once all the warp's lanes have come with the same operation, and it has run once.
void meet(WarpOperation operation, void* operand);

}  // namespace splitfuse::emulator
