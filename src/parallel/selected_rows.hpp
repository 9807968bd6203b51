#pragma once

// `selected` as a rank has it: [rows, kv_heads or 1, count], with positions over all shards.

#include <cstdint>

#include "parallel/interval.hpp"
#include "parallel/step_layout.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail::parallel {

/// Each entry of a token's row is -1, or begins within its request's page table.
void check_selected_rows(const StepLayout& layout, const ConstView& selected, int64_t block);

/// Copies entries to the dense int32 `shifted`, counting from the block of the first of `keys`.
/// Those of other keys become -1.
void shift_selected(const ConstView& selected, int64_t block, Interval keys, const View& shifted);

}  // namespace splitfuse::detail::parallel
