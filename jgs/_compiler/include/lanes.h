// Lets the kernels of jgs/_neighbors have one source for a GPU and a CPU. It follows cuda.h or cpu.h, and the
// definition of `Real`, the coordinates' type.
//
// A kernel is a function of one item, such as a point, and tests `kLanes` candidates at a time. On a GPU a
// warp runs it, and `Reals` is one candidate's number in each thread. On a CPU one thread runs it, on
// vectors.
#pragma once

#ifdef JGS_KERNEL
constexpr int kLanes = 32, kThreads = kLanes;
using Reals = Real;
using Integers = int;

JGS_INLINE int Thread() { return threadIdx.x % kLanes; }
JGS_INLINE Integers Lanes() { return Thread(); }
JGS_INLINE Reals Load(const Real* first) { return first[Thread()]; }
JGS_INLINE Real FromLane(Reals values, int lane) { return __shfl_sync(~0u, values, lane); }
JGS_INLINE Reals AddSquare(Reals sum, Reals x) { return MultiplyAdd(x, x, sum); }

// Gives a bit for each lane in which a comparison of `Reals` and one of `Integers` both hold.
JGS_INLINE uint32 Vote(bool first, bool second) { return __ballot_sync(~0u, first & second); }
#else
#define __ffs __builtin_ffs

constexpr int kLanes = kVectorBytes / sizeof(Real), kThreads = 1;
typedef Real Reals __attribute__((vector_size(kLanes * sizeof(Real)), aligned(4)));
typedef int Integers __attribute__((vector_size(kLanes * sizeof(int)), aligned(4)));

JGS_INLINE int Thread() { return 0; }
JGS_INLINE Integers Lanes() {
  static constexpr int kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Integers*)kNumbers;
}
JGS_INLINE Reals Load(const Real* first) { return *(const Reals*)first; }
JGS_INLINE Integers Load(const int* first) { return *(const Integers*)first; }
JGS_INLINE Real FromLane(const Reals& values, int lane) { return values[lane]; }
JGS_INLINE Reals AddSquare(Reals sum, Reals x) { return sum + x * x; }

template <int kCount>
JGS_INLINE uint32 Union(const int* bits) {
  if constexpr (kCount == 2) {
    return bits[0] | bits[1];
  } else {
    typedef int Half __attribute__((vector_size(kCount / 2 * sizeof(int)), aligned(4)));
    const Half both = *(const Half*)bits | *(const Half*)(bits + kCount / 2);
    return Union<kCount / 2>((const int*)&both);
  }
}
template <class Comparison>
JGS_INLINE uint32 Vote(Comparison first, Integers second) {
#ifdef __AVX512DQ__
  if constexpr (sizeof(first[0]) == 4) return __builtin_ia32_cvtd2mask512(first & second);
#endif
  const Integers bits = __builtin_convertvector(first, Integers) & second & (1 << Lanes());
  return Union<kLanes>((const int*)&bits);
}
#endif

// Under `vmap`, each member of the batch has `num_items` items, and its arrays lie `strides` bytes apart.
template <class Arrays>
struct Items {
  static constexpr int kWords = sizeof(Arrays) / 8;
  union Member {
    Arrays arrays;
    int64 words[kWords];
  } first;
  int64 strides[kWords], num_items, total;

  template <bool kIsBatch, void (*kKernel)(Arrays, int64)>
  JGS_MEMBER void Run(int64 item) const {
    if (item >= total) return;
    if (!kIsBatch) return kKernel(first.arrays, item);
    Member member;
    UNROLLED(i, kWords) member.words[i] = first.words[i] + item / num_items * strides[i];
    kKernel(member.arrays, item % num_items);
  }
};
