// The gradient of a matrix that all edges share: the sum of the outer products of the rows of `left` and
// `right`.
//
// XLA would copy both operands, to zero the padding and to make the rows divide evenly. This reads them once,
// in place. The rows are divided into chunks, and the result into tiles of up to 64 x 64. A warp sums one
// tile over one chunk on the tensor cores, and XLA adds up the chunks, so the bits are the same on every run.
//
// The sum does not depend on which column is which row of an `mma` tile. So they are assigned such that each
// thread loads four neighbouring columns, and no data moves between threads.
#pragma once

#include "outer_sum.h"

constexpr int kOuterSumThreads = 128;

// The rows of this many steps are on their way into registers.
constexpr int kSteps = 2;

// A thread's part of 8 rows and of `32 * kBlocks` columns: `at[h][i]` starts at row `t + 4h`, column `32i +
// 4g`. Past the last column it has the first ones, whose sums are dropped.
template <int kColumns, int kBlocks, class Stored>
struct Fragment {
  static constexpr int kAtOnce = kColumns % 4 ? 1 : 4;
  Pack<Stored, kAtOnce> at[2][4 * kBlocks / kAtOnce];

  JGS_MEMBER void Load(int half, const Stored* row, int first_column) {
    UNROLLED(i, 4 * kBlocks / kAtOnce) {
      const int column = first_column + i * kAtOnce / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i * kAtOnce % 4;
      const bool is_inside = kColumns % (32 * kBlocks) == 0 || column < kColumns;
      at[half][i] = Read((const Pack<Stored, kAtOnce>*)(row + (is_inside ? column : 0)));
    }
  }

  JGS_MEMBER float Rounded(int half, int column, bool exists) const {
    return exists ? ForTensorCores(Widen(at[half][column / kAtOnce].at[column % kAtOnce])) : 0;
  }
};

// Each edge has `kRowsPerEdge` rows, which are in one chunk.
template <int kLeft, int kRight, int kRowsPerEdge, class Left, class Right>
JGS_INLINE void OuterSum(const OuterSumArguments<Left, Right, float>& a) {
  constexpr int kDown = kLeft > 32 ? 2 : 1, kAcross = kRight > 32 ? 2 : 1;
  constexpr int kTilesAcross = (kRight + 63) / 64, kTiles = (kLeft + 63) / 64 * kTilesAcross;
  const int64 warp = (int64(blockIdx.x) * kOuterSumThreads + threadIdx.x) / 32, chunk = warp / kTiles;
  const int top = warp % kTiles / kTilesAcross * 64, side = warp % kTilesAcross * 64;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int64 begin = chunk * a.rows_per_chunk;
  if (begin >= a.num_rows) return;
  const int end = begin + a.rows_per_chunk < a.num_rows ? a.rows_per_chunk : a.num_rows - begin;
  const int* const ends = a.destinations + begin / kRowsPerEdge;
  const Left* const lefts = a.left + begin * kLeft;
  const Right* const rights = a.right + begin * kRight;

  Fragment<kLeft, kDown, Left> left[kSteps];
  Fragment<kRight, kAcross, Right> right[kSteps];
  int destinations[kSteps][2];
  const auto fetch = [&](int step, int first) {
    UNROLLED(half, 2) {
      const int row = first + 4 * half + t < end ? first + 4 * half + t : 0;
      destinations[step][half] = Read(ends + row / kRowsPerEdge);
      left[step].Load(half, lefts + int64(row) * kLeft, top);
      right[step].Load(half, rights + int64(row) * kRight, side);
    }
  };
  UNROLLED(step, kSteps) fetch(step, 8 * step);

  float sums[2 * kDown][4 * kAcross][4] = {};
  _Pragma("unroll 1") for (int first = 0; first < end;) UNROLLED(step, kSteps) {
    float rows[2 * kDown][4], columns[4 * kAcross][2];
    UNROLLED(half, 2) {
      const bool exists = (destinations[step][half] >= 0) & (first + 4 * half + t < end);
      EACH(4 * kDown) rows[c / 2][2 * half + c % 2] = left[step].Rounded(half, c, exists);
      EACH(4 * kAcross) columns[c][half] = right[step].Rounded(half, c, exists);
    }
    fetch(step, first + 8 * kSteps);
    UNROLLED(m, 2 * kDown) UNROLLED(n, 4 * kAcross) MultiplyTiles(sums[m][n], rows[m], columns[n]);
    first += 8;
  }
  UNROLLED(m, 2 * kDown) UNROLLED(i, 4) UNROLLED(block, kAcross) {
    const int row = top + m / 2 * 32 + 4 * g + m % 2 * 2 + i / 2,
              column = side + 32 * block + 8 * t + i % 2 * 4;
    float* const to = a.partial + (chunk * kLeft + row) * kRight + column;
    Pack<float, 4> pack;
    EACH(4) pack.at[c] = sums[m][4 * block + c][i];
    if constexpr (kRight % 4) {
      EACH(4) if (row < kLeft && column + c < kRight) to[c] = pack.at[c];
    } else if (row < kLeft && column < kRight) {
      Write((Pack<float, 4>*)to, pack);
    }
  }
}
