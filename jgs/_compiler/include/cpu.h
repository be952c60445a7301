// What a printed CPU kernel needs besides its operations. jgs/_compiler/cpp.py explains such a kernel.
#pragma once

#include "cpu_entry.h"
#include "operations.h"
#include "vector_bytes.h"

using jgs::Ending, jgs::PrintedKernel, jgs::Room, jgs::Span;
using Call = jgs::MessageCall;

// A loop over a vector's channels `c`, which the compiler turns into vector instructions.
#define EACH(width) _Pragma("omp simd") for (int c = 0; c < width; ++c)
// Together these are the same loop, head by head.
#define EACH_HEAD(width, depth) _Pragma("GCC unroll 8") for (int first = 0; first < width; first += depth)
#define EACH_OF_HEAD(depth) _Pragma("omp simd") for (int c = first; c < first + depth; ++c)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

// The edge at a position of the row. `other` is the node at its other end, or -1 for padding.
struct Link {
  int64 other, edge;
};

JGS_INLINE Link ReadLink(const Call& call, int64 position) {
  const int64 other = uint32(call.others[position]),
              edge = call.edges ? uint32(call.edges[position]) : position;
  return {other < call.num_others && edge < call.num_edges ? other : -1, edge};
}

// Takes the edges of some spans a few at a time, without the padding.
template <int kMost>
struct Batch {
  struct {
    int span;
    int64 row, position, other, edge;
  } at[kMost];
  int count = 0, span = 0;
  int64 taken = 0;  // of the present span

  JGS_MEMBER bool Next(const Call& call, const Span* spans, int num_spans) {
    int found = 0;
    for (; span < num_spans; ++span, taken = 0) {
      const auto [row, begin, end] = spans[span];
      int64 next = begin + taken;
      for (; found < kMost && next < end; ++next) {
        const Link link = ReadLink(call, next);
        at[found] = {span, row, next, link.other, link.edge};
        found += link.other >= 0;
      }
      taken = next - begin;
      if (next < end) break;
    }
    return (count = found) > 0;
  }
};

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

// Reduces each head's terms, by joining neighbours until one is left.
template <int kHeads, int kDepth, class T, class Join>
JGS_INLINE void Within(const T* terms, T* results, Join join) {
  alignas(64) T halves[kHeads * kDepth / 2];
  EACH(kHeads * kDepth / 2)(kDepth == 2 ? results : halves)[c] = join(terms[2 * c], terms[2 * c + 1]);
  if constexpr (kDepth > 2) Within<kHeads, kDepth / 2>(halves, results, join);
}

// A prefetch never faults, so `row` may be anything. After 2 KB the processor's own prefetcher has caught on.
template <int64 kSize, int kShare = 0, int kShares = 1, class T>
JGS_INLINE void PrefetchRow(const T* array, int64 row) {
  constexpr int64 kBytes = kSize * sizeof(T);
  constexpr int kLines = ((kBytes < 2048 ? kBytes : 2048) + 63) / 64;
  const uint64 start = uint64(array) + uint64(row) * kBytes;
  _Pragma("GCC unroll 32") for (int line = 0; line < kLines; ++line) {
    if (line * kShares / kLines == kShare) __builtin_prefetch((const void*)(start + 64 * line));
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

// The same for a softmax. `Sums` holds its top, its total and its means, which have these sizes.
template <class T, class Sums, int kHeads, int... kSizes>
JGS_INLINE void FinishSoftmax(void* const* arrays, int64 row, const Sums* partials, int64 count,
                              Ending ending) {
  const auto each_mean = [&](const Sums& sums, auto apply) {
    int output = 2, at = 2 * kHeads;
    ((apply((T*)arrays[output++] + row * kSizes, (const T*)&sums + at, kSizes / kHeads), at += kSizes), ...);
  };
  if (ending != Ending::kAdd) {
    int output = 0, at = 0;
    const auto keep = [](T x, T) { return x; };
    FinishRow<kHeads>(arrays[output++], row, (const T*)partials, 1, 0, ending, keep), at += kHeads;
    FinishRow<kHeads>(arrays[output++], row, (const T*)partials + at, 1, 0, ending, keep), at += kHeads;
    ((FinishRow<kSizes>(arrays[output++], row, (const T*)partials + at, 1, 0, ending, keep), at += kSizes),
     ...);
  }
  T *const top = (T*)arrays[0] + row * kHeads, *const total = (T*)arrays[1] + row * kHeads;
  for (int64 piece = ending != Ending::kAdd; piece < count; ++piece) {
    const T* const other = (const T*)&partials[piece];
    Shares<T> shares[kHeads];
    EACH(kHeads) shares[c] = Admit(top[c], total[c], other[c], other[kHeads + c]);
    each_mean(partials[piece], [&](T* out, const T* more, int depth) {
      for (int head = 0, first = 0; head < kHeads; ++head, first += depth) {
        EACH_OF_HEAD(depth) out[c] = shares[head].Mean(out[c], more[c]);
      }
    });
  }
}
