// The elementary functions of a user's message, on vectors of float32. Each is within a few roundings.
#pragma once

#include "head_math.h"

namespace jgs {
namespace {

template <class V>
JGS_INLINE V Abs(V x) {
  return BitCast<V>(BitCast<Integers<V>>(x) & INT32_MAX);
}

template <class V>
JGS_INLINE V Sqrt(V x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes<V>; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// `Exp` builds a power of two, which overflows a little before the result does.
template <class V>
JGS_INLINE V ExpOfAny(V x) {
  constexpr float kExpOf16 = 8886110.520507872f;
  const auto is_large = x > 80;
  const V reduced = is_large ? (x > 100 ? Splat<V>(84) : x - 16) : x;
  return Exp(reduced) * (is_large ? Splat<V>(kExpOf16) : Splat<V>(1));
}

template <class V>
JGS_INLINE V Expm1(V x) {
  return Abs(x) < 0.5f ? x * TaylorTail<1, 8>(x) : ExpOfAny(x) - 1;
}

template <class V>
JGS_INLINE V Tanh(V x) {
  const V below = Expm1(-2 * Abs(x));
  return (x < 0 ? below : -below) / (2 + below);
}

template <class V>
JGS_INLINE V Logistic(V x) {
  const V small = Exp(-Abs(x));
  return (x < 0 ? small : Splat<V>(1)) / (1 + small);
}

// With x = 2^n * m and m near 1, log(m) is twice the series of atanh((m - 1) / (m + 1)).
template <class V>
JGS_INLINE V Log(V x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3, kFraction = 0x007fffff;
  const Integers<V> bits = BitCast<Integers<V>>(x) - kRootOfHalf;
  const V n = __builtin_convertvector(bits >> 23, V), m = BitCast<V>((bits & kFraction) + kRootOfHalf);
  const V ratio = (m - 1) / (m + 1), square = ratio * ratio;
  const V series = 2 + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7 + square * (2.0f / 9))));
  const V result = MultiplyAdd(n, Splat<V>(0.6931471805599453f), ratio * series);
  const V special = x == 0 ? Splat<V>(-kInfinity<float>) : x < 0 ? Splat<V>(kNan<float>) : x;
  return (x > 0) & (x < kInfinity<float>) ? result : special;
}

// The last factor makes up for the rounding of 1 + x.
template <class V>
JGS_INLINE V Log1p(V x) {
  const V sum = 1 + x;
  return (sum == 1) | (sum == kInfinity<float>) ? x : Log(sum) * (x / (sum - 1));
}

}  // namespace
}  // namespace jgs
