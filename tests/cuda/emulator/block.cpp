// Its check takes a jump to another fiber's stack for a fault.
#undef _FORTIFY_SOURCE

#include "emulator/block.hpp"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "emulator/guarded_memory.hpp"

namespace splitfuse::emulator {
namespace {

using detail::cuda::kChunkBytes;
using detail::cuda::kThreads;
using detail::cuda::kWarps;

enum class Stop : uint8_t { kWarpOperation, kBarrier, kVote, kEnd };

struct Copy {
  void* target;
  const void* source;  ///< Null for zeros.
};

struct Fiber {
  GuardedMemory stack{64 << 10};
  bool has_started = false;
  jmp_buf context;
  Stop stop = Stop::kEnd;
  WarpOperation operation = nullptr;
  std::vector<Copy> copies;
};

/// The block that is running. `swapcontext` would make a system call for each switch, so contexts
/// only start the fibers.
struct Block {
  const Entry* entry = nullptr;
  const void* arguments = nullptr;
  const GuardedMemory* shared = nullptr;
  int index = 0;
  int num_blocks = 0;
  int thread = 0;
  bool vote = false;  ///< At the last barrier.
  bool next_vote = false;
  jmp_buf scheduler;
  std::array<Fiber, kThreads> fibers;
  std::array<void*, kThreads> operands{};
  std::minstd_rand random;
} block;

[[gnu::noinline]] void stop_at(Stop stop, WarpOperation operation = nullptr) {
  Fiber& fiber = block.fibers[block.thread];
  fiber.stop = stop;
  fiber.operation = operation;
  if (_setjmp(fiber.context) == 0) _longjmp(block.scheduler, 1);
}

[[noreturn]] void run_fiber() {
  for (;;) {
    block.entry->run(block.arguments);
    expect(block.fibers[block.thread].copies.empty(), "a thread must wait for its copies");
    stop_at(Stop::kEnd);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  fiber.has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {
      .ss_sp = fiber.stack.bytes().data(), .ss_flags = 0, .ss_size = fiber.stack.bytes().size()};
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(int thread) {
  block.thread = thread;
  if (_setjmp(block.scheduler) != 0) return;
  Fiber& fiber = block.fibers[block.thread];
  if (!fiber.has_started) start(fiber);
  _longjmp(fiber.context, 1);
}

/// Up to the next barrier, or the end.
void run_warp(int warp) {
  const int first = warp * kLanes;
  const Fiber& leader = block.fibers[first];
  const auto order = static_cast<int>(block.random() % kLanes);
  for (;;) {
    for (int lane = 0; lane < kLanes; ++lane) resume(first + (lane ^ order));
    for (const Fiber& fiber : std::span(&leader, kLanes)) {
      expect(fiber.stop == leader.stop && fiber.operation == leader.operation,
             "a warp's lanes must meet at the same operation");
    }
    if (leader.stop != Stop::kWarpOperation) return;
    leader.operation(std::span<void* const, kLanes>(&block.operands[first], kLanes));
  }
}

void run_block() {
  std::ranges::fill(block.shared->bytes(), std::byte{0xFF});
  std::array<int, kWarps> warps{};
  std::iota(warps.begin(), warps.end(), 0);
  do {
    std::ranges::shuffle(warps, block.random);
    for (const int warp : warps) run_warp(warp);
    for (int warp = 1; warp < kWarps; ++warp) {
      expect(block.fibers[warp * kLanes].stop == block.fibers[0].stop,
             "a block's warps must meet at the same barrier");
    }
    block.vote = std::exchange(block.next_vote, false);
  } while (block.fibers[0].stop != Stop::kEnd);
}

bool is_aligned(const void* chunk) { return reinterpret_cast<uintptr_t>(chunk) % kChunkBytes == 0; }

}  // namespace

void run_kernel(const Entry& entry, int blocks, int shared_bytes, const void* arguments) {
  const GuardedMemory shared(shared_bytes);
  block.entry = &entry;
  block.arguments = arguments;
  block.shared = &shared;
  block.num_blocks = blocks;
  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, block.random);
  for (const int index : order) {
    block.index = index;
    run_block();
  }
}

void expect(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s\n", rule);
  std::abort();
}

int thread_index() { return block.thread; }
int block_index() { return block.index; }
int num_blocks() { return block.num_blocks; }
void* shared_memory() { return block.shared->bytes().data(); }
void sync_block() { stop_at(Stop::kBarrier); }

bool any_thread(bool condition) {
  block.next_vote |= condition;
  stop_at(Stop::kVote);
  return block.vote;
}

void expect_shared_chunk(const void* chunk) {
  expect(block.shared->holds(chunk) && is_aligned(chunk),
         "a chunk must be aligned, and lie in shared memory");
}

void copy_async(void* target, const void* source, bool is_read) {
  expect_shared_chunk(target);
  expect(source != nullptr && is_aligned(source) && !block.shared->holds(source),
         "a copy's source must be aligned, and lie in global memory");
  std::memset(target, 0xFF, kChunkBytes);
  block.fibers[block.thread].copies.push_back({target, is_read ? source : nullptr});
}

void wait_for_copies() {
  static constexpr std::array<std::byte, kChunkBytes> kZeros{};
  std::vector<Copy>& copies = block.fibers[block.thread].copies;
  for (const auto [target, source] : copies) {
    std::memcpy(target, source != nullptr ? source : kZeros.data(), kChunkBytes);
  }
  copies.clear();
}

void meet(WarpOperation operation, void* operand) {
  block.operands[block.thread] = operand;
  stop_at(Stop::kWarpOperation, operation);
}

}  // namespace splitfuse::emulator
