// Elementary functions on vectors, each within a few roundings. `Exp` serves the softmax and attention, in
// float32 and float64. The others serve a user's message, in float32.
#pragma once

#include "simd.h"

namespace jgs {
namespace {

constexpr double InverseFactorial(int n) { return n == 0 ? 1 : InverseFactorial(n - 1) / n; }

// The terms of exp's Taylor series from kPower to kDegree, divided by x^kPower.
template <int kPower, int kDegree, class V>
JGS_INLINE V TaylorTail(V x) {
  constexpr Element<V> kCoefficient = InverseFactorial(kPower);
  if constexpr (kPower == kDegree) {
    return Splat<V>(kCoefficient);
  } else {
    return MultiplyAdd(TaylorTail<kPower + 1, kDegree>(x), x, Splat<V>(kCoefficient));
  }
}

// exp(x) for x that is at most about 0, as 2^n * exp(rest) with |rest| <= log(2) / 2. NaN stays NaN, and
// results below the normal range are 0. The result is divided by 2^halvings, at no cost in a loop.
template <class V>
JGS_INLINE V Exp(V x, V halvings = V{}) {
  using T = Element<V>;
  using Limits = std::numeric_limits<T>;
  constexpr int kFractionBits = Limits::digits - 1;
  // The first term left out is below the type's rounding error.
  constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;
  // log(2) in two parts, the first so short that its product with n is exact.
  constexpr T kLogHigh = 355.0 / 512, kLogLow = -2.1219444005469058277e-4, kLog2E = 1.4426950408889634074;
  // Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
  constexpr T kShifter = T(3) * T(int64_t{1} << (kFractionBits - 1)) + (Limits::max_exponent - 1);
  constexpr T kLowest = Limits::min_exponent / kLog2E;

  const V shifter = kShifter - halvings, shifted = MultiplyAdd(x, Splat<V>(kLog2E), shifter);
  const V n = shifted - shifter;
  const V rest = MultiplyAdd(n, Splat<V>(-kLogLow), MultiplyAdd(n, Splat<V>(-kLogHigh), x));
  using Bits = Vector<std::make_unsigned_t<Element<Integers<V>>>, kLanes<V>>;
  const V result = TaylorTail<0, kDegree>(rest) * BitCast<V>(BitCast<Bits>(shifted) << kFractionBits);
  return x < kLowest + halvings * (1 / kLog2E) ? V{} : result;
}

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
