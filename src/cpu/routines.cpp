// Compiled once per target.

#include "cpu/routines.hpp"

#include "cpu/attention/attention.hpp"
#include "cpu/convolve_row.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/kernels/sketch_choice.hpp"

SPLITFUSE_TARGET_BEGIN

int64_t workspace_bytes(int64_t head_dim, int64_t value_dim, int64_t num_rows) {
  return Workspace(head_dim, value_dim, num_rows, Kernels::scratch_words).num_bytes;
}

void attend(const Call& call, const WorkItem& item, const KeyList& list, ItemQueue* queue,
            int64_t num_rows, std::byte* workspace) {
  const Workspace work(call.head_dim, call.value_dim, num_rows, Kernels::scratch_words, workspace);
  const Span& span = call.spans[item.span];
  Kernels::with(call, span, [&](auto kernel) {
    Attention<typename decltype(kernel)::type>(call, item, list, work, call.rows_of(span))
        .run(queue);
  });
}

Path path_of(const Call& call, const Span& span) {
  Path path;
  Kernels::with(call, span, [&](auto kernel) { path.kernel = decltype(kernel)::type::kName; });
  const auto is_strided = [](const TokenInput& array) {
    return array.dim > 1 && array.element_stride != size_of(array.dtype);
  };
  if (is_strided(call.mask) || is_strided(call.bias)) {
    path.slow_reason = "the last axis of the mask or the bias is not contiguous";
  } else if (call.value_dim % kLanes != 0 && call.rows_of(span) < kLanes) {
    path.slow_reason = "value_dim is not a whole number of vectors, so few rows are padded to many";
  } else if (call.products == Products::kInt8 && !Target::kByteDot &&
             call.rows_of(span) >= kLeastInt8Rows) {
    path.slow_reason = "products is int8, but this instruction set has no faster 8-bit products";
  } else if (std::string_view(SPLITFUSE_TARGET_NAME) == "portable") {
    path.slow_reason = "the portable code is in use, not that for this CPU's vectors";
  }
  return path;
}

extern const IndexerRoutines kIndexerRoutines;
extern const Routines kRoutines;
constinit const Routines kRoutines{SPLITFUSE_TARGET_NAME,
                                   Target::preference,
                                   Target::enable,
                                   Target::kWasOnlyEmulated,
                                   workspace_bytes,
                                   attend,
                                   weigh_sketch,
                                   choose_keys,
                                   path_of,
                                   widen_row,
                                   narrow_row,
                                   narrow_scaled_row,
                                   add_row,
                                   normalize_row,
                                   enter_basis,
                                   leave_basis,
                                   convolve_row,
                                   &kIndexerRoutines};

SPLITFUSE_TARGET_END
