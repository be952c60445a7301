// Vectors of whatever width the compiler's flags allow, through the vector extension of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../../jgs/_compiler/include/vector_bytes.h"

#define JGS_INLINE inline __attribute__((always_inline))
#define JGS_LAMBDA __attribute__((always_inline))
#define JGS_UNLIKELY(condition) __builtin_expect(bool(condition), 0)
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define JGS_UNROLL _Pragma("GCC unroll 16")

namespace jgs {
namespace {

// For rows that may not fill a vector: a wider load would mostly reach into a cache line it does not need.
constexpr int kNarrowBytes = kVectorBytes < 32 ? kVectorBytes : 32;
constexpr int kLineBytes = 64;

template <class T>
constexpr T Min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();  // 0 for integers

template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Vector = typename VectorType<T, kCount>::type;
template <class T>
using Narrow = Vector<T, kNarrowBytes / sizeof(T)>;
template <class V>
using Element = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);
// Signed integers with the lanes of V.
template <class V>
using Integers = Vector<std::conditional_t<sizeof(Element<V>) == 4, int32_t, int64_t>, kLanes<V>>;

template <class To, class From>
JGS_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Subtracting zero changes no value, not even -0, so it compiles to a plain broadcast.
template <class V>
JGS_INLINE V Splat(Element<V> value) {
  return value - V{};
}

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class V>
JGS_INLINE V Load(const Element<V>* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
JGS_INLINE Vector<uint32_t, kLanes<V>> LoadHalfBits(const void* from) {
  using Bits = Vector<uint32_t, kLanes<V>>;
  const auto halves = Load<Vector<uint16_t, kLanes<V>>>(static_cast<const uint16_t*>(from));
  // GCC widens generic vectors half at a time.
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16)
    return BitCast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, BitCast<__m256i>(halves)));
#endif
#ifdef __AVX2__
  if constexpr (kLanes<V> == 8) return BitCast<Bits>(_mm256_cvtepu16_epi32(BitCast<__m128i>(halves)));
#endif
  return __builtin_convertvector(halves, Bits);
}

template <class V>
JGS_INLINE V Load(const BFloat16* from) {
  return BitCast<V>(LoadHalfBits<V>(from) << 16);
}

template <class V>
JGS_INLINE V Load(const Float16* from) {
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16)
    return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from));
#endif
#ifdef __AVX2__
  if constexpr (kLanes<V> == 8) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#endif
  // No step makes a subnormal float32, which XLA's threads flush to zero.
  using Bits = Integers<V>;
  const Bits bits = BitCast<Bits>(LoadHalfBits<V>(from)), magnitude = bits & 0x7fff;
  const Bits normal =
      (magnitude << 13) + (magnitude >= 0x7c00 ? Splat<Bits>(224 << 23) : Splat<Bits>(112 << 23));
  const Bits subnormal = BitCast<Bits>(__builtin_convertvector(magnitude, V) * 0x1p-24f);
  return BitCast<V>((magnitude < 0x400 ? subnormal : normal) | (-(bits >> 15) & INT32_MIN));
}

template <class V, class Stored>
__attribute__((noinline, cold, pure)) V LoadLast(const Stored* from, const void* end) {
  Stored padded[kLanes<V>] = {};
  std::memcpy(padded, from, (static_cast<const Stored*>(end) - from) * sizeof(Stored));
  return Load<V>(padded);
}

// Loads a vector of which the caller may need only the first lanes, without reading past the array's `end`.
template <class V, class Stored>
JGS_INLINE V LoadWithin(const Stored* from, const void* end) {
  const int64_t bytes = static_cast<const char*>(end) - reinterpret_cast<const char*>(from);
  if (!JGS_UNLIKELY(bytes < int64_t(kLanes<V> * sizeof(Stored)))) return Load<V>(from);
#ifdef __AVX2__
  // This is not rare if the last node is a hub, as the one that takes a batch's padding may be.
  if constexpr (sizeof(Stored) >= 4 && sizeof(V) == 32) {
    const __m256i inside =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(int(bytes)), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    return BitCast<V>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), inside));
  }
#endif
  return LoadLast<V>(from, end);
}

template <class V>
JGS_INLINE void Store(Element<V>* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Stores the first `count` lanes, or all if there are no more. Masked stores are slow on AMD processors.
template <class V>
JGS_INLINE void StoreFirst(Element<V>* to, V vector, int64_t count) {
  if (count >= kLanes<V>) return Store(to, vector);
  Element<V> lanes[kLanes<V>];
  Store(lanes, vector);
  int64_t done = 0;
  JGS_UNROLL for (int part = kLanes<V> / 2; part > 0; part /= 2) {
    if (!(count & part)) continue;
    std::memcpy(to + done, lanes + done, part * sizeof(Element<V>));
    done += part;
  }
}

// a * b + c. The build turns contraction off, so arithmetic is fused here and nowhere else, and a value
// that two kernels both compute has the same bits in each.
template <class V>
JGS_INLINE V MultiplyAdd(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<Element<V>, float>;
  [[maybe_unused]] constexpr bool kDouble = std::is_same_v<Element<V>, double>;
#ifdef __AVX512F__
  if constexpr (kFloat && sizeof(V) == 64) return _mm512_fmadd_ps(a, b, c);
  if constexpr (kDouble && sizeof(V) == 64) return _mm512_fmadd_pd(a, b, c);
#endif
#if defined(__AVX2__)
  if constexpr (kFloat && sizeof(V) == 32) return _mm256_fmadd_ps(a, b, c);
  if constexpr (kDouble && sizeof(V) == 32) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (kFloat) return V(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  if constexpr (kDouble) return V(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
#endif
  return a * b + c;
}

// `candidate` where it is strictly larger (or smaller), else `best`; so a NaN in `best` stays.
template <bool kLarger, class V>
JGS_INLINE V Better(V candidate, V best) {
#ifdef __AVX2__
  // GCC compiles the general form to a comparison and a blend.
  if constexpr (std::is_same_v<Element<V>, float> && sizeof(V) == 32) {
    return kLarger ? _mm256_max_ps(candidate, best) : _mm256_min_ps(candidate, best);
  }
#endif
  return (kLarger ? candidate > best : candidate < best) ? candidate : best;
}

template <class V>
JGS_INLINE Element<V> SumLanes(V vector) {
  if constexpr (kLanes<V> == 2) {
    return vector[0] + vector[1];
  } else {
    struct Halves {
      Vector<Element<V>, kLanes<V> / 2> low, high;
    };
    const Halves halves = BitCast<Halves>(vector);
    return SumLanes(halves.low + halves.high);
  }
}

// The address of `base[index]` for prefetching, which never faults: `index` may be anything.
template <class T>
JGS_INLINE uintptr_t Address(const T* base, int64_t index) {
  return reinterpret_cast<uintptr_t>(base) + uint64_t(index) * sizeof(T);
}

JGS_INLINE void Prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

template <int kBytes>
JGS_INLINE void PrefetchLines(uintptr_t address) {
  JGS_UNROLL for (int byte = 0; byte < kBytes; byte += kLineBytes) Prefetch(address + byte);
}

// Prefetches the start of a row. Past this limit the processor's own prefetcher has caught on.
JGS_INLINE void PrefetchRow(uintptr_t address, int64_t bytes) {
  constexpr int64_t kMostBytes = 1024;
  const uintptr_t end = address + Min(bytes, kMostBytes);
  for (uintptr_t line = address & -uintptr_t(kLineBytes); line < end; line += kLineBytes) Prefetch(line);
}

}  // namespace
}  // namespace jgs
