// Sums the lanes of several vectors at once, which turns attention's vector for each head into one vector of
// scores.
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

}  // namespace
}  // namespace jgs
