#pragma once

// All that the bindings know about NumPy and PyTorch. Neither is linked, and PyTorch is never
// imported: it is only used once the caller has.

#include <cstdint>
#include <optional>
#include <span>

#include "common.hpp"
#include "splitfuse/cuda.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::python {

enum class Framework : uint8_t { kNumPy, kTorch };

bool is_torch_loaded();

/// Nothing if the object is no array.
std::optional<Framework> framework_of(nb::handle object);

struct Memory {
  View view;  ///< Of rank 0 for an array without axes.
  bool writable = false;
};

/// Where an array's elements lie. Refuses arrays whose bytes do not say what their values are.
Memory memory_of(const char* name, nb::handle array, Framework framework);

/// A new, uninitialised, row-major array.
nb::object allocate(Framework framework, DType dtype, std::span<const int64_t> shape,
                    Device device = {});

/// The same, sooner, with the type and shape of a plain row-major tensor. Null for any other array.
nb::object allocate_like(nb::handle array, const ConstView& view);

/// `memory_of` for what either has just returned, which needs few of its checks.
Memory memory_of_new(nb::handle array, Framework framework, DType dtype,
                     std::span<const int64_t> shape, Device device);

/// A name, or a dtype of either framework.
DType to_dtype(const char* name, nb::handle dtype);

/// A name or a `torch.device`. Without an index, "cuda" is PyTorch's current GPU.
Device to_device(nb::handle device);

/// Until the end of the scope, work on a GPU goes to PyTorch's current stream there. Make it with
/// the GIL held.
class OnCurrentStream {
 public:
  explicit OnCurrentStream(Device device);

 private:
  std::optional<ScopedStream> scope_;
};

/// Holds on to an array's memory between calls, which a reference to the array does not: a tensor
/// can drop its storage, and both kinds can be resized in place.
class Anchor {
 public:
  Anchor(const char* name, nb::handle array, Framework framework);

  /// NumPy refuses to move anchored memory. PyTorch cannot be stopped, so call this before each
  /// use.
  void require_in_place() const;
  /// Tells PyTorch that the memory changes.
  void mark_written() const;

 private:
  const char* name_;
  Framework framework_;
  nb::object array_;
  nb::object owner_;
  nb::object resize_guard_;
  std::pair<uintptr_t, int64_t> extent_;
};

/// Spares a tensor that is read in every call most checks of `memory_of`.
class CheckedTensor {
 public:
  /// For an array that has just passed them. Any but a plain tensor is not kept.
  void keep(nb::handle array, const ConstView& view);
  /// That view, if neither the tensor nor its storage has changed since.
  [[nodiscard]] std::optional<ConstView> view_of(const char* name, nb::handle tensor) const;

 private:
  ConstView view_;
  nb::object storage_;
  std::pair<uintptr_t, int64_t> extent_;
};

}  // namespace splitfuse::python
