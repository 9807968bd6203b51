#pragma once

// The library's side of a cache. The checks throw what the call would, and write nothing.

#include "backend/backend.hpp"

namespace splitfuse::detail {

/// Refuses a cache that is not on the CPU.
const CacheStorage& storage_of(const KVCache& cache);
const CacheStorage& storage_on_any_device(const KVCache& cache);

/// Both check their options, for a cache that has its geometry and its arrays.
void attach_scales(const WrapOptions& options, CacheStorage& cache);
void attach_basis(const WrapOptions& options, CacheStorage& cache);

/// Refuses an output that lies in the cache.
void require_apart(std::string_view name, const ConstView& output, const CacheStorage& cache);
/// Every number that a write or a copy stores must have a place of its own.
void check_writable(const CacheStorage& cache);
/// All of `KVCache::write` but for its slots.
void check_write(const CacheStorage& cache, const ConstView& k, const ConstView& v,
                 const ConstView& k_rope = {});

}  // namespace splitfuse::detail
