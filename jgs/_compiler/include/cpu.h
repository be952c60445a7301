// What a printed CPU kernel needs besides its operations. jgs/_compiler/cpp.py explains such a kernel.
#pragma once

#include "cpu_entry.h"
#include "operations.h"

using jgs::Ending, jgs::PrintedKernel;
using Call = jgs::MessageCall;

// A loop over a vector's channels `c`, which the compiler turns into vector instructions.
#define EACH(width) _Pragma("omp simd") for (int c = 0; c < width; ++c)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

// Reduces the terms in place, by folding the upper half onto the lower. So the order of the arithmetic does
// not depend on the instruction set.
template <int kWidth, class T, class Join>
JGS_INLINE T Across(T* terms, Join join) {
  if constexpr (kWidth == 1) {
    return terms[0];
  } else {
    constexpr int kKept = (kWidth + 1) / 2;
    EACH(kWidth / 2) terms[c] = join(terms[c], terms[c + kKept]);
    return Across<kKept>(terms, join);
  }
}

// A prefetch never faults, so `row` may be anything. After 2 KB the processor's own prefetcher has caught on.
template <int64 kSize, class T>
JGS_INLINE void PrefetchRow(const T* array, int64 row) {
  constexpr int64 kBytes = kSize * sizeof(T);
  const uint64 start = uint64(array) + uint64(row) * kBytes;
  _Pragma("GCC unroll 32") for (int byte = 0; byte < kBytes && byte < 2048; byte += 64) {
    __builtin_prefetch((const void*)(start + byte));
  }
}

// Writes one output's row from its partial sums, which lie `stride` bytes apart. See `Ending`.
template <int kSize, class T, class Join>
JGS_INLINE void FinishRow(void* array, int64 row, const T* partial, int64 count, int64 stride,
                          jgs::Ending ending, Join join) {
  T* const out = (T*)array + row * kSize;
  if (ending == jgs::Ending::kVoid) {
    __builtin_memset(out, 0xff, sizeof(T) * kSize);
    return;
  }
  for (int64 piece = 0; piece < count; ++piece, partial = (const T*)((const char*)partial + stride)) {
    if (piece == 0 && ending == jgs::Ending::kStore) {
      EACH(kSize) out[c] = partial[c];
    } else {
      EACH(kSize) out[c] = T(join(out[c], partial[c]));
    }
  }
}
