#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/call.hpp"
#include "backend/item_queue.hpp"
#include "backend/key_list.hpp"
#include "backend/sketch_weights.hpp"
#include "core/stats.hpp"
#include "cpu/simd/cpu.hpp"

namespace splitfuse::detail {

/// One token's output of the convolution: channel by channel, a sum of products of rows.
struct ConvolutionRow {
  struct Term {
    const std::byte* input;
    const std::byte* weight;
  };

  std::span<const Term> terms;
  const std::byte* residual;  ///< May be null.
  std::byte* out;
  int64_t channels;
  DType dtype;
  DType weight_dtype;
};

struct IndexerRoutines;

/// The code that is compiled once per target. None of it throws or allocates.
struct Routines {
  std::string_view isa;
  int (*preference)(const Cpu& cpu);  ///< `TargetBase` explains all three.
  const char* (*enable)();
  bool was_only_emulated;

  /// Of one thread, for items of up to `num_rows` rows.
  int64_t (*workspace_bytes)(int64_t head_dim, int64_t value_dim, int64_t num_rows);
  /// Attends one work item, into the output or its partials. The queue may be null.
  void (*attend)(const Call& call, const WorkItem& item, const KeyList& list, ItemQueue* queue,
                 int64_t num_rows, std::byte* workspace);
  /// Weighs some runs of a decode's keys on the sketch. Returns the usual error of a score.
  float (*weigh_sketch)(const Call& call, const Span& span, int32_t kv_head,
                        std::span<const KeyRange> runs, const SketchWeights& weights);
  /// Lists the columns that any row needs, as `first_key` + column. Returns their number.
  int32_t (*choose_keys)(KeyChoice& choice, int32_t first_key, int32_t* keys);
  /// The kernel that `attend` picks for a span.
  Path (*path_of)(const Call& call, const Span& span);

  /// Conversions between floats and a row of any float type or int8. Narrowing rounds to even.
  void (*widen_row)(const std::byte* source, DType dtype, int64_t dim, float* target);
  void (*narrow_row)(const float* source, int64_t dim, std::byte* target, DType dtype);
  void (*narrow_scaled_row)(const float* source, int64_t dim, float factor, float zero,
                            std::byte* target, DType dtype);
  /// sum += weight * row
  void (*add_row)(const std::byte* row, DType dtype, int64_t dim, float weight, float* sum);
  /// Divides the row by the scale that makes it fill int8, and returns that scale.
  float (*normalize_row)(float* row, int64_t dim);
  void (*enter_basis)(const RowBasis& basis, float* row, int dim);
  /// For a sum of stored rows whose weights add up to `weight`.
  void (*leave_basis)(const RowBasis& basis, float weight, float* row, int dim);

  void (*convolve_row)(const ConvolutionRow& row);

  const IndexerRoutines* indexer;
};

/// Those of the instruction set in use.
const Routines& routines();

/// The targets that such a CPU can run, fastest first.
std::vector<std::string_view> targets_for(const Cpu& cpu);

/// Whether a few small calls, which reach every kind of product, match float64. Takes milliseconds.
bool passes_self_check(const Routines& target);

}  // namespace splitfuse::detail
