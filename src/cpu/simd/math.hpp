#pragma once

#include "cpu/simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// 2^x for x up to 4, exact at 0, and NaN for NaN. The relative error is under 2e-7, or under 9e-5
/// when `Coarse`, which is for results that are rounded to bfloat16. Each step is taken for all the
/// vectors before the next: one after another, their long chains would clog the CPU's scheduler.
template <bool Coarse, int Count>
SPLITFUSE_INLINE void exp2_each(Floats (&x)[Count]) {
  // Minimax polynomials for 2^f on [0, 1], from the highest power down.
  constexpr float kCoarse[] = {0.0770675852F, 0.227644402F, 0.69511692F, 1};
  constexpr float kFine[] = {0.00186714452F, 0.00901699972F, 0.055799935F,
                             0.240164444F,   0.693151312F,   1};
  // Smaller results are 0, which keeps their products clear of slow subnormal arithmetic.
  constexpr float kLeastExponent = -100;
  const float* coefficients = Coarse ? kCoarse : kFine;
  Floats f[Count];
  Floats p[Count];
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) {
    f[index] = fraction(x[index]);
    p[index] = splat(coefficients[0]);
  }
  SPLITFUSE_UNROLL
  for (int term = 1; term <= (Coarse ? 3 : 5); ++term) {
    SPLITFUSE_UNROLL
    for (int index = 0; index < Count; ++index)
      p[index] = fma(p[index], f[index], splat(coefficients[term]));
  }
  SPLITFUSE_UNROLL
  for (int index = 0; index < Count; ++index) {
    x[index] = scale_by_whole_part(p[index], x[index], kLeastExponent);
  }
}

SPLITFUSE_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_each<false>(one);
  return one[0];
}

/// log2(2^a + 2^b), within 2e-5, for a finite `a`.
SPLITFUSE_INLINE Floats log2_add_exp2(Floats a, Floats b) {
  // A polynomial for log2(1 + x) / x on [0, 1], from the highest power down.
  constexpr float kTerms[] = {0.0463852452F, -0.196269376F, 0.41759558F, -0.70966276F, 1.44196561F};
  const Floats x = exp2(-abs(a - b));
  Floats sum{};
  SPLITFUSE_UNROLL
  for (const float term : kTerms) sum = fma(sum, x, splat(term));
  return fma(sum, x, max(a, b));
}

/// Within a few units in the last place.
SPLITFUSE_INLINE Floats tanh(Floats x) {
  const Floats decay = exp2(abs(x) * -2.88539008F);  // e^(-2|x|)
  const Floats far = (1.0F - decay) / (1.0F + decay);
  // Near 0 that difference cancels, and the Taylor series takes over.
  const Floats square = x * x;
  Floats series = fma(splat(-1382.0F / 155925), square, splat(62.0F / 2835));
  series = fma(fma(series, square, splat(-17.0F / 315)), square, splat(2.0F / 15));
  series = fma(fma(series, square, splat(-1.0F / 3)) * square, x, x);
  return abs(x) < 0.375F ? series : (x < 0.0F ? -far : far);
}

SPLITFUSE_TARGET_END
