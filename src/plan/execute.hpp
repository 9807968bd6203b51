#pragma once

#include <cstdint>

#include "core/buffer.hpp"
#include "kernel/call.hpp"
#include "kernel/scratch.hpp"
#include "plan/schedule.hpp"

namespace splitfuse {

/// Runs schedules on the threads, and owns the memory that this takes.
class Executor {
 public:
  Executor(const CacheGeometry& geometry, int64_t num_q_heads);

  /// For schedules with up to this many slots, at today's thread count.
  void reserve(int64_t num_slots);

  /// The work items, then the merges, then the padding rows of `out`.
  void run(const Schedule& schedule, Call call, const ConstView& out);

 private:
  void reserve(int64_t num_slots, const ScratchLayout& layout, int num_workers);

  CacheGeometry geometry_;
  int64_t num_q_heads_;
  Buffer scratch_;
  Buffer partials_;
};

}  // namespace splitfuse
