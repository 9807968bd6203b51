#pragma once

#include "simd/simd.hpp"

SPLITFUSE_TARGET_BEGIN

/// 2^x for x <= 0, exact at 0, and NaN for NaN. The relative error is under 2e-7, or under 9e-5
/// when `Coarse`, which is for results that are rounded to bfloat16.
template <bool Coarse = false>
SPLITFUSE_INLINE Floats exp2(Floats x) {
  // Smaller weights are 0, which keeps their products clear of slow subnormal arithmetic.
  constexpr float kLeastExponent = -100;
  const Floats f = fraction(x);
  Floats p;  // Minimax polynomials for 2^f on [0, 1].
  if constexpr (Coarse) {
    p = fma(fma(splat(0.0770675852F), f, splat(0.227644402F)), f, splat(0.69511692F));
  } else {
    p = fma(fma(splat(0.00186714452F), f, splat(0.00901699972F)), f, splat(0.055799935F));
    p = fma(fma(p, f, splat(0.240164444F)), f, splat(0.693151312F));
  }
  return scale_by_whole_part(fma(p, f, splat(1.0F)), x, kLeastExponent);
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
