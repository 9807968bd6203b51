#pragma once

// Queues the writes, reads and copies of a cache, as `Backend` describes them.

#include "backend/backend.hpp"
#include "cuda/queue.hpp"

namespace splitfuse::detail::cuda {

void write_rows(const Queue& queue, const CacheStorage& cache, const Indices& slots,
                const ConstView& k, const ConstView& v);
void read_rows(const Queue& queue, const CacheStorage& cache, const Indices& slots, const View& k,
               const View& v);
void copy_runs(const Queue& queue, const CacheStorage& cache, const Indices& sources,
               const Indices& targets, int64_t length);

}  // namespace splitfuse::detail::cuda
