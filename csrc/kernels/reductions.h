// The reductions, on one vector: `Reset` sets the identity, and `Add` takes in a term, or a partial result
// together with its number of ties. With constructors instead, GCC would build arrays of states in memory.
#pragma once

#include "simd.h"

namespace jgs {
namespace {

struct Sum {
  static constexpr bool kIsSum = true, kCountsTies = false;

  template <class V>
  struct State {
    V value;

    JGS_INLINE void Reset() { value = V{}; }
    JGS_INLINE void Add(V term, Integers<V> = Integers<V>{}) { value += term; }
  };
};

template <bool kLargest, bool kTies>
struct Extreme {
  static constexpr bool kIsSum = false, kCountsTies = kTies;

  template <class V>
  struct State {
    using T = Element<V>;
    using Limits = std::numeric_limits<T>;
    static constexpr T kIdentity = kLargest ? (Limits::has_infinity ? -kInfinity<T> : Limits::min())
                                            : (Limits::has_infinity ? kInfinity<T> : Limits::max());

    V value;
    Integers<V> ties;

    JGS_INLINE void Reset() {
      value = Splat<V>(kIdentity);
      ties = Integers<V>{};
    }

    JGS_INLINE void Add(V term, Integers<V> count = Splat<Integers<V>>(1)) {
      if constexpr (kTies) {
        const Integers<V> none{};
        ties = (kLargest ? term > value : term < value) ? none : ties;
        ties += (kLargest ? term >= value : term <= value) ? count : none;
      }
      value = Better<kLargest>(term, value);
      // A lane with all bits set is a NaN.
      if constexpr (Limits::has_quiet_NaN) value = BitCast<V>(BitCast<Integers<V>>(value) | (term != term));
    }
  };
};

}  // namespace
}  // namespace jgs
