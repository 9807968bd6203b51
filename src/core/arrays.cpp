#include "core/arrays.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <type_traits>
#include <utility>

#include "core/arithmetic.hpp"

namespace splitfuse::detail {
namespace {

/// A view in bytes with its strides made positive, and its axes of several elements widest first.
struct Footprint {
  struct Axis {
    int64_t stride = 0;
    int64_t size = 1;
  };

  explicit Footprint(const ConstView& view)
      : first(reinterpret_cast<intptr_t>(view.data)), element(size_of(view.dtype)) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] < 2) continue;
      const int64_t stride = view.strides[axis] * element;
      first += std::min<int64_t>(0, stride * (view.shape[axis] - 1));
      axes[axis] = {std::abs(stride), view.shape[axis]};
    }
    std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
  }

  /// Bytes spanned by the axes whose stride is below `limit`.
  [[nodiscard]] int64_t span(int64_t limit = INT64_MAX) const {
    int64_t bytes = element;
    for (const Axis axis : axes) bytes += axis.stride < limit ? axis.stride * (axis.size - 1) : 0;
    return bytes;
  }

  [[nodiscard]] bool repeats_every(int64_t period) const {
    return std::ranges::all_of(
        axes, [&](Axis axis) { return axis.stride < period || axis.stride % period == 0; });
  }

  int64_t first;
  int64_t element;
  std::array<Axis, ConstView::kMaxRank> axes{};
};

/// The address of a view's first byte, and that after its last.
std::pair<intptr_t, intptr_t> extent_of(const ConstView& view) {
  const int64_t element = size_of(view.dtype);
  auto begin = reinterpret_cast<intptr_t>(view.data);
  intptr_t end = begin + element;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t reach = view.strides[axis] * element * (view.shape[axis] - 1);
    (reach < 0 ? begin : end) += reach;
  }
  return {begin, end};
}

/// Whether both repeat with this period, and take different parts of it.
bool interleave(const Footprint& a, const Footprint& b, int64_t period) {
  if (period == 0 || !a.repeats_every(period) || !b.repeats_every(period)) return false;
  const int64_t phase = ((b.first - a.first) % period + period) % period;
  return a.span(period) <= phase && phase + b.span(period) <= period;
}

bool lie_apart(Footprint a, Footprint b) {
  for (int axis = 0; axis < ConstView::kMaxRank; ++axis) {
    if (a.first + a.span() <= b.first || b.first + b.span() <= a.first) return true;
    const auto separates = [&](Footprint::Axis along) { return interleave(a, b, along.stride); };
    if (std::ranges::any_of(a.axes, separates) || std::ranges::any_of(b.axes, separates)) {
      return true;
    }
    // If both stay within one step of a common widest axis (a padded page), one step decides.
    const int64_t stride = a.axes[axis].stride;
    if (stride != b.axes[axis].stride) return false;
    a.axes[axis] = b.axes[axis] = {};
    const int64_t end = std::max(a.first + a.span(), b.first + b.span());
    if (end - std::min(a.first, b.first) > stride) return false;
  }
  return false;
}

std::string describe(std::initializer_list<int64_t> sizes) {
  std::string text;
  for (const int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return text;
}

template <class T>
float load_as(const std::byte* element) {
  return static_cast<float>(*reinterpret_cast<const T*>(element));
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const ConstView& view) {
  stream << '[';
  for (int axis = 0; axis < view.rank; ++axis)
    stream << (axis == 0 ? "" : ", ") << view.shape[axis];
  return stream << ']';
}

bool is_empty(const ConstView& view) {
  return !view || std::count(view.shape.begin(), view.shape.begin() + view.rank, 0) != 0;
}

void require_valid(std::string_view name, const ConstView& view, Device device) {
  require(view.rank != 0, "{} is required, as an array of 1 to 4 axes", name);
  require<TypeError>(view.device == device, "{} is on {}, but must be on {}", name, view.device,
                     device);
  require(view.rank > 0 && view.rank <= ConstView::kMaxRank, "{} has {} axes, but at most 4 fit",
          name, view.rank);
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t size = view.shape[axis];
    require(size >= 0 && size <= kMaxBytes, "{} has shape {}, but sizes must be from 0 to 2^56",
            name, view);
    const int64_t stride = view.strides[axis];
    require(stride >= -kMaxBytes && stride <= kMaxBytes, "{} has stride {}, beyond 2^56", name,
            stride);
    checked_product(name, {size, std::abs(stride), size_of(view.dtype)});
  }
  if (is_empty(view)) return;
  require(view.data != nullptr, "{} has shape {} but no data", name, view);
  require((reinterpret_cast<uintptr_t>(view.data) & (size_of(view.dtype) - 1)) == 0,
          "{} is not aligned to its {} elements", name, view.dtype);
}

void require_dtype(std::string_view name, const ConstView& view, DType dtype) {
  require<TypeError>(view.dtype == dtype, "{} is {}, but must be {}", name, view.dtype, dtype);
}

void require_float(std::string_view name, const ConstView& view) {
  require<TypeError>(is_float(view.dtype), "{} is {}, but must be float32, bfloat16 or float16",
                     name, view.dtype);
}

void require_shape(std::string_view name, const ConstView& view, std::string_view axes,
                   std::initializer_list<int64_t> sizes, Device device) {
  require_valid(name, view, device);
  const bool fits =
      std::equal(sizes.begin(), sizes.end(), view.shape.begin(), view.shape.begin() + view.rank,
                 [](int64_t wanted, int64_t size) { return wanted == kAnySize || wanted == size; });
  if (!fits) fail("{} has shape {}, but must be [{}] = [{}]", name, view, axes, describe(sizes));
}

void require_rows(std::string_view name, const ConstView& view) {
  if (is_empty(view) || last_size(view) == 1) return;
  require(view.strides[view.rank - 1] == 1, "{} has stride {} on its last axis, but must have 1",
          name, view.strides[view.rank - 1]);
}

void require_writable(std::string_view name, const ConstView& view) {
  if (is_empty(view)) return;
  const Footprint footprint(view);
  int64_t inner_span = footprint.element;
  for (int index = ConstView::kMaxRank - 1; index >= 0; --index) {
    const Footprint::Axis axis = footprint.axes[index];
    require(axis.size == 1 || axis.stride >= inner_span,
            "{} is written, so its strides must not make its elements overlap", name);
    inner_span += axis.stride * (axis.size - 1);
  }
}

void require_apart(std::string_view output_name, const ConstView& output,
                   std::string_view input_name, const ConstView& input) {
  if (!input || is_empty(output) || is_empty(input)) return;
  const auto [output_begin, output_end] = extent_of(output);
  const auto [input_begin, input_end] = extent_of(input);
  if (output_end <= input_begin || input_end <= output_begin) return;  // Nearly always.
  require(lie_apart(Footprint(output), Footprint(input)),
          "{} overlaps {} in memory, but must lie apart from it", output_name, input_name);
}

float load_float(const std::byte* element, DType dtype) {
  if (dtype == DType::kFloat32) return load_as<float>(element);
  return dtype == DType::kBFloat16 ? load_as<BFloat16>(element) : load_as<Float16>(element);
}

Indices::Indices(std::string_view name, const ConstView& view, std::string_view axes,
                 std::initializer_list<int64_t> sizes, Device device)
    : name_(name), view_(view) {
  require_shape(name, view, axes, sizes, device);
  require<TypeError>(view.dtype == DType::kInt32 || view.dtype == DType::kInt64,
                     "{} is {}, but must be int32 or int64", name, view.dtype);
}

bool Indices::copy_row(int64_t row, int64_t begin, int64_t end, int32_t most,
                       int32_t* target) const {
  // Without a branch, the loop takes vectors.
  const auto copy = [&]<class T>(const T* elements) {
    using Bits = std::make_unsigned_t<T>;
    const int64_t step = view_.strides[1];
    elements += row * view_.strides[0];
    Bits signs = 0;
    for (int64_t column = begin; column < end; ++column) {
      const Bits element = elements[column * step];
      signs |= element | (static_cast<Bits>(most) - element);
      *target++ = static_cast<int32_t>(element);
    }
    return static_cast<T>(signs) >= 0;
  };
  return view_.dtype == DType::kInt32 ? copy(reinterpret_cast<const int32_t*>(view_.data))
                                      : copy(reinterpret_cast<const int64_t*>(view_.data));
}

}  // namespace splitfuse::detail
