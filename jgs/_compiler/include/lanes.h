// Lets the kernels of jgs/_neighbors have one source for a GPU and a CPU. It follows cuda.h or cpu.h.
//
// A kernel is a function of one item, such as a point, and tests `kLanes` candidates at a time. On a GPU a
// warp runs it, with a candidate in each thread. On a CPU one thread runs it, with a vector of candidates.
// In both, `EACH(kOwn)` goes over the lanes `Thread() + c` that a thread holds.
#pragma once

#ifdef __CUDACC__
JGS_INLINE int CountBits(uint32 bits) { return __popc(bits); }
#else
JGS_INLINE int CountBits(uint32 bits) { return __builtin_popcount(bits); }
#endif

#ifdef JGS_KERNEL
constexpr int kLanes = 32, kThreads = kLanes, kOwn = 1;
JGS_INLINE int Thread() { return threadIdx.x % kLanes; }
JGS_INLINE int FirstLane(uint32 votes) { return __ffs(votes) - 1; }

// Gives a bit for each lane in which `holds(c)`.
template <class Test>
JGS_INLINE uint32 Vote(Test holds) {
  return __ballot_sync(~0u, holds(0));
}

// Calls `visit(lane, rank)` for each lane that has voted, with the number of lower ones that have.
template <class Visit>
JGS_INLINE void ForVoters(uint32 votes, Visit visit) {
  if (votes >> Thread() & 1) visit(Thread(), CountBits(votes & ((1u << Thread()) - 1)));
}

template <class T>
JGS_INLINE T FromLane(const T (&values)[kOwn], int lane) {
  return __shfl_sync(~0u, values[0], lane);
}
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

constexpr int kLanes = 16, kThreads = 1, kOwn = kLanes;
JGS_INLINE int Thread() { return 0; }
JGS_INLINE int FirstLane(uint32 votes) { return __builtin_ctz(votes); }

template <class Test>
JGS_INLINE uint32 Vote(Test holds) {
  uint32 votes = 0;
  _Pragma("omp simd reduction(|:votes)") for (int c = 0; c < kLanes; ++c) votes |= uint32(holds(c)) << c;
  return votes;
}

template <class Visit>
JGS_INLINE void ForVoters(uint32 votes, Visit visit) {
  for (int rank = 0; votes; votes &= votes - 1) visit(FirstLane(votes), rank++);
}

template <class T>
JGS_INLINE T FromLane(const T (&values)[kOwn], int lane) {
  return values[lane];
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

  template <bool kIsBatch, void (*kKernel)(const Arrays&, int)>
  JGS_MEMBER void Run(int64 item) const {
    if (item >= total) return;
    if (!kIsBatch) return kKernel(first.arrays, item);
    Member own;
    UNROLLED(i, kWords) own.words[i] = first.words[i] + item / num_items * strides[i];
    kKernel(own.arrays, item % num_items);
  }
};
