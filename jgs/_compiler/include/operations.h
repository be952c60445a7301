// The functions that printed kernels call, with XLA's results for NaN, infinities, signed zeros and integers
// that overflow. jgs/_compiler/operations.py says which JAX primitive calls which.
//
// The compilers are told not to fuse arithmetic. So a value has the same bits wherever it is computed, and a
// comparison with its own maximum finds it.
#pragma once

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
// A boolean is 0 or 1. It is as wide as a float, so that a loop with both keeps its vectors whole.
using Flag = int;

// Half types are only stored. In between they are floats.
struct float16 {
  uint16 bits;
};
struct bfloat16 {
  uint16 bits;
};

#ifdef __CUDACC__
#include "math_cuda.h"
#else
#include "math_cpu.h"
#endif

template <class T>
JGS_INLINE T Widen(T stored) {
  return stored;
}
JGS_INLINE float Widen(bfloat16 stored) { return FromBits(uint32(stored.bits) << 16); }

template <class Stored, class T>
JGS_INLINE void Put(Stored& to, T value) {
  to = Stored(value);
}
JGS_INLINE void Put(float16& to, float value) { to = ToFloat16(value); }
JGS_INLINE void Put(bfloat16& to, float value) { to = ToBFloat16(value); }

template <class Half>
JGS_INLINE float RoundTo(float value) {
  Half half;
  Put(half, value);
  return Widen(half);
}

// Integers.

template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
constexpr T kHighest = T(~0ull >> (64 - kBits<T> + kIsSigned<T>));

// An unsigned type in which T's arithmetic wraps.
template <int kBytes>
struct Wrapping {
  using Type = uint32;
};
template <>
struct Wrapping<8> {
  using Type = uint64;
};

template <class T>
JGS_INLINE auto Unsigned(T x) {
  return typename Wrapping<sizeof(T)>::Type(uint64(x) & ~0ull >> (64 - kBits<T>));
}

template <class T>
JGS_INLINE T Quotient(T x, T y) {
  return y == 0 ? T(-1) : kIsSigned<T> && y == T(-1) ? T(0 - Unsigned(x)) : T(x / y);
}
template <class T>
JGS_INLINE T Remainder(T x, T y) {
  return y == 0 ? x : kIsSigned<T> && y == T(-1) ? T(0) : T(x % y);
}
template <class T>
JGS_INLINE T ShiftLeft(T x, T by) {
  return Unsigned(by) < kBits<T> ? T(Unsigned(x) << by) : T(0);
}
template <class T>
JGS_INLINE T ShiftRight(T x, T by) {
  return Unsigned(by) < kBits<T> ? T(Unsigned(x) >> by) : T(0);
}
template <class T>
JGS_INLINE T ShiftRightWithSign(T x, T by) {
  return Unsigned(x) >> (kBits<T> - 1) ? T(~ShiftRight(T(~x), by)) : ShiftRight(x, by);
}

// A float that does not fit gives the nearest integer that does, and NaN gives 0.
template <class T, class Float>
JGS_INLINE T Saturate(Float x) {
  constexpr T kLowest = T(~kHighest<T>);
  const bool fits = (x > Float(kLowest)) & (x < Float(kHighest<T>));
  return x >= Float(kHighest<T>) ? kHighest<T> : x <= Float(kLowest) ? kLowest : T(fits ? x : 0);
}

// Lookups. `last` is the highest index at which the looked-up slice still fits the table.

template <class T>
JGS_INLINE Flag IsInside(T index, int64 last) {
  return uint64(index) <= uint64(last);
}
template <class T>
JGS_INLINE int64 Clip(T index, int64 last) {
  return IsInside(index, last) ? int64(index) : kIsSigned<T> && int64(index) < 0 ? 0 : last;
}

// Floats.

template <class T>
JGS_INLINE T Sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x;
}
template <class T>
JGS_INLINE T Rsqrt(T x) {
  return Divide(T(1), Sqrt(x));
}
JGS_INLINE double Logistic(double x) { return 1 / (1 + Exp(-x)); }

// Merging two pieces of a row's softmax, as jgs/_compiler/softmax.py describes.

template <class T>
constexpr T kLowestFloat = sizeof(T) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

template <class T>
struct Shares {
  T kept, added;
  JGS_MEMBER T Mean(T earlier, T later) const { return MultiplyAdd(earlier, kept, added * later); }
};

template <class T>
JGS_INLINE Shares<T> Admit(T& top, T& total, T other_top, T other_total) {
  const T highest = Max(top, other_top);
  const T kept = total * Exp(top - highest), added = other_total * Exp(other_top - highest);
  top = highest, total = kept + added;
  const T inverse = Divide(T(1), total == 0 ? T(1) : total);
  return {kept * inverse, added * inverse};
}
