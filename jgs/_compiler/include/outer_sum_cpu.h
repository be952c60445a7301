// The gradient of a matrix that all edges share: the sum of the outer products of the rows of `left` and
// `right`.
//
// XLA would copy both operands to zero the padding, and its bits depend on the number of threads. Here the
// rows are divided into chunks, and the result into tiles of up to 128 x 128. A task sums one tile over one
// chunk.
#pragma once

#include "multiply_cpu.h"
#include "outer_sum.h"

// Copies the columns from `first` on, with zeros past the last one.
template <int kColumns, int kCount, class T, class Stored>
JGS_INLINE void CopyColumns(T (&to)[kCount], const Stored* row, int first) {
  const int count = kColumns % kCount == 0 || first + kCount <= kColumns ? kCount : kColumns - first;
  EACH(count) to[c] = Widen(row[first + c]);
}

// Each edge has `kRowsPerEdge` rows.
template <int kLeft, int kRight, int kRowsPerEdge, class Left, class Right, class T>
static void OuterSum(const OuterSumArguments<Left, Right, T>& a, int64 task) {
  constexpr int kTile = 128, kBlock = 32;
  constexpr int kRows = kLeft < kTile ? kLeft : kTile, kHeight = (kRows + 15) / 16 * 16;
  constexpr int kWidth = kRight < kTile ? (kRight + 15) / 16 * 16 : kTile;
  constexpr int kTilesAcross = (kRight + kTile - 1) / kTile,
                kTiles = (kLeft + kTile - 1) / kTile * kTilesAcross;
  const int top = task % kTiles / kTilesAcross * kTile, side = task % kTilesAcross * kTile;
  const int height = kLeft - top < kTile ? kLeft - top : kTile,
            width = kRight - side < kTile ? kRight - side : kTile;
  const int64 chunk = task / kTiles, last = (chunk + 1) * a.rows_per_chunk;

  alignas(64) T sums[kHeight][kWidth] = {}, left[kBlock][kHeight] = {}, right[kBlock][kWidth] = {};
  for (int64 row = chunk * a.rows_per_chunk; row < last && row < a.num_rows;) {
    int count = 0;
    for (; count < kBlock && row < last && row < a.num_rows; ++row) {
      PrefetchRow<kLeft>(a.left, row + kBlock), PrefetchRow<kRight>(a.right, row + kBlock);
      if (a.destinations[row / kRowsPerEdge] < 0) continue;
      CopyColumns<kLeft>(left[count], a.left + row * kLeft, top);
      CopyColumns<kRight>(right[count++], a.right + row * kRight, side);
    }
    AddOuter<kRows, kWidth>(left, right, sums[0], count);
  }
  for (int i = 0; i < height; ++i)
    EACH(width) a.partial[(chunk * kLeft + top + i) * kRight + side + c] = sums[i][c];
}
