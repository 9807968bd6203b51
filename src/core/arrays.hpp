#pragma once

// Checks on the views that callers hand in, and access to the ones that passed.

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "core/require.hpp"
#include "splitfuse/view.hpp"

namespace splitfuse::detail {

/// Stands for any size in `require_shape`.
inline constexpr int64_t kAnySize = -1;

inline bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

inline int64_t last_size(const ConstView& view) { return view ? view.shape[view.rank - 1] : 0; }

/// In bytes. An axis of size 1 is broadcast.
inline int64_t stride_of(const ConstView& view, int axis) {
  return view.shape[axis] == 1 ? 0 : view.strides[axis] * size_of(view.dtype);
}

/// The start of the row at these indices of the first axes.
template <class Byte>
Byte* row_of(const BasicView<Byte>& view, int64_t first, int64_t second = 0, int64_t third = 0) {
  const int64_t offset =
      first * view.strides[0] + second * view.strides[1] + third * view.strides[2];
  return view.data + offset * size_of(view.dtype);
}

/// Whether the view is absent or has no elements.
bool is_empty(const ConstView& view);

/// The view is given, its sizes are sound, its offsets fit 64 bits and its data is aligned. It lies
/// on `device`, so code that knows of no devices refuses their memory.
void require_valid(std::string_view name, const ConstView& view, Device device = {});
void require_dtype(std::string_view name, const ConstView& view, DType dtype);
void require_float(std::string_view name, const ConstView& view);
/// `require_valid`, and these sizes. `axes` names them for the message: "tokens, heads, dim".
void require_shape(std::string_view name, const ConstView& view, std::string_view axes,
                   std::initializer_list<int64_t> sizes, Device device = {});
/// The last axis is contiguous.
void require_rows(std::string_view name, const ConstView& view);
/// No two elements share an address, as they do in a broadcast array.
void require_writable(std::string_view name, const ConstView& view);
/// `output` shares no element with `input`. Interleaved slices of one buffer pass.
void require_apart(std::string_view output_name, const ConstView& output,
                   std::string_view input_name, const ConstView& input);

/// One element of any float type.
float load_float(const std::byte* element, DType dtype);

/// An int32 or int64 array of one or two axes. Only one on the CPU may be read.
class Indices {
 public:
  Indices() = default;
  Indices(std::string_view name, const ConstView& view, std::string_view axes,
          std::initializer_list<int64_t> sizes, Device device = {});

  explicit operator bool() const { return static_cast<bool>(view_); }
  [[nodiscard]] const ConstView& view() const { return view_; }
  [[nodiscard]] int64_t size(int axis = 0) const { return view_.shape[axis]; }

  int64_t operator[](int64_t index) const { return load(index * view_.strides[0]); }
  [[nodiscard]] int64_t at(int64_t row, int64_t column) const {
    return load(row * view_.strides[0] + column * view_.strides[1]);
  }

  /// Copies the columns [begin, end) of a row, and says whether all lie in [0, most].
  [[nodiscard]] bool copy_row(int64_t row, int64_t begin, int64_t end, int32_t most,
                              int32_t* target) const;

  /// An element that must lie in [least, most]. It is read once, so the value is the checked one.
  [[nodiscard]] int64_t checked(int64_t index, int64_t least, int64_t most) const {
    const int64_t value = (*this)[index];
    require(least <= value && value <= most, "{}[{}] is {}, but must be from {} to {}", name_,
            index, value, least, most);
    return value;
  }

 private:
  [[nodiscard]] int64_t load(int64_t offset) const {
    return view_.dtype == DType::kInt32 ? reinterpret_cast<const int32_t*>(view_.data)[offset]
                                        : reinterpret_cast<const int64_t*>(view_.data)[offset];
  }

  std::string_view name_;
  ConstView view_;
};

}  // namespace splitfuse::detail
