// Matrix products on buffers that are in the cache. jgs/_compiler/products.py says where kernels use them.
#pragma once

// A block of the result has this many rows and up to three vectors, which leaves a few registers free.
constexpr int kBlockRows = kVectorBytes == 64 ? 8 : 4;

// All else is compiled without contraction, so that a value is rounded alike wherever it is computed.
#ifdef __clang__
#define JGS_CONTRACTING __attribute__((noinline))
#else
#define JGS_CONTRACTING __attribute__((noinline, optimize("fp-contract=fast")))
#endif

// Sets or adds to `kVectors` vectors in each row of the result. The term `k` of the row `m` is
// `left[m * kDown + k * kAlong]`. The rows of `right` and of the result are `kPitch` apart.
template <int kVectors, int kPitch, int kDown, int kAlong, bool kAdds, class T>
JGS_CONTRACTING static void MultiplyPanel(const T* left, const T* right, T* result, int rows, int terms) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  for (int top = 0; top < rows; top += kBlockRows) {
    Vector block[kBlockRows][kVectors];
    UNROLLED(m, kBlockRows) UNROLLED(n, kVectors) block[m][n] = Vector{};
    for (int k = 0; k < terms; ++k) {
      Vector factors[kVectors];
      UNROLLED(n, kVectors) factors[n] = ((const Vector*)(right + k * kPitch))[n];
      UNROLLED(m, kBlockRows) {
        UNROLLED(n, kVectors) block[m][n] += left[(top + m) * kDown + k * kAlong] * factors[n];
      }
    }
    UNROLLED(m, kBlockRows) {
      Vector* const out = (Vector*)(result + (top + m) * kPitch);
      UNROLLED(n, kVectors) out[n] = kAdds ? out[n] + block[m][n] : block[m][n];
    }
  }
}

// The same for all `kColumns`. It goes on to whole vectors and blocks, for which the buffers have room.
template <int kColumns, int kPitch, int kDown, int kAlong, bool kAdds, class T>
JGS_INLINE void Multiply(const T* left, const T* right, T* result, int rows, int terms) {
  constexpr int kLanes = kVectorBytes / sizeof(T), kAll = (kColumns + kLanes - 1) / kLanes;
  constexpr int kPairs = kAll == 1 ? 0 : (3 - kAll % 3) % 3,
                kInTriples = (kAll - 2 * kPairs) / 3 * 3 * kLanes;
  if constexpr (kAll == 1) MultiplyPanel<1, kPitch, kDown, kAlong, kAdds>(left, right, result, rows, terms);
  for (int c = 0; c < kInTriples; c += 3 * kLanes)
    MultiplyPanel<3, kPitch, kDown, kAlong, kAdds>(left, right + c, result + c, rows, terms);
  for (int c = kInTriples; c < kInTriples + kPairs * 2 * kLanes; c += 2 * kLanes)
    MultiplyPanel<2, kPitch, kDown, kAlong, kAdds>(left, right + c, result + c, rows, terms);
}

// `results[k] = rows[k] @ matrix`, for the first `count` edges of a batch.
template <int kTerms, int kColumns, int kEdges, int kIn, int kOut, class T>
JGS_INLINE void Product(const T (&rows)[kEdges][kIn], const T* matrix, T (&results)[kEdges][kOut],
                        int count) {
  Multiply<kColumns, kOut, kIn, 1, false>(rows[0], matrix, results[0], count, kTerms);
}

// `total += outer(left[k], right[k])`, for the same edges.
template <int kRows, int kColumns, int kEdges, int kLeft, int kRight, class T>
JGS_INLINE void AddOuter(const T (&left)[kEdges][kLeft], const T (&right)[kEdges][kRight], T* total,
                         int count) {
  Multiply<kColumns, kRight, 1, kLeft, true>(left[0], right[0], total, kRows, count);
}
