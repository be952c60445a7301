// What a printed GPU kernel needs besides its operations. jgs/_compiler/cuda.py explains such a kernel.
#pragma once

#include "operations.h"

#ifdef __CUDACC__
#include "threads_cuda.h"
#else
#include "threads_host.h"
#endif

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
// A loop over the channels `c` of a vector that one thread holds.
#define EACH(count) UNROLLED(c, count)

// The edges, grouped by the end that the kernel walks. The first six are a `Schedule`, and the next four part
// of an `Ordering`, both in jgs/_structure.
struct Graph {
  const int *first, *count, *target, *slot_row, *cut_slot, *pieces;
  const int *start, *stop, *others, *edges;
  const int* destinations;  // in the caller's order, and negative for padding
  const int* in_degree;     // negative after a false `sorted=True`; null if none was promised
};

struct Sizes {
  int64 num_runs, num_cuts, num_others, num_edges;
  int64 longest_whole;  // a row of at most this length is walked whole, even if the schedule cuts it
  int64 halvings;       // of each run, in a kernel that only stores
  int64 first_fill_block, merge_slices;
};

struct Run {
  int first, count;  // the count is negative after a false `sorted=True`
  int row;           // -1 if there is nothing to do
  int slot;          // where a piece leaves its partial sums; -1 for a whole row
};

JGS_INLINE Run ReadRun(const Graph& graph, const Sizes& sizes, int64 number) {
  if (number >= sizes.num_runs) return {0, 0, -1, -1};
  const int first = graph.first[number], count = graph.count[number], target = graph.target[number];
  if (target >= -1) return {first, count, target, -1};
  const int slot = -2 - target, row = graph.slot_row[slot];
  if (!sizes.longest_whole) return {first, count, row, slot};
  const int start = graph.start[row], length = graph.stop[row] - start;
  if (length > sizes.longest_whole) return {first, count, row, slot};
  return {first, length, first == start ? row : -1, -1};
}

// Without sums there is nothing to merge, so several groups can each take a share of a run.
JGS_INLINE Run ReadShare(const Graph& graph, const Sizes& sizes, int64 number) {
  const Run run = ReadRun(graph, sizes, number >> sizes.halvings);
  const int most = ((run.count - 1) >> sizes.halvings) + 1;
  const int before = most * int(number & ((1 << sizes.halvings) - 1)), rest = run.count - before;
  return {run.first + before, rest < most ? rest : most, run.count > 0 && rest > 0 ? run.row : -1, -1};
}

// The edge that a thread takes. `other` is the node at its other end, or -1 for padding.
struct Link {
  int other, edge;
};

JGS_INLINE Link ReadLink(const Graph& graph, const Sizes& sizes, int first, int thread, int count) {
  if (thread >= count) return {-1, 0};
  const int position = first + thread;
  const int other = graph.others[position], edge = graph.edges ? graph.edges[position] : position;
  const bool exists = uint32(other) < uint32(sizes.num_others) && uint32(edge) < uint32(sizes.num_edges);
  return exists ? Link{other, edge} : Link{-1, 0};
}

template <class T, int kCount>
struct Vector {
  T at[kCount];
  JGS_MEMBER T& operator[](int c) { return at[c]; }
  JGS_MEMBER const T& operator[](int c) const { return at[c]; }
};

// What one instruction loads or stores.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// Adds half of TF32's last place, so that the tensor cores' truncation rounds to nearest.
JGS_INLINE float ForTensorCores(float x) { return Fma(FromBits(Bits(x) & 0xff800000), 1.f / 2048, x); }

// The threads that walk one run together: part of a warp, a warp, or several.
template <int kThreads, bool kIsAlone = true>
struct Group {
  static constexpr int kInWarp = kThreads < 32 ? kThreads : 32, kWarps = kThreads / kInWarp;

  JGS_INLINE int Thread() { return threadIdx.x % kThreads; }
  JGS_INLINE uint32 Mask() { return ~0u >> (32 - kInWarp) << (threadIdx.x % 32 / kInWarp * kInWarp); }

  JGS_INLINE void Synchronize() {
    if constexpr (kWarps > 1) {
      kIsAlone ? __syncthreads() : MeetAt(1 + threadIdx.x / kThreads, kThreads);
    } else {
      __syncwarp(Mask());
    }
  }

  // Stores a row that the threads have put together in shared memory.
  template <class T, int kSize>
  JGS_INLINE void Copy(T* to, const T (&row)[kSize]) {
    constexpr int kBytes = kSize * sizeof(T), kAtOnce = kBytes % 16 ? kBytes & -kBytes : 16;
    using Unit = Pack<T, kAtOnce / sizeof(T)>;
    Synchronize();
    for (int i = Thread(); i < kBytes / kAtOnce; i += kThreads) Write((Unit*)to + i, ((const Unit*)row)[i]);
    Synchronize();
  }

  // Fetches a row into the L2 cache, which takes no registers.
  template <int kSize, class T>
  JGS_INLINE void Prefetch(const T* row) {
    constexpr int kLine = 128 / sizeof(T);
    UNROLLED(i, (kSize + kThreads * kLine - 1) / (kThreads * kLine)) {
      if (const int at = (i * kThreads + Thread()) * kLine; at < kSize) PrefetchLine(row + at);
    }
  }

  // Every thread of the warp gets the same bits, since `join` commutes.
  template <class T, class Join>
  JGS_INLINE T AcrossWarp(T value, Join join) {
    _Pragma("unroll") for (int apart = kInWarp / 2; apart; apart /= 2) {
      value = join(value, T(__shfl_xor_sync(Mask(), +value, apart)));
    }
    return value;
  }

  // Several warps meet in `exchange`, whose halves take turns so that one barrier is enough.
  template <class T, class Join>
  JGS_INLINE T Across(T value, Join join, uint64 (*exchange)[kWarps], int& turn) {
    value = AcrossWarp(value, join);
    if constexpr (kWarps > 1) {
      T* const partials = (T*)exchange[turn ^= 1];
      if (threadIdx.x % 32 == 0) partials[Thread() / 32] = value;
      Synchronize();
      value = partials[0];
      UNROLLED(warp, kWarps - 1) value = join(value, partials[warp + 1]);
    }
    return value;
  }

  // Writes the warp's sums of `kCount` values to `sums`. In each step a thread keeps half of its values and
  // trades the others, so 16 sums take 16 shuffles rather than 80.
  template <int kCount, int kApart = kInWarp / 2>
  JGS_INLINE void SumEach(const Vector<float, kCount>& values, float* sums) {
    if constexpr (kCount == 1) {
      float sum = values[0];
      _Pragma("unroll") for (int apart = kApart; apart; apart /= 2) sum +=
          __shfl_xor_sync(Mask(), sum, apart);
      if (kApart == 0 || (threadIdx.x & (2 * kApart - 1)) == 0) *sums = sum;
    } else {
      constexpr int kHalf = kCount / 2;
      const bool is_upper = threadIdx.x & kApart;
      Vector<float, kHalf> kept;
      EACH(kHalf) {
        const float traded = __shfl_xor_sync(Mask(), is_upper ? values[c] : values[kHalf + c], kApart);
        kept[c] = (is_upper ? values[kHalf + c] : values[c]) + traded;
      }
      SumEach<kHalf, kApart / 2>(kept, sums + (is_upper ? kHalf : 0));
    }
  }
};

// How a group holds a vector of `kWidth` channels. Each thread has `kPack` neighbouring ones, and where that
// is not enough for the width, as many again further on. Past the end, it has copies of the first ones.
template <int kWidth, int kThreads, int kPack>
struct Channels {
  static constexpr int kRounds = (kWidth + kThreads * kPack - 1) / (kThreads * kPack),
                       kCount = kRounds * kPack;

  JGS_INLINE int Unclipped(int c) {
    return (c / kPack * kThreads + Group<kThreads>::Thread()) * kPack + c % kPack;
  }
  JGS_INLINE bool Owns(int c) {
    return (c / kPack + 1) * kThreads * kPack <= kWidth || Unclipped(c) < kWidth;
  }
  JGS_INLINE int Channel(int c) { return Owns(c) ? Unclipped(c) : c % kPack; }

  // Neighbouring channels lie `kStride` elements apart, and `kAtOnce` of them are one aligned access.
  template <class T, int kStride, int kAtOnce, class Stored>
  JGS_INLINE auto Load(const Stored* from) {
    Vector<T, kCount> values;
    UNROLLED(i, kCount / kAtOnce) {
      const auto pack = Read((const Pack<Stored, kAtOnce>*)(from + Channel(i * kAtOnce) * kStride));
      EACH(kAtOnce) values[i * kAtOnce + c] = Widen(pack.at[c]);
    }
    return values;
  }

  template <int kStride, int kAtOnce, class Stored, class T>
  JGS_INLINE void Store(Stored* to, const Vector<T, kCount>& values) {
    UNROLLED(i, kCount / kAtOnce) {
      Pack<Stored, kAtOnce> pack;
      EACH(kAtOnce) Put(pack.at[c], values[i * kAtOnce + c]);
      if (Owns(i * kAtOnce)) Write((Pack<Stored, kAtOnce>*)(to + Channel(i * kAtOnce) * kStride), pack);
    }
  }

  // These four are for a vector that repeats a number for each head of `kDepth` channels. A pack lies within
  // one head, so a thread holds one number for each of its packs.
  template <class T, int kStride, int kDepth, class Stored>
  JGS_INLINE auto LoadRepeated(const Stored* from) {
    Vector<T, kRounds> values;
    EACH(kRounds) values[c] = Widen(Read(from + Channel(c * kPack) / kDepth * kStride));
    return values;
  }

  template <int kDepth, class Stored, class T>
  JGS_INLINE void StoreRepeated(Stored* to, const Vector<T, kRounds>& values) {
    EACH(kRounds) {
      if (Owns(c * kPack) && Channel(c * kPack) % kDepth == 0)
        Put(to[Channel(c * kPack) / kDepth], values[c]);
    }
  }

  template <class T>
  JGS_INLINE auto Expand(const Vector<T, kRounds>& repeated) {
    Vector<T, kCount> values;
    EACH(kCount) values[c] = repeated[c / kPack];
    return values;
  }

  template <int kDepth, class T, class Join>
  JGS_INLINE auto Within(const Vector<T, kCount>& values, Join join) {
    static_assert(kPack <= kDepth && kDepth <= kPack * Group<kThreads>::kInWarp);
    Vector<T, kRounds> results;
    UNROLLED(i, kRounds) {
      T value = values[i * kPack];
      EACH(kPack - 1) value = join(value, values[i * kPack + c + 1]);
      _Pragma("unroll") for (int apart = kDepth / kPack / 2; apart; apart /= 2) {
        value = join(value, T(__shfl_xor_sync(Group<kThreads>::Mask(), value, apart)));
      }
      results[i] = value;
    }
    return results;
  }

  // Reduces the channels that this thread holds.
  template <class T, class Join>
  JGS_INLINE T InThread(const Vector<T, kCount>& values, T identity, Join join) {
    T result = Owns(0) ? values[0] : identity;
    EACH(kCount - 1) result = Owns(c + 1) ? join(result, values[c + 1]) : result;
    return result;
  }
};

// A row's sum starts from this, which is NaN after a false `sorted=True`.
template <class T>
JGS_INLINE T Start(const Run& run, T identity = 0) {
  return T(0.5) != 0 && run.count < 0 ? T(FromBits(0x7fc00000u)) : identity;
}

// The second launch. Its first blocks merge the pieces of cut rows, and the others fill in the padding.
constexpr int kFinishThreads = 512, kFinishWarps = kFinishThreads / 32;

// A block takes 32 cut rows, one for each lane of every warp, and one slice of the outputs' columns.
struct Merge {
  static constexpr int kHubPieces = 32;
  int slot = 0, pieces = 0, row = 0;
  int slice, slices;
  uint32 cut, hubs;  // the lanes that have pieces to merge, and those that have many

  JGS_MEMBER Merge(const Graph& graph, const Sizes& sizes)
      : slice(blockIdx.x % int(sizes.merge_slices)), slices(sizes.merge_slices) {
    const int64 number = blockIdx.x / slices * 32ll + threadIdx.x % 32;
    if (number < sizes.num_cuts) slot = graph.cut_slot[number], pieces = graph.pieces[number];
    if (pieces > 0) {
      row = graph.slot_row[slot];
      if (sizes.longest_whole && graph.stop[row] - graph.start[row] <= sizes.longest_whole) pieces = 0;
    }
    cut = __ballot_sync(~0u, pieces > 0), hubs = __ballot_sync(~0u, pieces > kHubPieces);
  }

  template <class How>
  JGS_INLINE auto JoinPieces(const How& how, int slot, int column, int first, int count, int step) {
    auto sum = how.Empty();
    for (; first < count; first += How::kAtOnce * step) {
      decltype(sum) partials[How::kAtOnce];
      UNROLLED(i, How::kAtOnce) {
        partials[i] = how.Empty();
        if (first + i * step < count) partials[i] = how.Load(slot + first + i * step, column);
      }
      _Pragma("unroll") for (int apart = How::kAtOnce / 2; apart; apart /= 2) {
        UNROLLED(i, apart) how.Join(partials[i], partials[i + apart]);
      }
      how.Join(sum, partials[0]);
    }
    return sum;
  }

  // A warp merges a row alone, but all of them share a hub. `tile` counts the column tiles of all outputs.
  template <class How>
  JGS_MEMBER void Output(const How& how, int first_tile, void* memory) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint32 of_warp = cut & ~hubs & 0x10001u << warp;
    auto* const partials = (decltype(how.Empty())*)memory;
    for (int tile = (slice + slices - first_tile % slices) % slices; tile * 32 * How::kPack < How::kColumns;
         tile += slices) {
      const bool inside = (tile * 32 + lane) * How::kPack < How::kColumns;
      const int column = inside ? (tile * 32 + lane) * How::kPack : 0;
      for (uint32 rest = of_warp | hubs; rest; rest &= rest - 1) {
        const int which = __ffs(rest) - 1, count = __shfl_sync(~0u, pieces, which);
        const int from = __shfl_sync(~0u, slot, which), to = __shfl_sync(~0u, row, which);
        const bool is_hub = count > kHubPieces;
        auto sum = JoinPieces(how, from, column, is_hub ? warp : 0, count, is_hub ? kFinishWarps : 1);
        if (is_hub) {
          for (int apart = kFinishWarps / 2; apart; apart /= 2) {
            if (warp >= apart && warp < 2 * apart) partials[threadIdx.x] = sum;
            __syncthreads();
            if (warp < apart) how.Join(sum, partials[threadIdx.x + 32 * apart]);
          }
          __syncthreads();
        }
        if (inside && (warp == 0 || !is_hub)) how.Store(to, column, sum);
      }
    }
  }
};

// How `Merge` joins the pieces of a sum or a max. A thread takes `kPack` neighbouring columns.
template <int kSize, class Stored, class T, class Function>
struct SumMerging {
  static constexpr int kColumns = kSize, kPack = kSize % 4 == 0 && sizeof(T) == 4 ? 4 : 1, kAtOnce = 8;
  using Partial = Pack<T, kPack>;
  Stored* out;
  const T* pieces;
  T identity;
  Function join;

  JGS_MEMBER Partial Empty() const {
    Partial partial;
    EACH(kPack) partial.at[c] = identity;
    return partial;
  }
  JGS_MEMBER Partial Load(int64 slot, int column) const {
    return *(const Partial*)(pieces + slot * kSize + column);
  }
  JGS_MEMBER void Join(Partial& sum, const Partial& more) const {
    EACH(kPack) sum.at[c] = join(sum.at[c], more.at[c]);
  }
  JGS_MEMBER void Store(int64 row, int column, const Partial& sum) const {
    EACH(kPack) Put(out[row * kSize + column + c], sum.at[c]);
  }
};

template <int kSize, class Stored, class T, class Identity, class Function>
JGS_INLINE auto Sum(Stored* out, T* pieces, Identity identity, Function join) {
  return SumMerging<kSize, Stored, T, Function>{out, pieces, T(identity), join};
}

// The same for one of a softmax's means, or else for its top and its total.
template <int kSize, int kHeads, bool kIsMean, class T>
struct MeanMerging {
  static constexpr int kDepth = kSize / kHeads;
  static constexpr int kColumns = kSize, kPack = kDepth % 4 == 0 && sizeof(T) == 4 ? 4 : 1, kAtOnce = 4;
  struct Partial {
    T top, total, mean[kPack];
  };
  T *out, *pieces, *out_total, *tops, *totals;

  JGS_MEMBER Partial Empty() const { return {kLowestFloat<T>, 0, {}}; }
  JGS_MEMBER Partial Load(int64 slot, int column) const {
    const int64 head = slot * kHeads + column / kDepth;
    const auto mean = *(const Pack<T, kPack>*)(pieces + slot * kSize + column);
    Partial partial{tops[head], totals[head]};
    EACH(kPack) partial.mean[c] = mean.at[c];
    return partial;
  }
  JGS_MEMBER void Join(Partial& sum, const Partial& more) const {
    const auto shares = Admit(sum.top, sum.total, more.top, more.total);
    EACH(kPack) sum.mean[c] = shares.Mean(sum.mean[c], more.mean[c]);
  }
  JGS_MEMBER void Store(int64 row, int column, const Partial& sum) const {
    EACH(kPack) out[row * kSize + column + c] = kIsMean ? sum.mean[c] : sum.top;
    if (!kIsMean) out_total[row * kSize + column] = sum.total;
  }
};

template <int kSize, int kHeads, bool kIsMean, class T>
JGS_INLINE auto Mean(T* out, T* pieces, T* out_total, T* tops, T* totals) {
  return MeanMerging<kSize, kHeads, kIsMean, T>{out, pieces, out_total, tops, totals};
}

// The walk skips padding, which gets zeros here. After a false `sorted=True` it skips all edges, which get
// NaN.
struct Fill {
  int64 first;
  uint32 skipped, voided;

  JGS_MEMBER Fill(const Graph& graph, const Sizes& sizes, int threads) {
    const int64 edge = (blockIdx.x - sizes.first_fill_block) * threads + threadIdx.x;
    const int destination = edge < sizes.num_edges ? graph.destinations[edge] : -1;
    first = edge - threadIdx.x % 32;
    voided = __ballot_sync(~0u, destination >= 0 && graph.in_degree && graph.in_degree[destination] < 0);
    skipped = voided | __ballot_sync(~0u, destination < 0 && edge < sizes.num_edges);
  }

  template <int kSize, class Stored>
  JGS_MEMBER void Output(Stored* out) const {
    for (uint32 rest = skipped; rest; rest &= rest - 1) {
      const int which = __ffs(rest) - 1;
      const auto value = Start<decltype(Widen(*out))>({0, -int(voided >> which & 1)});
      for (int c = threadIdx.x % 32; c < kSize; c += 32) Put(out[(first + which) * kSize + c], value);
    }
  }
};
