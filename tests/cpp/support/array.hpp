#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "splitfuse/view.hpp"
#include "support/random.hpp"

namespace splitfuse::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

using Shape = std::vector<int64_t>;
using Index = View::Axes;

/// A view that owns its memory, which ends at a guard page, so that reading past it crashes in
/// every build. It starts with all bits set: NaN in each float type, and -1. Copies share it.
class Array : public View {
 public:
  Array() = default;
  /// Row-major, unless `steps` gives the strides.
  Array(DType type, const Shape& sizes, const Shape& steps = {});

  /// All of the memory, with the gaps between the elements.
  [[nodiscard]] std::span<std::byte> memory() const { return memory_; }
  [[nodiscard]] std::vector<std::byte> snapshot() const { return {memory_.begin(), memory_.end()}; }
  /// Sets all bits again.
  void reset() const;
  /// Whether the gaps between the elements still have all bits set.
  [[nodiscard]] bool gaps_untouched() const;

 private:
  std::shared_ptr<std::byte> mapping_;
  std::span<std::byte> memory_;
};

/// An element of any type. These throw std::out_of_range for an index outside the shape.
double get(const ConstView& view, const Index& index);
int64_t get_integer(const ConstView& view, const Index& index);
void set(const View& view, const Index& index, double value);
void set_integer(const View& view, const Index& index, int64_t value);
/// `get`, where axes of size 1 repeat.
double get_broadcast(const ConstView& view, Index index);

Shape shape_of(const ConstView& view);
/// The elements in row-major order.
std::vector<double> elements(const ConstView& view);
/// Sets the elements in row-major order, starting `values` again whenever they run out.
void fill(const View& view, const std::vector<double>& values);
void fill_normal(const View& view, Random& random, double mean = 0, double deviation = 1);

Array array_of(DType dtype, const Shape& shape, const std::vector<double>& values);
Array normal_array(DType dtype, const Shape& shape, Random& random);
/// int64, with one axis unless `shape` gives more.
Array indices(const std::vector<int64_t>& values, const Shape& shape = {});
/// first, first + 1, ..., as int64.
Array consecutive(const Shape& shape, int64_t first = 0);
/// Axes in a random order, with gaps, some reversed. `rows` keeps the last one contiguous.
Array scattered_array(DType dtype, const Shape& shape, Random& random, bool rows = true);

}  // namespace splitfuse::test
