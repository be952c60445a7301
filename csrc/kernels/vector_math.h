// The exponential of vectors, within a few roundings, for the softmax.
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
// results below the normal range are 0.
template <class V>
JGS_INLINE V Exp(V x) {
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

  const V shifter = Splat<V>(kShifter), shifted = MultiplyAdd(x, Splat<V>(kLog2E), shifter);
  const V n = shifted - shifter;
  const V rest = MultiplyAdd(n, Splat<V>(-kLogLow), MultiplyAdd(n, Splat<V>(-kLogHigh), x));
  using Bits = Vector<std::make_unsigned_t<Element<Integers<V>>>, kLanes<V>>;
  const V result = TaylorTail<0, kDegree>(rest) * BitCast<V>(BitCast<Bits>(shifted) << kFractionBits);
  return x < kLowest ? V{} : result;
}

}  // namespace
}  // namespace jgs
