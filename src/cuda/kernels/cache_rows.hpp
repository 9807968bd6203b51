#pragma once

// Writing, reading and copying the rows of a cache. Indices out of range are skipped.

#include "cuda/kernels/numbers.hpp"

namespace splitfuse::detail::cuda {

SPLITFUSE_DEVICE int64_t index_at(const IndexList& list, int64_t position) {
  if (list.on_device == nullptr) return list.from_host[position];
  const std::byte* entry = list.on_device + position * list.stride;
  return list.dtype == DType::kInt32 ? *reinterpret_cast<const int32_t*>(entry)
                                     : *reinterpret_cast<const int64_t*>(entry);
}

SPLITFUSE_DEVICE std::byte* slot_at(const CachePages& cache, const Rows& rows, int64_t slot,
                                    int64_t head) {
  return row_at(rows, slot / cache.page_size, slot % cache.page_size, head);
}

/// Calls move(the caller's row, its type, the cache's row or null, channel) for every number.
/// A block takes a token, and a warp a head.
template <class Move>
SPLITFUSE_DEVICE void for_each_number(const TransferArguments& call, const Move& move) {
  const CachePages& cache = call.cache;
  for (int64_t token = block_index(); token < call.num_tokens; token += num_blocks()) {
    const int64_t slot = index_at(call.slots, token);
    const bool is_slot = slot >= 0 && slot < cache.num_slots;
    const auto move_side = [&](const Rows& given, const Rows& stored) {
      for (int head = warp_index(); head < cache.num_kv_heads; head += kWarps) {
        std::byte* row = is_slot ? slot_at(cache, stored, slot, head) : nullptr;
        for (int channel = lane_index(); channel < cache.dim; channel += kLanes) {
          move(row_at(given, 0, token, head), given.dtype, row, channel);
        }
      }
    };
    if (call.k.data != nullptr) move_side(call.k, cache.keys);
    if (call.v.data != nullptr) move_side(call.v, cache.values);
  }
}

struct WriteRows {
  using Arguments = TransferArguments;

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    for_each_number(call, [&](std::byte* given, DType dtype, std::byte* stored, int channel) {
      if (stored == nullptr) return;
      store_number(stored, call.cache.keys.dtype, channel, load_number(given, dtype, channel));
    });
  }
};

struct ReadRows {
  using Arguments = TransferArguments;

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    for_each_number(call, [&](std::byte* given, DType dtype, std::byte* stored, int channel) {
      store_number(given, dtype, channel,
                   stored == nullptr ? 0 : load_number(stored, call.cache.keys.dtype, channel));
    });
  }
};

/// A thread takes the same chunk of every run, so the pairs keep their order.
struct CopyRuns {
  using Arguments = CopyArguments;

  static SPLITFUSE_DEVICE void run(const Arguments& call) {
    const CachePages& cache = call.cache;
    const int64_t num_runs = cache.num_slots / call.length;
    const int chunks = cache.dim / kChunkNumbers;
    const int64_t count = call.length * cache.num_kv_heads * chunks;
    for (int64_t number = int64_t{block_index()} * kThreads + thread_index(); number < count;
         number += int64_t{num_blocks()} * kThreads) {
      const int64_t row = number / chunks;
      const auto chunk_of = [&](const Rows& rows, int64_t run) {
        const int64_t slot = run * call.length + row % call.length;
        return reinterpret_cast<Chunk*>(slot_at(cache, rows, slot, row / call.length)) +
               number % chunks;
      };
      for (int64_t pair = 0; pair < call.num_pairs; ++pair) {
        const int64_t source = index_at(call.sources, pair);
        const int64_t target = index_at(call.targets, pair);
        if (source < 0 || source >= num_runs || target < 0 || target >= num_runs) continue;
        *chunk_of(cache.keys, target) = *chunk_of(cache.keys, source);
        *chunk_of(cache.values, target) = *chunk_of(cache.values, source);
      }
    }
  }
};

}  // namespace splitfuse::detail::cuda
