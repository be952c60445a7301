// The floating-point functions of operations.h on a GPU.
#pragma once

#define JGS_MEMBER __device__ __forceinline__
#define JGS_INLINE static JGS_MEMBER

JGS_INLINE float FromBits(uint32 bits) { return __uint_as_float(bits); }
JGS_INLINE uint32 Bits(float x) { return __float_as_uint(x); }
JGS_INLINE uint64 Bits(double x) { return __double_as_longlong(x); }
JGS_INLINE double FromBits(uint64 bits) { return __longlong_as_double(bits); }

JGS_INLINE float Widen(float16 stored) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored.bits));
  return value;
}
JGS_INLINE float16 ToFloat16(float value) {
  float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
}
JGS_INLINE bfloat16 ToBFloat16(float value) {
  bfloat16 half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
  return half;
}

#define JGS_FROM_CUDA(Name, name)               \
  template <class... T>                         \
  JGS_INLINE float Name(float x, T... rest) {   \
    return name##f(x, rest...);                 \
  }                                             \
  template <class... T>                         \
  JGS_INLINE double Name(double x, T... rest) { \
    return name(x, rest...);                    \
  }
// clang-format off
JGS_FROM_CUDA(Abs, fabs) JGS_FROM_CUDA(Floor, floor) JGS_FROM_CUDA(Ceil, ceil) JGS_FROM_CUDA(Round, round)
JGS_FROM_CUDA(RoundToEven, rint) JGS_FROM_CUDA(Fmod, fmod) JGS_FROM_CUDA(Fma, fma) JGS_FROM_CUDA(MultiplyAdd, fma)
JGS_FROM_CUDA(Sqrt, sqrt) JGS_FROM_CUDA(Cbrt, cbrt) JGS_FROM_CUDA(Pow, pow)
JGS_FROM_CUDA(Exp, exp) JGS_FROM_CUDA(Exp2, exp2) JGS_FROM_CUDA(Expm1, expm1)
JGS_FROM_CUDA(Log, log) JGS_FROM_CUDA(Log2, log2) JGS_FROM_CUDA(Log1p, log1p)
JGS_FROM_CUDA(Sin, sin) JGS_FROM_CUDA(Cos, cos) JGS_FROM_CUDA(Tan, tan)
JGS_FROM_CUDA(Asin, asin) JGS_FROM_CUDA(Acos, acos) JGS_FROM_CUDA(Atan, atan) JGS_FROM_CUDA(Atan2, atan2)
JGS_FROM_CUDA(Sinh, sinh) JGS_FROM_CUDA(Cosh, cosh) JGS_FROM_CUDA(Tanh, tanh)
JGS_FROM_CUDA(Asinh, asinh) JGS_FROM_CUDA(Acosh, acosh) JGS_FROM_CUDA(Atanh, atanh)
JGS_FROM_CUDA(Erf, erf) JGS_FROM_CUDA(Erfc, erfc)
    // clang-format on

    // This is within two roundings over the whole range, and is the division that XLA uses.
    JGS_INLINE float Divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
JGS_INLINE double Divide(double x, double y) { return x / y; }

// Four instructions, whose error is that of moving x by one rounding.
JGS_INLINE float Logistic(float x) {
  x *= -1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x += 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JGS_INLINE float Max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
JGS_INLINE float Min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
JGS_INLINE double Max(double x, double y) { return x != x || y != y ? x + y : fmax(x, y); }
JGS_INLINE double Min(double x, double y) { return x != x || y != y ? x + y : fmin(x, y); }
