// A stable radix sort of edges by their row, which makes only as many passes as the number of rows needs.
//
// A block takes a tile of edges. Each pass has three launches: `Count` finds how often each tile has each
// digit, `Scan` adds those counts up over the tiles, and `Move` puts the edges in their new order.
#pragma once

constexpr int kSortThreads = 512, kSortWarps = kSortThreads / 32, kKeysEach = 8,
              kTile = kSortThreads * kKeysEach;

struct Arguments {
  const int *given_keys, *given_values;  // without values, each edge has its position
  int *keys, *values, *spare_keys, *spare_values;
  int* counts;  // for each digit, a number for each tile and then their total
  int64 num_edges, num_rows, num_tiles;
};

// Gives each of the first `kCount` threads the sum of the earlier ones' numbers. All meet at a barrier.
template <int kCount>
JGS_INLINE int SumBefore(int number, int* warps) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = number;
  if (warp < kCount / 32) {
    UNROLLED(step, 5) {
      const int earlier = __shfl_sync(~0u, sum, (lane - (1 << step)) & 31);
      if (lane >= 1 << step) sum += earlier;
    }
    if (lane == 31) warps[warp] = sum;
  }
  __syncthreads();
  if (warp < kCount / 32) sum += __reduce_add_sync(~0u, lane < warp ? warps[lane] : 0);
  return sum - number;
}

// Pass `kPass` of `kPasses` sorts by a digit of `kBits`. The arrays take turns, so that the last is the
// result.
template <int kBits, int kPass, int kPasses>
struct Pass {
  static constexpr int kDigits = 1 << kBits, kMeetingBits = kBits < 7 ? kBits : 7,
                       kMeetings = 1 << kMeetingBits;
  static constexpr bool kToResult = (kPasses - kPass) % 2;

  // A warp has consecutive edges, so that their order in the tile is that of (warp, i, lane).
  JGS_INLINE int Position(int i) { return threadIdx.x / 32 * 32 * kKeysEach + threadIdx.x % 32 + 32 * i; }
  JGS_INLINE int Length(const Arguments& a) { return int(a.num_edges) - int(blockIdx.x * kTile); }

  JGS_INLINE void Load(const Arguments& a, const int* from, int (&to)[kKeysEach]) {
    from += blockIdx.x * kTile + Position(0);
    const int remaining = Length(a) - Position(0);
    UNROLLED(i, kKeysEach) to[i] = 32 * i < remaining ? Read(from + 32 * i) : 0x7fffffff;
  }
  // Padding gets the row after the last, and what lies past the end follows it.
  JGS_INLINE void LoadKeys(const Arguments& a, int (&keys)[kKeysEach]) {
    Load(a, kPass == 0 ? a.given_keys : kToResult ? a.spare_keys : a.keys, keys);
    UNROLLED(i, kKeysEach) if (kPass == 0 && keys[i] < 0) keys[i] = a.num_rows;
  }
  JGS_INLINE uint32 Digit(uint32 key) { return key >> kPass * kBits & kDigits - 1; }

  JGS_INLINE void Count(const Arguments& a) {
    __shared__ int counts[kDigits];
    int keys[kKeysEach];
    LoadKeys(a, keys);
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    UNROLLED(i, kKeysEach) atomicAdd(counts + Digit(keys[i]), 1);
    __syncthreads();
    if (threadIdx.x < kDigits) a.counts[threadIdx.x * (a.num_tiles + 1) + blockIdx.x] = counts[threadIdx.x];
  }

  // A block takes one digit.
  JGS_INLINE void Scan(const Arguments& a) {
    __shared__ int warps[kSortWarps];
    int* const counts = a.counts + blockIdx.x * (a.num_tiles + 1);
    const int tiles = a.num_tiles, share = tiles / kSortThreads + 1, first = threadIdx.x * share;
    int sum = 0;
    for (int tile = first; tile < first + share && tile < tiles; ++tile) sum += counts[tile];
    sum = SumBefore<kSortThreads>(sum, warps);
    for (int tile = first; tile < first + share && tile <= tiles; ++tile) {
      const int count = tile < tiles ? counts[tile] : 0;
      counts[tile] = sum, sum += count;
    }
  }

  // The tile is first sorted in shared memory, so that neighbouring threads write side by side.
  JGS_INLINE void Move(const Arguments& a) {
    __shared__ union {
      int before[kSortWarps][kDigits];
      Pack<int, 2> sorted[kTile];
    } tile;
    __shared__ int shifts[kDigits], warps[2][kSortWarps];
    __shared__ uint32 meetings[kSortWarps][kMeetings];
    const int lane = threadIdx.x % 32, digit = threadIdx.x;
    const int* const from = kPass == 0 ? a.given_values : kToResult ? a.spare_values : a.values;
    int keys[kKeysEach], values[kKeysEach], ranks[kKeysEach];
    LoadKeys(a, keys);
    UNROLLED(i, kKeysEach) values[i] = blockIdx.x * kTile + Position(i);
    if (kPass > 0 || from) Load(a, from, values);
    const int* const counts = a.counts + digit * (a.num_tiles + 1);
    int in_earlier_tiles = 0, in_all = 0;
    if (digit < kDigits) in_earlier_tiles = Read(counts + blockIdx.x), in_all = Read(counts + a.num_tiles);

    // The lanes with one digit find each other in shared memory, which takes far fewer instructions than a
    // vote on each bit. The last of them updates the warp's count.
    int* const in_warp = tile.before[threadIdx.x / 32];
    UNROLLED(i, kDigits / 32) in_warp[32 * i + lane] = 0;
    UNROLLED(i, kMeetings / 32) meetings[threadIdx.x / 32][32 * i + lane] = 0;
    UNROLLED(i, kKeysEach) {
      uint32* const meeting = &meetings[threadIdx.x / 32][Digit(keys[i]) % kMeetings];
      __syncwarp(~0u);
      atomicOr(meeting, 1u << lane);
      __syncwarp(~0u);
      uint32 equal = *meeting;
      UNROLLED(bit, kBits - kMeetingBits) {
        const bool is_set = Digit(keys[i]) >> (kMeetingBits + bit) & 1;
        equal &= __ballot_sync(~0u, is_set) ^ (is_set ? 0 : ~0u);
      }
      ranks[i] = in_warp[Digit(keys[i])] + __popc(equal & (1u << lane) - 1);
      __syncwarp(~0u);
      if (equal >> lane == 1) in_warp[Digit(keys[i])] = ranks[i] + 1, *meeting = 0;
    }
    const int in_lower_digits = SumBefore<kDigits>(in_all, warps[0]);
    int in_warps[kSortWarps], in_tile = 0;
    if (digit < kDigits) UNROLLED(warp, kSortWarps) in_tile += in_warps[warp] = tile.before[warp][digit];
    int position = SumBefore<kDigits>(in_tile, warps[1]);
    if (digit < kDigits) {
      shifts[digit] = in_lower_digits + in_earlier_tiles - position;
      UNROLLED(warp, kSortWarps) tile.before[warp][digit] = position, position += in_warps[warp];
    }
    __syncthreads();
    UNROLLED(i, kKeysEach) ranks[i] += in_warp[Digit(keys[i])];
    __syncthreads();
    UNROLLED(i, kKeysEach) tile.sorted[ranks[i]] = {{keys[i], values[i]}};
    __syncthreads();
    UNROLLED(i, kKeysEach) {
      const int rank = i * kSortThreads + threadIdx.x;
      const auto pair = tile.sorted[rank];
      if (rank >= Length(a)) continue;
      const uint32 to = shifts[Digit(pair.at[0])] + rank;
      (kToResult ? a.keys : a.spare_keys)[to] = pair.at[0];
      (kToResult ? a.values : a.spare_values)[to] = pair.at[1];
    }
  }
};
