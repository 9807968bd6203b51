#include "cuda/cache_rows.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "core/arithmetic.hpp"
#include "cuda/rows.hpp"

namespace splitfuse::detail::cuda {
namespace {

bool is_on_host(const Indices& indices) { return indices.view().device.is_cpu(); }

CachePages pages_of(const CacheStorage& cache) {
  return {.keys = rows_of(cache.arrays.keys),
          .values = rows_of(cache.arrays.values),
          .num_slots = num_slots_of(cache),
          .page_size = cache.geometry.page_size,
          .num_kv_heads = static_cast<int32_t>(cache.geometry.num_kv_heads),
          .dim = static_cast<int32_t>(cache.geometry.head_dim)};
}

IndexList list_of(const Indices& indices, int64_t begin, int64_t end) {
  const ConstView part = indices.view().slice(0, begin, end);
  if (!is_on_host(indices)) return {part.data, part.dtype, stride_of(part, 0)};
  IndexList list;
  for (int64_t at = begin; at < end; ++at) list.from_host[at - begin] = indices[at];
  return list;
}

/// Calls launch(begin, end) in order, for as many of the indices as one launch can carry.
template <class Launch>
void for_each_launch(const Queue& queue, std::string_view name, int64_t count, bool from_host,
                     const Launch& launch) {
  require(!from_host || !queue.is_capturing(),
          "{} on the CPU would be frozen into the CUDA graph: put them on the GPU", name);
  const int64_t step = from_host ? IndexList::kMaxFromHost : count;
  for (int64_t begin = 0; begin < count; begin += step)
    launch(begin, std::min(begin + step, count));
}

/// Of tokens with the same slot, the last stays. Between launches the stream sees to that.
void skip_overwritten(std::span<int64_t> slots) {
  std::array<std::pair<int64_t, size_t>, IndexList::kMaxFromHost> sorted;
  for (size_t token = 0; token < slots.size(); ++token) sorted[token] = {slots[token], token};
  std::sort(sorted.begin(), sorted.begin() + std::ssize(slots));
  for (size_t next = 1; next < slots.size(); ++next) {
    if (sorted[next - 1].first == sorted[next].first) slots[sorted[next - 1].second] = -1;
  }
}

TransferArguments transfer_of(const CacheStorage& cache, const Indices& slots, const ConstView& k,
                              const ConstView& v, int64_t begin, int64_t end) {
  const auto tokens_of = [&](const ConstView& view) {
    return view ? rows_of(view.slice(0, begin, end), 2) : Rows();
  };
  return {pages_of(cache), tokens_of(k), tokens_of(v), end - begin, list_of(slots, begin, end)};
}

}  // namespace

void write_rows(const Queue& queue, const CacheStorage& cache, const Indices& slots,
                const ConstView& k, const ConstView& v) {
  for_each_launch(queue, "slots", slots.size(), is_on_host(slots), [&](int64_t begin, int64_t end) {
    TransferArguments arguments = transfer_of(cache, slots, k, v, begin, end);
    if (is_on_host(slots)) skip_overwritten(std::span(arguments.slots.from_host, end - begin));
    queue.launch(write_kernel(), end - begin, arguments);
  });
}

void read_rows(const Queue& queue, const CacheStorage& cache, const Indices& slots, const View& k,
               const View& v) {
  for_each_launch(queue, "slots", slots.size(), is_on_host(slots), [&](int64_t begin, int64_t end) {
    queue.launch(read_kernel(), end - begin, transfer_of(cache, slots, k, v, begin, end));
  });
}

void copy_runs(const Queue& queue, const CacheStorage& cache, const Indices& sources,
               const Indices& targets, int64_t length) {
  const int64_t chunks =
      length * cache.geometry.num_kv_heads * cache.arrays.keys.row_bytes / kChunkBytes;
  for_each_launch(queue, "sources and targets", sources.size(),
                  is_on_host(sources) || is_on_host(targets), [&](int64_t begin, int64_t end) {
                    queue.launch(copy_kernel(), ceil_div(chunks, kThreads),
                                 {pages_of(cache), length, end - begin,
                                  list_of(sources, begin, end), list_of(targets, begin, end)});
                  });
}

}  // namespace splitfuse::detail::cuda
