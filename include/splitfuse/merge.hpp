#pragma once

#include <span>

#include "splitfuse/view.hpp"

namespace splitfuse {

/// Joins partial results over disjoint keys into the result over all of them.
///
/// `outs` are float arrays of one shape [..., dim], with one to three leading axes, and `lses` are
/// float32 [...]. A part whose LSE is -inf is empty, and its output is never read. `out` has any
/// float type; `lse` may be left out. They may be one of the parts.
void merge(std::span<const ConstView> outs, std::span<const ConstView> lses, const View& out,
           const View& lse = {});

}  // namespace splitfuse
