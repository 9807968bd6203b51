#include "parallel/rows.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/arrays.hpp"
#include "core/tasks.hpp"
#include "splitfuse/limits.hpp"
#include "splitfuse/merge.hpp"

namespace splitfuse::detail::parallel {
namespace {

constexpr float kEmptyLse = -std::numeric_limits<float>::infinity();

int64_t row_bytes(const ConstView& view) {
  int64_t bytes = size_of(view.dtype);
  for (int axis = 1; axis < view.rank; ++axis) bytes *= view.shape[axis];
  return bytes;
}

/// Copies what lies under one index of the axes before `axis`.
void copy_block(const ConstView& from, const std::byte* source, const View& to, std::byte* target,
                int axis, int64_t element) {
  if (axis == from.rank) {
    std::memcpy(target, source, element);
  } else if (axis == from.rank - 1 && from.strides[axis] == 1 && to.strides[axis] == 1) {
    std::memcpy(target, source, from.shape[axis] * element);
  } else {
    for (int64_t index = 0; index < from.shape[axis]; ++index) {
      copy_block(from, source + index * from.strides[axis] * element, to,
                 target + index * to.strides[axis] * element, axis + 1, element);
    }
  }
}

template <class SourceOf, class TargetOf>
void copy_each(int64_t count, const ConstView& from, SourceOf source_of, const View& to,
               TargetOf target_of) {
  if (is_empty(from) || is_empty(to)) return;
  const int64_t element = size_of(from.dtype);
  run_ranges(count, row_bytes(from), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      copy_block(from, from.data + source_of(index) * from.strides[0] * element, to,
                 to.data + target_of(index) * to.strides[0] * element, 1, element);
    }
  });
}

auto row_in(std::span<const int64_t> list) {
  return [list](int64_t index) { return list.empty() ? index : list[index]; };
}

}  // namespace

void copy_array(const ConstView& from, const View& to) {
  copy_each(from.shape[0], from, row_in({}), to, row_in({}));
}

void copy_rows(const ConstView& from, std::span<const int64_t> sources, const View& to,
               std::span<const int64_t> targets) {
  copy_each(std::max(std::ssize(sources), std::ssize(targets)), from, row_in(sources), to,
            row_in(targets));
}

void zero_rows(const View& rows) {
  if (is_empty(rows)) return;
  for (int64_t row = 0; row < rows.shape[0]; ++row) {
    std::memset(rows.slice(0, row, row + 1).data, 0, row_bytes(rows));
  }
}

View reserve_rows(Buffer& buffer, int64_t num_rows, const ConstView& model, int64_t most_rows) {
  View rows;
  rows.dtype = model.dtype;
  rows.rank = model.rank;
  rows.shape = model.shape;
  rows.shape[0] = std::max(num_rows, most_rows);
  int64_t count = 1;
  for (int axis = rows.rank - 1; axis >= 0; --axis) {
    rows.strides[axis] = count;
    count = checked_product("a copy of the rows", {count, rows.shape[axis]});
  }
  buffer.reserve(count * size_of(rows.dtype));
  rows.data = buffer.data();
  rows.shape[0] = num_rows;
  return rows;
}

std::span<std::byte> bytes_of(const View& dense) {
  return {dense.data, static_cast<size_t>(dense.shape[0] * row_bytes(dense))};
}

Partial Partial::reserve(Buffer& buffer, int64_t num_rows, int64_t num_heads, int64_t dim) {
  buffer.reserve(
      checked_product("a partial result", {num_rows, num_heads, dim + 1, sizeof(float)}));
  auto* first = reinterpret_cast<float*>(buffer.data());
  return {View(first, {num_rows, num_heads, dim}),
          View(first + num_rows * num_heads * dim, {num_rows, num_heads})};
}

std::span<std::byte> Partial::bytes() const {
  return {out.data, bytes_of(out).size() + bytes_of(lse).size()};
}

void Partial::clear() const {
  auto* first = reinterpret_cast<float*>(lse.data);
  for (int64_t row = 0; row < lse.shape[0]; ++row) {
    std::fill_n(first + row * lse.strides[0], lse.shape[1], kEmptyLse);
  }
}

void Partial::clear_with_output() const {
  if (is_empty(out)) return;
  static constexpr std::array<float, limits::kMaxHeadDim> kZeros{};
  const ConstView outs(kZeros.data(), {out.shape[0], out.shape[1], out.shape[2]}, {0, 0, 1});
  const ConstView lses(&kEmptyLse, {out.shape[0], out.shape[1]}, {0, 0});
  merge({&outs, 1}, {&lses, 1}, out, lse);
}

void Partial::copy_from(const Partial& other) const {
  copy_array(other.out, out);
  copy_array(other.lse, lse);
}

Merger::Merger(int64_t most_parts) {
  outs_.reserve(most_parts);
  lses_.reserve(most_parts);
}

void Merger::add(const Partial& part) {
  outs_.emplace_back(part.out);
  lses_.emplace_back(part.lse);
}

void Merger::merge_into(const Partial& target) {
  merge(outs_, lses_, target.out, target.lse);
  outs_.clear();
  lses_.clear();
}

}  // namespace splitfuse::detail::parallel
