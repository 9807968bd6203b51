#pragma once

#include <array>

#include "arrays.hpp"
#include "splitfuse/batch.hpp"

namespace splitfuse::python {

/// Python's `Batch`. It keeps the caller's arrays and not their addresses, so it follows whatever
/// is done to them in place.
struct PyBatch {
  nb::object q_lens = nb::none();
  nb::object kv_lens = nb::none();
  nb::object page_table = nb::none();
  nb::object q_starts = nb::none();
  nb::object kv_offsets = nb::none();
  nb::object parents = nb::none();
  Shard shard{};
  mutable std::array<CheckedTensor, 3> checked{};  ///< The first three, which most batches have.

  /// The arrays as they are now. Needs the GIL, and is good for one call.
  [[nodiscard]] Batch view() const;
};

}  // namespace splitfuse::python
