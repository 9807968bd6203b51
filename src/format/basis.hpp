#pragma once

#include <cstdint>

namespace splitfuse::detail {

/// A cache may store H(k - center) for a key k and Hv for a value v, with a fixed orthogonal H.
/// Both keep a few large channels from using up the levels of a small format.
struct Basis {
  bool rotates = false;
  const float* center = nullptr;  ///< [heads, head_dim], or null.
  int32_t head_dim = 0;
  /// The first channels of a key that are also its value, or 0. They rotate among themselves.
  int32_t shared_dim = 0;

  explicit operator bool() const { return rotates || center != nullptr; }
};

/// The basis as it applies to one kind of row, of one head.
struct RowBasis {
  bool rotates = false;
  const float* center = nullptr;
  int32_t split = 0;  ///< The channels on each side of it rotate among themselves.

  static RowBasis of_queries(const Basis& basis) {
    return {basis.rotates, nullptr, basis.shared_dim};
  }
  static RowBasis of_keys(const Basis& basis, int64_t head) {
    const float* center = basis.center == nullptr ? nullptr : basis.center + head * basis.head_dim;
    return {basis.rotates, center, basis.shared_dim};
  }
  static RowBasis of_values(const Basis& basis, int64_t head) {
    return {basis.rotates, basis.shared_dim == 0 ? nullptr : of_keys(basis, head).center};
  }

  explicit operator bool() const { return rotates || center != nullptr; }
};

}  // namespace splitfuse::detail
