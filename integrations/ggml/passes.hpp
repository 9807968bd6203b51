#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "requests.hpp"
#include "visible_columns.hpp"

namespace splitfuse::ggml {

/// One batch for splitfuse, over one or all of a node's slices.
struct Pass {
  /// No two have the same, so a plan can tell whether it holds this pass.
  uint64_t id = 0;
  int64_t first_slice = 0;
  int64_t num_slices = 1;
  /// Counted from the first cell of `first_slice`.
  int64_t num_cells = 0;

  std::vector<int64_t> q_lens;
  std::vector<int64_t> kv_lens;
  std::vector<int64_t> q_starts;
  std::vector<int64_t> kv_offsets;
  std::vector<int32_t> causal;
  std::optional<int64_t> window;

  /// Left out if each request's cells are consecutive.
  std::optional<int64_t> page_size;
  /// One table row for all the requests: `kv_offsets` says where each begins.
  std::vector<int32_t> pages;

  /// Where positions cannot say it all: the columns of the mask that are added to the scores.
  std::optional<ColumnRange> bias_columns;
  /// Empty, unless some keys only fill a gap. [requests, longest kv_len]: 0 for those.
  std::vector<uint8_t> is_key;
};

/// Reads the mask and `kv_rows`. `slice_pitch` is that of `Node`.
std::vector<Pass> make_passes(const Masking& masking, std::optional<int64_t> slice_pitch);

/// A pass without queries, which has all else that a node's passes may have. It reads no tensor's
/// data, so it can be checked before the graph runs.
Pass empty_pass(const Masking& masking);

}  // namespace splitfuse::ggml
