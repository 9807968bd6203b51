#pragma once

#include "cpu/codecs/rows.hpp"
#include "cpu/routines.hpp"

SPLITFUSE_TARGET_BEGIN

/// Gives `Vectors` vectors of the output, from `channel` on. With a `dim`, the row may end early.
template <int Vectors, class Input, class Weight, class... Dim>
SPLITFUSE_INLINE void convolve_channels(const ConvolutionRow& row, Input input, Weight weight,
                                        int64_t channel, Dim... dim) {
  Floats sums[Vectors] = {};
  for (const ConvolutionRow::Term& term : row.terms) {
    SPLITFUSE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      const int64_t at = channel + vector * kLanes;
      sums[vector] =
          fma(input(term.input, at, dim...), weight(term.weight, at, dim...), sums[vector]);
    }
  }
  auto* out = reinterpret_cast<typename Input::Element*>(row.out);
  SPLITFUSE_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    const int64_t at = channel + vector * kLanes;
    if (row.residual != nullptr) sums[vector] += input(row.residual, at, dim...);
    narrow(out + at, sums[vector], (dim - at)...);
  }
}

/// Takes the row by value, so that the compiler need not read it again after each store.
template <class Input, class Weight>
void convolve_row_as(const ConvolutionRow row, Input input, Weight weight) {
  constexpr int kVectors = 4;
  int64_t channel = 0;
  for (; channel + kVectors * kLanes <= row.channels; channel += kVectors * kLanes) {
    convolve_channels<kVectors>(row, input, weight, channel);
  }
  for (; channel < row.channels; channel += kLanes) {
    convolve_channels<1>(row, input, weight, channel, row.channels);
  }
}

inline void convolve_row(const ConvolutionRow& row) {
  with_float_decoder(row.dtype, [&](auto input) {
    with_float_decoder(row.weight_dtype, [&](auto weight) { convolve_row_as(row, input, weight); });
  });
}

SPLITFUSE_TARGET_END
