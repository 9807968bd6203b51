#include "support/array.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <numeric>
#include <stdexcept>

namespace splitfuse::test {
namespace {

constexpr std::byte kAllBits{0xFF};

template <class T, class Byte>
auto& element(const BasicView<Byte>& view, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (index[axis] < 0 || index[axis] >= view.shape[axis]) {
      throw std::out_of_range("an index lies outside its array");
    }
    offset += index[axis] * view.strides[axis];
  }
  return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(
      view.data)[offset];
}

template <class Visit>
void for_each_index(const ConstView& view, const Visit& visit) {
  if (!view) return;
  Index ends{1, 1, 1, 1};
  std::copy_n(view.shape.begin(), view.rank, ends.begin());
  for (int64_t a = 0; a < ends[0]; ++a) {
    for (int64_t b = 0; b < ends[1]; ++b) {
      for (int64_t c = 0; c < ends[2]; ++c) {
        for (int64_t d = 0; d < ends[3]; ++d) visit(Index{a, b, c, d});
      }
    }
  }
}

}  // namespace

Array::Array(DType type, const Shape& sizes, const Shape& steps) {
  dtype = type;
  rank = static_cast<int>(sizes.size());
  int64_t count = 1;
  int64_t extent = 1;
  int64_t before_first = 0;
  for (int axis = rank - 1; axis >= 0; --axis) {
    shape[axis] = sizes[axis];
    strides[axis] = steps.empty() ? count : steps[axis];
    count *= shape[axis];
    extent += std::abs(strides[axis]) * (shape[axis] - 1);
    before_first += std::max<int64_t>(0, -strides[axis]) * (shape[axis] - 1);
  }
  if (count == 0) extent = before_first = 0;

  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t num_bytes = extent * size_of(dtype);
  const int64_t usable = (num_bytes + page - 1) / page * page;
  const int64_t length = page + usable + page;
  void* start = mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(start), [length](std::byte* all) { munmap(all, length); }};
  if (usable != 0 && mprotect(mapping_.get() + page, usable, PROT_READ | PROT_WRITE) != 0)
    throw std::bad_alloc();
  memory_ = {mapping_.get() + page + usable - num_bytes, static_cast<size_t>(num_bytes)};
  data = memory_.data() + before_first * size_of(dtype);
  reset();
}

void Array::reset() const { std::fill(memory_.begin(), memory_.end(), kAllBits); }

bool Array::gaps_untouched() const {
  std::vector<std::byte> copy = snapshot();
  const int64_t size = size_of(dtype);
  for_each_index(*this, [&](const Index& index) {
    const int64_t offset = std::inner_product(index.begin(), index.end(), strides.begin(), 0L);
    std::fill_n(copy.begin() + (data - memory_.data() + offset * size), size, kAllBits);
  });
  return std::count(copy.begin(), copy.end(), kAllBits) == std::ssize(copy);
}

double get(const ConstView& view, const Index& index) {
  switch (view.dtype) {
    case DType::kFloat32:
      return element<float>(view, index);
    case DType::kBFloat16:
      return static_cast<float>(element<BFloat16>(view, index));
    case DType::kFloat16:
      return static_cast<float>(element<Float16>(view, index));
    default:
      return static_cast<double>(get_integer(view, index));
  }
}

int64_t get_integer(const ConstView& view, const Index& index) {
  if (view.dtype == DType::kInt64) return element<int64_t>(view, index);
  if (view.dtype == DType::kInt32) return element<int32_t>(view, index);
  return element<int8_t>(view, index);
}

void set(const View& view, const Index& index, double value) {
  switch (view.dtype) {
    case DType::kFloat32:
      element<float>(view, index) = static_cast<float>(value);
      break;
    case DType::kBFloat16:
      element<BFloat16>(view, index) = BFloat16(static_cast<float>(value));
      break;
    case DType::kFloat16:
      element<Float16>(view, index) = Float16(static_cast<float>(value));
      break;
    default:
      set_integer(view, index, static_cast<int64_t>(value));
  }
}

void set_integer(const View& view, const Index& index, int64_t value) {
  if (view.dtype == DType::kInt64) {
    element<int64_t>(view, index) = value;
  } else if (view.dtype == DType::kInt32) {
    element<int32_t>(view, index) = static_cast<int32_t>(value);
  } else {
    element<int8_t>(view, index) = static_cast<int8_t>(value);
  }
}

double get_broadcast(const ConstView& view, Index index) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) index[axis] = 0;
  }
  return get(view, index);
}

Shape shape_of(const ConstView& view) {
  return {view.shape.begin(), view.shape.begin() + view.rank};
}

std::vector<double> elements(const ConstView& view) {
  std::vector<double> values;
  for_each_index(view, [&](const Index& index) { values.push_back(get(view, index)); });
  return values;
}

void fill(const View& view, const std::vector<double>& values) {
  size_t next = 0;
  for_each_index(view,
                 [&](const Index& index) { set(view, index, values[next++ % values.size()]); });
}

void fill_normal(const View& view, Random& random, double mean, double deviation) {
  for_each_index(view,
                 [&](const Index& index) { set(view, index, mean + deviation * random.normal()); });
}

Array array_of(DType dtype, const Shape& shape, const std::vector<double>& values) {
  Array array(dtype, shape);
  fill(array, values);
  return array;
}

Array normal_array(DType dtype, const Shape& shape, Random& random) {
  Array array(dtype, shape);
  fill_normal(array, random);
  return array;
}

Array indices(const std::vector<int64_t>& values, const Shape& shape) {
  Array array(DType::kInt64, shape.empty() ? Shape{std::ssize(values)} : shape);
  size_t next = 0;
  for_each_index(array, [&](const Index& index) { set_integer(array, index, values.at(next++)); });
  return array;
}

Array consecutive(const Shape& shape, int64_t first) {
  Array array(DType::kInt64, shape);
  for_each_index(array, [&](const Index& index) { set_integer(array, index, first++); });
  return array;
}

Array scattered_array(DType dtype, const Shape& shape, Random& random, bool rows) {
  std::vector<size_t> order(shape.size() - (rows ? 1 : 0));
  std::iota(order.begin(), order.end(), 0);
  random.shuffle(order);
  Shape strides(shape.size(), 1);
  int64_t span = rows ? shape.back() : 1;
  for (const size_t axis : order) {
    span += random.pick({0, 0, 1, 3});
    strides[axis] = random.one_in(4) ? -span : span;
    span *= std::max<int64_t>(1, shape[axis]);
  }
  return {dtype, shape, strides};
}

}  // namespace splitfuse::test
