#pragma once

// All that the host and the kernels share: plain data, and the constants that shape the work.
//
// For each KV head, a request's rows are its tokens times the query heads of the group, token by
// token. An item is some of those rows and a range of keys. A block takes it for one KV head.

#include <cstddef>
#include <cstdint>

#include "splitfuse/dtype.hpp"

namespace splitfuse::detail::cuda {

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;  ///< Of every block of every kernel.
/// Rows are copied in chunks of this size, so they must be aligned to it.
inline constexpr int kChunkBytes = 16;
/// The most shared memory that a block may have on sm_86 and sm_89, which have the least.
inline constexpr int kMaxSharedBytes = 99 << 10;

enum Shape : uint8_t {
  kDecode,   ///< The warps share 16 rows, and divide each tile's keys.
  kPrefill,  ///< Each warp has 16 rows of its own.
};
inline constexpr int kNumShapes = 2;
inline constexpr int kWarpRows = 16;
template <Shape kShape>
inline constexpr int kItemRows = kShape == kDecode ? kWarpRows : kWarps* kWarpRows;

/// Contiguous rows of numbers, along up to three axes. Strides count bytes.
struct Rows {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t strides[3]{};
};

struct Keys {
  int32_t lo = 0;
  int32_t hi = 0;
};

struct Token {
  Keys visible;
  int32_t position = 0;
};

/// A request's place in the batch, and among the partial results if its keys are split.
struct RequestPlace {
  int32_t number = 0;
  int32_t first_token = 0;
  int32_t num_splits = 1;
  int64_t first_partial = 0;
};

struct Item {
  RequestPlace request;
  int32_t first_index = 0;   ///< Of its first row's token, within the request.
  int32_t first_member = 0;  ///< Of its first row's head, within the group.
  int32_t num_rows = 0;
  int32_t split = 0;
  Keys keys{};
  Keys seen_by_all{};  ///< Of its rows.
  /// Key keys.lo + j lies in row (first_slot + j) % page_size of the page
  /// pages[first_page + (first_slot + j) / page_size].
  int64_t first_page = 0;
  uint32_t first_slot = 0;
};

/// A token whose partial results are merged after the items have run.
struct SplitToken {
  RequestPlace request;
  int32_t index = 0;
};

/// All that changes from step to step. It lies in device memory, where a replayed graph finds it.
struct Step {
  int32_t num_requests = 0;
  int32_t num_tokens = 0;
  int32_t max_q_len = 0;
  int32_t num_split_tokens = 0;
  int64_t num_items[kNumShapes]{};
  const Item* items[kNumShapes]{};  ///< The costliest first.
  const SplitToken* split_tokens = nullptr;
  const Token* tokens = nullptr;
  const int32_t* q_lens = nullptr;
  const int32_t* pages = nullptr;
};

/// A partial result is a row of weighted sums, and then its weight: a largest score and a sum.
inline constexpr int kWeightFloats = 2;

struct AttentionArguments {
  const Step* step = nullptr;
  float* partials = nullptr;
  int32_t num_kv_heads = 0;
  int32_t group = 0;
  int32_t dim = 0;
  uint32_t page_size = 0;
  int32_t num_sinks = 0;
  float scale = 1;
  float softcap = 0;  ///< 0 for none.
  /// The token axes of `q`. Packed, they are [1, tokens].
  bool by_request = false;
  int32_t request_axis = 0;
  int32_t token_axis = 0;

  Rows q, out, lse;                ///< [requests, tokens, q_heads]
  Rows keys, values;               ///< [pages, rows, kv_heads]
  Rows sink_keys, sink_values;     ///< [1, sinks, kv_heads]
  Rows alibi_slopes, sink_logits;  ///< [1, 1, q_heads]
};

/// Slots or pages. Those of the host travel with the launch, a few at a time, and so need neither
/// device memory nor a wait.
struct IndexList {
  static constexpr int kMaxFromHost = 224;

  const std::byte* on_device = nullptr;
  DType dtype = DType::kInt64;
  int64_t stride = 0;
  int64_t from_host[kMaxFromHost]{};
};

struct CachePages {
  Rows keys, values;  ///< [pages, rows, kv_heads]
  int64_t num_slots = 0;
  int64_t page_size = 0;
  int32_t num_kv_heads = 0;
  int32_t dim = 0;
};

/// Of a write or a read.
struct TransferArguments {
  CachePages cache;
  Rows k, v;  ///< [1, tokens, kv_heads]. A read may lack either.
  int64_t num_tokens = 0;
  IndexList slots;
};

struct CopyArguments {
  CachePages cache;
  int64_t length = 0;  ///< Slots to a run.
  int64_t num_pairs = 0;
  IndexList sources, targets;
};

struct MergeArguments {
  static constexpr int kMaxParts = 32;

  int64_t shape[3]{};
  int32_t dim = 0;
  int32_t num_parts = 0;
  Rows out, lse;
  Rows outs[kMaxParts]{}, lses[kMaxParts]{};
};

}  // namespace splitfuse::detail::cuda
