// The matrix products that a thread block runs on a batch of edges. jgs/_compiler/cuda_batches.py explains.
//
// Operands and results are buffers in shared memory, with a row for each edge. Matrices come
// in the order of the threads (`cuda_batches.arranged`). A warp computes tiles of 16 x 8.
// Which column or edge is which line of a tile is free, and is chosen so that no access has a bank conflict.
#pragma once

// An element of a buffer. Unless it is exact, writing it rounds to TF32, which tensor cores would truncate.
template <bool kIsExact>
struct Buffered {
  float value;
};
template <bool kIsExact>
JGS_INLINE float Widen(Buffered<kIsExact> x) {
  return x.value;
}
template <bool kIsExact>
JGS_INLINE void Put(Buffered<kIsExact>& to, float x) {
  to.value = kIsExact ? x : ForTensorCores(x);
}
template <bool kIsExact>
JGS_INLINE auto Read(const Buffered<kIsExact>* from) {
  return *from;
}
template <bool kIsExact, int kCount>
JGS_INLINE auto Read(const Pack<Buffered<kIsExact>, kCount>* from) {
  return *from;
}

// A group without a run still takes part in the products. It reads the first row, and has this slot.
constexpr int kIdle = -2;

// A block of `kGroups` groups, each of which adds `kEach` edges of its run to every batch. On a card with too
// little shared memory, the matrices stay in the caches, and then the batch shrinks.
template <int kThreads, int kGroups, int kMostEach, bool kIsExact, int kEdgeBytes, int kMatrixBytes,
          int kOtherBytes>
struct Batches {
  static constexpr int Spare(int each) {
    return kSharedBytes - kOtherBytes - (each * kGroups + 7) / 8 * 8 * kEdgeBytes;
  }
  static constexpr int Fitting(int each) { return each == 1 || Spare(each) >= 0 ? each : Fitting(each / 2); }
  static constexpr int kEach = Fitting(kMostEach), kWarps = kThreads * kGroups / 32,
                       kAcross = (kGroups * kEach + 7) / 8;
  static constexpr bool kHoldsMatrices = Spare(kEach) >= kMatrixBytes;
  using Element = Buffered<kIsExact>;
  using Four = Pack<float, 4>;
  using Two = Pack<float, 2>;

  template <int kSize>
  struct alignas(16) Buffer {
    Element rows[8 * kAcross][(kSize + 15) / 16 * 16 + 8];

    // The row of this group's edge `i`.
    JGS_MEMBER Element* operator[](int i) { return rows[threadIdx.x / kThreads * kEach + i]; }
    JGS_MEMBER Two& Pair(int row, int column) { return *(Two*)&rows[row][column]; }
    JGS_MEMBER void Clear(int i) {
      for (int c = threadIdx.x % kThreads; c < kSize; c += kThreads) (*this)[i][c].value = 0;
    }
  };
  template <int kSize>
  struct Matrix {
    Four at[kHoldsMatrices ? kSize / 4 : 1];

    JGS_MEMBER void Load(const float* from) {
      for (int i = threadIdx.x; kHoldsMatrices && i < kSize / 4; i += 32 * kWarps)
        at[i] = Read((const Four*)from + i);
    }
    JGS_MEMBER const Four* Or(const float* cached) const {
      return kHoldsMatrices ? at : (const Four*)cached + Opaque(0);
    }
  };
  using Partials = Four[kWarps][kAcross][32];

  // The rows and columns that only fill a tile stay 0.
  template <class Buffers>
  JGS_INLINE void Clear(Buffers& buffers) {
    for (int i = threadIdx.x; i < sizeof buffers / 16; i += 32 * kWarps) ((Four*)&buffers)[i] = {};
  }

  // Calls `walk(run, longest)` for each of the group's runs, with the most edges among the block's runs.
  // Returns whether a false `sorted=True` has made that negative.
  template <class Walk>
  JGS_INLINE bool ForEachRun(const Graph& graph, const Sizes& sizes, Walk walk) {
    bool is_void = false;
    for (int64 first = int64(blockIdx.x) * kGroups; first < sizes.num_runs; first += gridDim.x * kGroups) {
      const Run run = ReadRun(graph, sizes, first + threadIdx.x / kThreads);
      const Run other = ReadRun(graph, sizes, first + threadIdx.x % kGroups);
      const auto larger = [](uint32 x, uint32 y) { return x > y ? x : y; };
      const int longest = Group<32>::AcrossWarp(uint32(other.row < 0 ? 0 : other.count), larger);
      is_void |= longest < 0;
      walk(run.row < 0 ? Run{0, 0, 0, kIdle} : run, longest);
    }
    return is_void;
  }

  // Adds 8 terms to `kM` by `kN` tiles. With the names of `MultiplyTiles`, `a(m, t)` gives the operands of
  // thread (g, t), and `b(n, g, t)` those of any thread.
  template <int kM, int kN, class A, class B>
  JGS_INLINE void AddTerms(float (&sums)[kM][kN][4], A a, B b) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLLED(turn, (kIsExact ? 4 : 1)) {
      Four left[kM];
      UNROLLED(m, kM) left[m] = a(m, kIsExact ? turn : t);
      UNROLLED(n, kN) UNROLLED(half, (kIsExact ? 2 : 1)) {
        const Two right = kIsExact ? b(n, 2 * t + half, turn) : b(n, g, t);
        UNROLLED(m, kM) {
          if constexpr (kIsExact) {
            EACH(4)
            sums[m][n][c % 2 * 2 + half] = Fma(left[m].at[c], right.at[c / 2], sums[m][n][c % 2 * 2 + half]);
          } else {
            MultiplyTiles(sums[m][n], left[m].at, right.at);
          }
        }
      }
    }
  }

  // `out = rows @ matrix`. If there are too few tiles for the warps, each of `kSplits` takes some of the
  // terms.
  template <int kSplits, int kTerms, int kColumns>
  JGS_INLINE void Multiply(Buffer<kTerms>& rows, const Four* matrix, Buffer<kColumns>& out,
                           Partials* room = nullptr) {
    constexpr int kTiles = (kColumns + 15) / 16, kSteps = (kTerms + 7) / 8,
                  kShare = (kSteps + kSplits - 1) / kSplits;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto edge = [](int n, int line) { return 8 * n + (line ^ line >> 2); };
    const auto store = [&](int tile, int n, const float (&sum)[4]) {
      EACH(2) out.Pair(edge(n, lane % 4 * 2 + c), 16 * tile + lane / 4 * 2) = {{sum[c], sum[2 + c]}};
    };
#pragma unroll(kIsExact ? 1 : 2)
    for (int turn = 0; turn < kTiles * kSplits; turn += kWarps) {
      const int item = turn + warp, tile = item / kSplits, first = item % kSplits * kShare;
      if (kTiles * kSplits % kWarps && tile >= kTiles) break;
      float sums[1][kAcross][4] = {};
#pragma unroll(kIsExact ? 1 : 8)
      for (int i = 0; i < kShare; ++i) {
        if (const int step = first + i; kSteps % kSplits == 0 || step < kSteps) {
          AddTerms(
              sums, [&](int, int t) { return matrix[(tile * kSteps + step) * 32 + lane / 4 * 4 + t]; },
              [&](int n, int g, int t) { return rows.Pair(edge(n, g), 8 * step + 2 * t); });
        }
      }
      UNROLLED(n, kAcross) {
        const auto& sum = sums[0][n];
        if constexpr (kSplits == 1) store(tile, n, sum);
        if constexpr (kSplits > 1) (*room)[item][n][lane] = {{sum[0], sum[1], sum[2], sum[3]}};
      }
    }
    if constexpr (kSplits > 1) {
      __syncthreads();
      for (int item = warp; item < kTiles * kAcross; item += kWarps) {
        float sum[4] = {};
        UNROLLED(split, kSplits) {
          const Four partial = (*room)[item / kAcross * kSplits + split][item % kAcross][lane];
          EACH(4) sum[c] += partial.at[c];
        }
        store(item / kAcross, item % kAcross, sum);
      }
    }
  }

  // The block's sum of the outer products of two rows. Each warp keeps `kM` by `kN` tiles in its registers.
  template <int kShort, int kLong, int kM, int kN>
  struct OuterSum {
    static constexpr int kTilesDown = (kLong + 15) / 16, kTilesAcross = (kShort + 7) / 8;
    static constexpr int kWarpsDown = (kTilesDown + kM - 1) / kM;
    float sums[kM][kN][4] = {};

    // The first column of a tile in the long row, and in the short one. Spare tiles repeat the last.
    JGS_INLINE int Long(int m) { return 16 * Least(threadIdx.x / 32 % kWarpsDown * kM + m, kTilesDown - 1); }
    JGS_INLINE int Short(int n) {
      return 8 * Least(threadIdx.x / 32 / kWarpsDown * kN + n, kTilesAcross - 1);
    }
    JGS_INLINE int Least(int x, int y) { return x < y ? x : y; }
    JGS_INLINE bool IsSpare() { return threadIdx.x / 32 / kWarpsDown * kN >= kTilesAcross; }

    JGS_MEMBER void Add(Buffer<kShort>& shorts, Buffer<kLong>& longs) {
      if (IsSpare()) return;
#pragma unroll(kIsExact ? 1 : 4)
      for (int first = 0; first < 8 * kAcross; first += 8) {
        const auto left = [&](int m, int t) {
          const int column = Long(m) + threadIdx.x % 32 / 4 * 2;
          const Two one = longs.Pair(first + t, column), other = longs.Pair(first + t + 4, column);
          return Four{{one.at[0], one.at[1], other.at[0], other.at[1]}};
        };
        const auto right = [&](int n, int g, int t) {
          return Two{
              {shorts.rows[first + t][Short(n) + g].value, shorts.rows[first + t + 4][Short(n) + g].value}};
        };
        AddTerms(sums, left, right);
      }
    }

    // `to` has a matrix of whole tiles for each block, with a row for each element of the short row.
    JGS_MEMBER void Store(float* to, bool is_void) const {
      const float start = Start<float>({0, -int(is_void)});
      to += int64(blockIdx.x) * 8 * kTilesAcross * 16 * kTilesDown + threadIdx.x % 32 / 4 * 2;
      if (IsSpare()) return;
      UNROLLED(m, kM) UNROLLED(n, kN) EACH(2) {
        const int row = Short(n) + threadIdx.x % 4 * 2 + c;
        *(Two*)(to + row * 16 * kTilesDown + Long(m)) = {{start + sums[m][n][c], start + sums[m][n][2 + c]}};
      }
    }
  };
};
