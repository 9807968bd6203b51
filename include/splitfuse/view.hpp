#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <type_traits>

#include "splitfuse/device.hpp"
#include "splitfuse/dtype.hpp"
#include "splitfuse/error.hpp"

namespace splitfuse {

/// A strided array in someone else's memory, which must outlive it. Strides count elements and may
/// be zero or negative. A default view has rank 0 and stands for an argument that is not given.
template <class Byte>
struct BasicView {
  static constexpr int kMaxRank = 4;
  using Axes = std::array<int64_t, kMaxRank>;
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const void*, void*>;

  Byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device{};  ///< Where `data` lies.
  int rank = 0;
  Axes shape{};
  Axes strides{};

  BasicView() = default;

  /// Row-major, unless `steps` gives the strides.
  BasicView(Pointer first, DType type, std::initializer_list<int64_t> sizes,
            std::initializer_list<int64_t> steps = {})
      : data(static_cast<Byte*>(first)), dtype(type), rank(static_cast<int>(sizes.size())) {
    if (rank > kMaxRank || (steps.size() != 0 && steps.size() != sizes.size())) {
      throw Error("view: shape must have at most 4 axes, and strides as many as shape");
    }
    uint64_t dense_stride = 1;  // Unsigned: an absurd shape is refused where it is used.
    for (int axis = rank - 1; axis >= 0; --axis) {
      shape[axis] = sizes.begin()[axis];
      strides[axis] = steps.size() == 0 ? static_cast<int64_t>(dense_stride) : steps.begin()[axis];
      dense_stride *= static_cast<uint64_t>(shape[axis]);
    }
  }

  template <class T>
  requires Element<std::remove_const_t<T>> BasicView(T* first, std::initializer_list<int64_t> sizes,
                                                     std::initializer_list<int64_t> steps = {})
      : BasicView(first, kDTypeOf<std::remove_const_t<T>>, sizes, steps) {}

  /// A vector, array or span as one axis. A temporary container is refused: it would dangle.
  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> && Element<std::ranges::range_value_t<Range>>
  BasicView(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload): constrained
      : BasicView(std::ranges::data(range), {static_cast<int64_t>(std::ranges::size(range))}) {}

  /// A writable view converts to a read-only one.
  template <class Other>
  requires(std::is_const_v<Byte> && !std::is_const_v<Other>) BasicView(const BasicView<Other>& view)
      : data(view.data),
        dtype(view.dtype),
        device(view.device),
        rank(view.rank),
        shape(view.shape),
        strides(view.strides) {}

  explicit operator bool() const { return rank != 0; }

  /// The same array, where `data` points into the memory of a device.
  [[nodiscard]] BasicView on(Device where) const {
    BasicView view = *this;
    view.device = where;
    return view;
  }

  /// The indices [begin, end) of one axis.
  [[nodiscard]] BasicView slice(int axis, int64_t begin, int64_t end) const {
    if (axis < 0 || axis >= rank || begin < 0 || begin > end || end > shape[axis]) {
      throw Error("view: slice must lie within one of the view's axes");
    }
    BasicView part = *this;
    part.shape[axis] = end - begin;
    if (begin < end) part.data += begin * strides[axis] * size_of(dtype);
    return part;
  }
};

using View = BasicView<std::byte>;
using ConstView = BasicView<const std::byte>;

}  // namespace splitfuse
