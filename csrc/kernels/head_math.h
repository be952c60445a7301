// Arithmetic on vectors that hold one attention head in each lane.
#pragma once

#include "simd.h"

#if defined(__clang__) || __GNUC__ >= 12
#define JGS_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JGS_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Integers<decltype(a)>{__VA_ARGS__})
#endif

namespace jgs {
namespace {

// Sums of neighbouring lanes, those of `a` and then those of `b`, within each group of four lanes.
template <class V>
JGS_INLINE V AddPairs(V a, V b) {
  if constexpr (kLanes<V> == 2) {
    return JGS_SHUFFLE(a, b, 0, 2) + JGS_SHUFFLE(a, b, 1, 3);
  } else if constexpr (kLanes<V> == 4) {
    return JGS_SHUFFLE(a, b, 0, 2, 4, 6) + JGS_SHUFFLE(a, b, 1, 3, 5, 7);
  } else {
    return JGS_SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + JGS_SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <class V>
JGS_INLINE V SumEach(const V* vectors) {
  if constexpr (kLanes<V> == 2) {
    return AddPairs(vectors[0], vectors[1]);
  } else {
    const V low = AddPairs(AddPairs(vectors[0], vectors[1]), AddPairs(vectors[2], vectors[3]));
    if constexpr (kLanes<V> == 4) {
      return low;
    } else {
      const V high = AddPairs(AddPairs(vectors[4], vectors[5]), AddPairs(vectors[6], vectors[7]));
      return JGS_SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
             JGS_SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
    }
  }
}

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

}  // namespace
}  // namespace jgs
