// The gradient of a matrix that all edges share: the sum of the outer products of the rows of `left` and `right`.
//
// XLA would copy both operands, to zero the padding and to make the rows divide evenly. This reads them once,
// in place. The rows are divided into chunks, and the result into tiles of up to 64 x 64. A warp sums one tile
// over one chunk on the tensor cores, and XLA adds up the chunks, so the bits are the same on every run.
//
// The sum does not depend on which column is which row of an `mma` tile. So they are assigned such that each
// thread loads four neighbouring columns, and no data moves between threads.
#pragma once

template <class Left, class Right, class Sum>
struct OuterSumArguments {
  const int* destinations;  // negative for padding
  const Left* left;
  const Right* right;
  Sum* partial;  // [chunks, left's columns, right's columns]
  int64 num_rows, rows_per_chunk;
};

constexpr int kOuterSumThreads = 128;

// A thread's part of 8 rows and of `32 * kBlocks` columns: `at[h][i]` starts at row `t + 4h`, column `32i + 4g`.
template <int kColumns, int kBlocks>
struct Fragment {
  float at[2][kBlocks][4];

  template <class Stored>
  JGS_MEMBER void Load(int half, const Stored* row, int first_column, bool is_inside) {
    constexpr int kAtOnce = kColumns % 4 ? 1 : 4;
    UNROLLED(i, 4 * kBlocks / kAtOnce) {
      const int block = i * kAtOnce / 4, within = i * kAtOnce % 4;
      const int column = first_column + 32 * block + threadIdx.x % 32 / 4 * 4 + within;
      Pack<Stored, kAtOnce> pack = {};
      if (is_inside && column < kColumns) pack = Read<kAgain>((const Pack<Stored, kAtOnce>*)(row + column));
      EACH(kAtOnce) at[half][block][within + c] = Widen(pack.at[c]);
    }
  }

  JGS_MEMBER void Round(int half, bool exists) {
    UNROLLED(i, kBlocks) EACH(4) at[half][i][c] = exists ? RoundToTf32(at[half][i][c]) : 0;
  }
};

// Each edge has `kRowsPerEdge` rows.
template <int kLeft, int kRight, int kRowsPerEdge, class Arguments>
JGS_INLINE void OuterSum(const Arguments& a) {
  constexpr int kDown = kLeft > 32 ? 2 : 1, kAcross = kRight > 32 ? 2 : 1, kSteps = 2;
  constexpr int kTilesAcross = (kRight + 63) / 64, kTiles = (kLeft + 63) / 64 * kTilesAcross;
  const int64 warp = (int64(blockIdx.x) * kOuterSumThreads + threadIdx.x) / 32, chunk = warp / kTiles;
  const int top = warp % kTiles / kTilesAcross * 64, side = warp % kTilesAcross * 64;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int64 begin = chunk * a.rows_per_chunk;
  const int64 end = begin + a.rows_per_chunk < a.num_rows ? begin + a.rows_per_chunk : a.num_rows;
  if (begin >= end) return;

  float sums[2 * kDown][4 * kAcross][4] = {};
  for (int64 first = begin; first < end; first += 8 * kSteps) {
    Fragment<kLeft, kDown> left[kSteps];
    Fragment<kRight, kAcross> right[kSteps];
    int destinations[2 * kSteps];
    UNROLLED(i, 2 * kSteps) {
      const int64 row = first + 4 * i + t;
      destinations[i] = row < end ? Read<kAgain>(a.destinations + row / kRowsPerEdge) : -1;
      left[i / 2].Load(i % 2, a.left + row * kLeft, top, row < end);
      right[i / 2].Load(i % 2, a.right + row * kRight, side, row < end);
    }
    UNROLLED(step, kSteps) {
      UNROLLED(half, 2) {
        left[step].Round(half, destinations[2 * step + half] >= 0);
        right[step].Round(half, destinations[2 * step + half] >= 0);
      }
      UNROLLED(m, 2 * kDown) UNROLLED(n, 4 * kAcross) {
        const float *early = left[step].at[0][m / 2] + m % 2 * 2, *late = left[step].at[1][m / 2] + m % 2 * 2;
        MultiplyTiles(sums[m][n], {early[0], early[1], late[0], late[1]},
                      {right[step].at[0][n / 4][n % 4], right[step].at[1][n / 4][n % 4]});
      }
    }
  }
  UNROLLED(m, 2 * kDown) UNROLLED(i, 4) UNROLLED(block, kAcross) {
    const int row = top + m / 2 * 32 + 4 * g + m % 2 * 2 + i / 2, column = side + 32 * block + 8 * t + i % 2 * 4;
    float* const to = a.partial + (chunk * kLeft + row) * kRight + column;
    Pack<float, 4> pack;
    EACH(4) pack.at[c] = sums[m][4 * block + c][i];
    if constexpr (kRight % 4) {
      EACH(4) if (row < kLeft && column + c < kRight) to[c] = pack.at[c];
    } else if (row < kLeft && column < kRight) {
      Write<kAgain>((Pack<float, 4>*)to, pack);
    }
  }
}
