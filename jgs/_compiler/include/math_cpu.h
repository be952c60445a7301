// The floating-point functions of operations.h on a CPU.
//
// The common float32 ones are polynomials without branches, so that a loop which calls them is vectorised.
// Each is within a few roundings, and gives 0 below the normal range, as XLA does. The others call the C
// library. No system header is included, since reading one takes longer than compiling a small kernel.
#pragma once

#define JGS_MEMBER inline __attribute__((always_inline))
#define JGS_INLINE static JGS_MEMBER

template <class To, class From>
JGS_INLINE To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
JGS_INLINE float FromBits(uint32 bits) { return BitCast<float>(bits); }
JGS_INLINE double FromBits(uint64 bits) { return BitCast<double>(bits); }
JGS_INLINE uint32 Bits(float x) { return BitCast<uint32>(x); }
JGS_INLINE uint64 Bits(double x) { return BitCast<uint64>(x); }

#define JGS_BUILTIN(Name, name, suffix, Float)   \
  template <class... T>                          \
  JGS_INLINE Float Name(Float x, T... rest) {    \
    return __builtin_##name##suffix(x, rest...); \
  }
#define JGS_DOUBLE(Name, name) JGS_BUILTIN(Name, name, , double)
#define JGS_BOTH(Name, name) JGS_BUILTIN(Name, name, f, float) JGS_DOUBLE(Name, name)
// clang-format off
JGS_BOTH(Abs, fabs) JGS_BOTH(Floor, floor) JGS_BOTH(Ceil, ceil) JGS_BOTH(Round, round) JGS_BOTH(RoundToEven, rint)
JGS_BOTH(Fmod, fmod) JGS_BOTH(Fma, fma) JGS_BOTH(Sqrt, sqrt) JGS_BOTH(Cbrt, cbrt) JGS_BOTH(Pow, pow)
JGS_BOTH(Tan, tan) JGS_BOTH(Asin, asin) JGS_BOTH(Acos, acos) JGS_BOTH(Atan, atan) JGS_BOTH(Atan2, atan2)
JGS_BOTH(Sinh, sinh) JGS_BOTH(Cosh, cosh) JGS_BOTH(Asinh, asinh) JGS_BOTH(Acosh, acosh) JGS_BOTH(Atanh, atanh)
JGS_BOTH(Exp2, exp2) JGS_BOTH(Log2, log2) JGS_BOTH(CopySign, copysign)
JGS_DOUBLE(Exp, exp) JGS_DOUBLE(Expm1, expm1) JGS_DOUBLE(Log, log) JGS_DOUBLE(Log1p, log1p) JGS_DOUBLE(Tanh, tanh)
JGS_DOUBLE(Sin, sin) JGS_DOUBLE(Cos, cos) JGS_DOUBLE(Erf, erf) JGS_DOUBLE(Erfc, erfc)
    // clang-format on

    constexpr float kInfinity = __builtin_inff();

// x * y + z, rounded once where the processor can.
template <class T>
JGS_INLINE T MultiplyAdd(T x, T y, T z) {
#if defined(__FMA__) || defined(__aarch64__)
  return Fma(x, y, z);
#else
  return x * y + z;
#endif
}

template <class T>
JGS_INLINE T Divide(T x, T y) {
  return x / y;
}

// The two orders of comparing differ only for NaN and for zeros of both signs, which their bits then settle.
template <class T>
JGS_INLINE T Min(T x, T y) {
  return FromBits(Bits(x < y ? x : y) | Bits(y < x ? y : x));
}
template <class T>
JGS_INLINE T Max(T x, T y) {
  return -Min(-x, -y);
}

// No step makes a subnormal float32, which XLA's threads flush to zero.
JGS_INLINE float Widen(float16 stored) {
  const uint32 bits = stored.bits, size = bits & 0x7fff;
  const uint32 normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
  return FromBits((size < 0x400 ? Bits(float(int32(size)) * 0x1p-24f) : normal) | bits >> 15 << 31);
}
JGS_INLINE float16 ToFloat16(float value) {
  const uint32 bits = Bits(value), size = bits & 0x7fffffff;
  const uint32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // The floats just above a half are as far apart as the subnormal float16s.
  const uint32 subnormal = Bits(Abs(value) + 0.5f) - Bits(0.5f);
  const uint32 large = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  return {uint16((size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : large) | bits >> 31 << 15)};
}
JGS_INLINE bfloat16 ToBFloat16(float value) {
  const uint32 bits = Bits(value);
  return {uint16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// The coefficients come by rising power. Those below were fitted for the least relative error.
JGS_INLINE float Polynomial(float, float last) { return last; }
template <class... T>
JGS_INLINE float Polynomial(float x, float first, T... rest) {
  return MultiplyAdd(Polynomial(x, rest...), x, first);
}

// (exp(x) - 1) / x, for |x| <= log(2) / 2.
JGS_INLINE float ExpSlope(float x) {
  return Polynomial(x, 1.f, 0.5f, 0.16666543f, 0.0416662821f, 0.00836658251f, 0.00139464453f);
}

// Splits exp(x) into 2^n and a factor near 1. `exponent` gets n, shifted to where a float's exponent is.
JGS_INLINE float ExpFactor(float x, uint32& exponent) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  const float rounded = MultiplyAdd(x, 1.44269504f, kRounder), n = rounded - kRounder;
  // log(2) comes in two parts, the first so short that its product with n is exact.
  const float rest = MultiplyAdd(n, 2.12194440e-4f, MultiplyAdd(n, -0.693359375f, x));
  exponent = Bits(rounded) << 23;
  return MultiplyAdd(rest, ExpSlope(rest), 1.f);
}

JGS_INLINE float Exp(float x) {
  uint32 exponent;
  const float factor = ExpFactor(x, exponent), result = FromBits(Bits(factor) + exponent);
  return x < -87.3365f ? 0 : x < 88.72283f ? result : x * kInfinity;
}

JGS_INLINE float Expm1(float x) { return Abs(x) < 0.3466f ? x * ExpSlope(x) : Exp(x) - 1; }

// At the upper bound, 2^n is infinite.
JGS_INLINE float Logistic(float x) {
  x = -x;
  x = x < -87 ? -87 : x;
  x = x > 88.5f ? 88.5f : x;
  uint32 exponent;
  const float factor = ExpFactor(x, exponent);
  return 1 / MultiplyAdd(factor, FromBits(exponent + Bits(1.f)), 1.f);
}

JGS_INLINE float Tanh(float x) {
  const float below = Expm1(-2 * Abs(x));
  return CopySign(below / (2 + below), x);
}

// With x = 2^n * m and m near 1, log(m) is twice the series of atanh((m - 1) / (m + 1)).
JGS_INLINE float Log(float x) {
  constexpr uint32 kRootOfHalf = 0x3f3504f3, kFraction = 0x007fffff;
  const uint32 bits = Bits(x) - kRootOfHalf;
  const float n = float(int32(bits) >> 23), m = FromBits((bits & kFraction) + kRootOfHalf);
  const float ratio = (m - 1) / (m + 1);
  const float series = ratio * Polynomial(ratio * ratio, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const float special = x == 0 ? -kInfinity : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < kInfinity) ? MultiplyAdd(n, 0.693147181f, series) : special;
}

// The last factor makes up for the rounding of 1 + x.
JGS_INLINE float Log1p(float x) {
  const float sum = 1 + x, result = Log(sum) * (x / (sum - 1));
  return (sum == 1) | (sum == kInfinity) ? x : result;
}

// Adds x * part to a number of quarter turns, without its whole turns.
JGS_INLINE double AddQuarters(double quarters, double x, double part) {
  const double product = x * part;
  return quarters + (product - 4 * RoundToEven(product / 4));
}

// sin(x + shift * pi / 2). 2 / pi comes in parts of 28 bits, whose products with any float32 are exact.
JGS_INLINE float ShiftedSine(float x, int shift) {
  double quarters = AddQuarters(0, x, 0x1.45f306cp-1);
  quarters = AddQuarters(AddQuarters(quarters, x, 0x1.c9c882ap-29), x, 0x1.4fe13a8p-59);
  quarters = AddQuarters(AddQuarters(quarters, x, 0x1.f47d4dp-86), x, 0x1.bb81b6cp-113);
  quarters = AddQuarters(AddQuarters(quarters, x, 0x1.4acc9ep-143), x, 0x1.0e4107cp-170);
  const double whole = RoundToEven(quarters);
  const uint32 quadrant = Bits(float(whole) + 0x1.8p23f) + shift;
  const float rest = float((quarters - whole) * 1.5707963267948966), square = rest * rest;
  const float sine = rest * Polynomial(square, 1.f, -0.166666549f, 0.00833217814f, -0.000195172979f);
  const float cosine = Polynomial(square, 1.f, -0.5f, 0.0416666233f, -0.00138867638f, 2.43904497e-5f);
  return FromBits(Bits(quadrant & 1 ? cosine : sine) ^ quadrant >> 1 << 31);
}
JGS_INLINE float Sin(float x) {
  const float result = ShiftedSine(x, 0);
  return x == 0 ? x : result;
}
JGS_INLINE float Cos(float x) { return ShiftedSine(x, 1); }

// The square of x comes in two parts, since exp would magnify its rounding.
JGS_INLINE float Erfc(float x) {
  const float size = Abs(x) > 10 ? 10 : Abs(x), t = 2 / (2 + size);
  const float high = FromBits(Bits(size) & 0xfffff000), low = (size - high) * (size + high);
  const float scaled =
      t * Polynomial(t, 0.282065204f, 0.282842247f, 0.23877609f, 0.224893704f, -0.0963500158f, 0.417454801f,
                     -0.665266709f, 0.425254367f, -0.121651958f, 0.0119822483f);
  const float tail = Exp(-high * high) * MultiplyAdd(-low, ExpSlope(-low), 1.f) * scaled;
  return x < 0 ? 2 - tail : tail;
}

JGS_INLINE float Erf(float x) {
  const float near = x * Polynomial(x * x, 1.12837917f, -0.376126271f, 0.112836002f, -0.0268544446f,
                                    0.00518953534f, -0.000802084128f, 7.88911954e-5f);
  const float far = CopySign(1 - Erfc(Abs(x)), x);
  return Abs(x) < 1 ? near : far;
}
