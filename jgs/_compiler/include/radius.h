// The three passes that list the pairs of close points. jgs/_neighbors/bins.py explains the grid.
//
// An item is a point, in the order of the buckets, so that neighbouring items read the same candidates.
// The first pass counts its edges, and once XLA has added up the counts, the second writes them. A row
// ascends by step and then by source, so the third finds each edge's reverse by bisection.
//
// On a GPU a point gets a warp only in the third pass. In the others the warp would spend most of its time on
// repeating the point's bookkeeping in every thread, so there `kParts` threads share its columns of bins.
// Their stores are scattered, so the first pass sets all shifts to zero, and the second writes the others.
#pragma once

#include "lanes.h"

// The rows of `Grid.labels`.
enum Label { kBin, kSystem = 3, kIndex, kWraps };

JGS_INLINE int64 Key(int step, int source) { return int64(uint64(step) << 32) | source; }

// Gives a bit for each of the next `count` candidates, up to 32, that passes both tests. A test gets a
// function that loads the candidate's entry from an array.
template <class Near, class Belongs>
JGS_INLINE uint32 Sift(int count, Near is_near, Belongs belongs) {
  const uint32 all = ~0u >> (32 - count);
  uint32 votes = 0;
#ifdef JGS_KERNEL
  const auto at = [](int64 c) { return [c](const auto* row) { return Read(row + c); }; };
  _Pragma("unroll 1") for (int64 first = 0; first < count; first += 8) {
    uint32 some = 0;
    EACH(8) some |= uint32(is_near(at(first + c))) << c;
    votes |= some << first;
  }
  for (uint32 rest = votes & all; rest; rest &= rest - 1) {
    if (!belongs(at(__ffs(rest) - 1))) votes ^= rest & -rest;
  }
#else
  for (int pair = 0; pair < count; pair += 2 * kLanes) {  // Fewer turns leave fewer branches to mispredict.
    UNROLLED(i, 2) {
      const int first = pair + i * kLanes;
      const auto at = [first](const auto* row) { return Load(row + first); };
      votes |= Vote(is_near(at), belongs(at)) << first;
    }
  }
#endif
  return votes & all;
}

#ifndef __CUDACC__
#define __popc __builtin_popcount
#endif

// Rows lie in the order of the indices, and so at random. A CPU fetches the start of those that come next.
template <int kCount = 64, class T>
JGS_INLINE void Prefetch(const T* row) {
#ifndef JGS_KERNEL
  PrefetchRow<kCount>(row, 0);
#endif
}

// A bin on one axis, `step` bins from the point's own, in the periodic image `image`.
struct Cursor {
  int step, bin, image;

  JGS_MEMBER void Advance(int by, int num_bins) {
    step += by, bin += by;
    if (bin == num_bins) bin = 0, ++image;
  }
};

struct Search {
  const Real* coordinates;
  const int *labels, *first, *last;
  const Real *basis, *squared_radius;
  const int *transform, *num_bins, *reach;
  const int *start, *count, *zeros;  // The count is negative if the list is void.
  int *degree, *shifts;              // `degree` and `start` go by parts of rows. `shifts` is `zeros`.
  int64* keys;
  int64 stride, num_points, num_cells, bucket_bits, max_edges;

  JGS_MEMBER int At(int label, int point) const { return labels[label * stride + point]; }
};

template <bool kFills, int kDimensions, int kParts>
JGS_INLINE void Walk(const Search a, int64 item) {
  const int part = kParts > 1 ? item / a.num_points : 0, point = item - part * a.num_points;
  const int system = a.At(kSystem, point), cell = a.num_cells > 1 ? system : 0;
  const int64 entry = int64(a.At(kIndex, point)) * kParts + part;
  if (!kFills) {
    constexpr int kRun = kThreads == 1 ? 256 : 1;  // A GPU's threads write side by side.
    const int64 size = a.max_edges * kDimensions;
    for (int64 first = item * kRun; first < size; first += a.num_points * kParts * kRun) {
      const int length = size - first < kRun ? size - first : kRun;
      EACH(length) a.shifts[first + c] = 0;
    }
  }
  if (kFills && *a.count < 0) return;
  if (system < 0) {
    if (!kFills) a.degree[entry] = 0;
    return;
  }
  const Real *const basis = a.basis + 9ll * cell, limit = *a.squared_radius;
  const int* const transform = a.transform + 9ll * cell;
  Real center[3];
  int num_bins[3], reach[3], wraps[3];
  Cursor lowest[3];
  UNROLLED(d, 3) {
    center[d] = a.coordinates[d * a.stride + point], wraps[d] = a.At(kWraps + d, point);
    num_bins[d] = a.num_bins[3ll * cell + d], reach[d] = a.reach[3ll * cell + d];
    const int bin = a.At(kBin + d, point) - reach[d], image = bin < 0 ? (bin + 1) / num_bins[d] - 1 : 0;
    lowest[d] = {-reach[d], bin - image * num_bins[d], image};
  }
  if (kFills && kThreads == 1) Prefetch(a.keys + a.start[a.At(kIndex, point + 1)]);
  const int num_buckets = 1 << a.bucket_bits, columns = (2 * reach[1] + 1) * (2 * reach[2] + 1);
  const int begin = part * columns / kParts - columns / 2, stop = (part + 1) * columns / kParts - columns / 2;
  int64 edge = kFills ? a.start[entry] : 0;
  for (Cursor z = lowest[2]; z.step <= reach[2]; z.Advance(1, num_bins[2])) {
    for (Cursor y = lowest[1]; y.step <= reach[1]; y.Advance(1, num_bins[1])) {
      const int column = z.step * (2 * reach[1] + 1) + y.step;
      if (kParts > 1 && (column < begin || column >= stop)) continue;
      const uint32 hash = system * 0xd1b54a33u + y.bin * 0xabc98389u + z.bin * 0x8cb92ba7u;  // as in bins.py
      // Bins that follow each other along x lie in consecutive buckets, and are searched together.
      int length;
      for (Cursor x = lowest[0]; x.step <= reach[0]; x.Advance(length, num_bins[0])) {
        const int bucket = ((hash >> (32 - a.bucket_bits)) + x.bin) & (num_buckets - 1);
        length = reach[0] + 1 - x.step;
        if (length > num_bins[0] - x.bin) length = num_bins[0] - x.bin;
        if (length > num_buckets - bucket) length = num_buckets - bucket;
        const int itself = x.image | y.image | z.image ? -1 : point, end = a.last[bucket + length - 1];
        const int step = column * (2 * reach[0] + 1) + x.step - x.bin;  // before a candidate's bin is added
        Real offset[3];
        UNROLLED(d, 3) offset[d] = x.image * basis[d] + y.image * basis[3 + d] + z.image * basis[6 + d];
        int shift[3];
        UNROLLED(d, 3)
        shift[d] =
            x.image * transform[d] + y.image * transform[3 + d] + z.image * transform[6 + d] + wraps[d];
        _Pragma("unroll 1") for (int first = a.first[bucket]; first < end; first += 32) {
          // The reverse edge has each term with the other sign, so both are found or neither is.
          const auto is_near = [&](auto at) {
            Reals squared = {};
            UNROLLED(d, 3) {
              squared = AddSquare(squared, at(a.coordinates + d * a.stride + first) - center[d] + offset[d]);
            }
            return squared < limit;
          };
          const auto is_in_bins = [&](auto at) {  // A bucket may also hold other bins.
            const auto label = [&](int row) { return at(a.labels + row * a.stride + first); };
            return (label(kBin) >= x.bin) & (label(kBin) < x.bin + length) & (label(kBin + 1) == y.bin) &
                   (label(kBin + 2) == z.bin) & (label(kSystem) == system);
          };
          uint32 votes = Sift(end - first < 32 ? end - first : 32, is_near, is_in_bins);
          if (uint32(itself - first) < 32) votes &= ~(1u << (itself - first));
          if (!kFills) edge += __popc(votes);
          for (; kFills && votes; votes &= votes - 1, ++edge) {
            const int other = first + __ffs(votes) - 1;
            int found[kDimensions];  // A load that follows a store would wait for it.
            UNROLLED(d, kDimensions) found[d] = shift[d] - a.At(kWraps + d, other);
            a.keys[edge] = Key(step + a.At(kBin, other), a.At(kIndex, other));
            if (!(found[0] | found[1] | found[kDimensions - 1])) continue;
            UNROLLED(d, kDimensions) {
              if (kThreads == 1 || found[d]) a.shifts[edge * kDimensions + d] = found[d];
            }
          }
        }
      }
    }
  }
  if (!kFills) a.degree[entry] = edge < kHighest<int> ? edge : kHighest<int>;
}

struct Pairing {
  const int *order, *start, *degree, *count;
  const int64* keys;
  int *sources, *destinations, *reverse;
  int64 num_points, max_edges;
};

JGS_INLINE void Pair(const Pairing a, int64 point) {
  // Each point writes its share of the padding. A void list has loops at point 0 instead.
  const int count = *a.count, used = count < 0 ? 0 : count, row = a.order[point];
  const uint32 share = (uint32(a.max_edges - used) + uint32(a.num_points) - 1) / uint32(a.num_points);
  const int64 rest = used + share * point;
  for (int64 edge = rest + Thread(); edge < rest + share && edge < a.max_edges; edge += kThreads) {
    a.sources[edge] = a.destinations[edge] = count < 0 ? 0 : -1, a.reverse[edge] = edge;
  }
  if (count < 0) return;

  const int start = a.start[row], stop = start + a.degree[row];
  if (kThreads == 1 && point + 1 < a.num_points) {
    const int next = a.start[a.order[point + 1]];
    Prefetch(a.keys + next), Prefetch(a.sources + next), Prefetch(a.destinations + next),
        Prefetch(a.reverse + next);
  }
  for (int64 edge = start + Thread(); edge < stop; edge += kThreads) {
    a.sources[edge] = int(a.keys[edge]), a.destinations[edge] = row;
    if (kThreads == 1 && a.keys[edge] > row) {
      const int other = a.start[a.sources[edge]];
      Prefetch<40>(a.keys + other), Prefetch<32>(a.reverse + other);
    }
  }
  // Of two edges that are each other's reverse, the one in the upper half of its row writes both entries.
  // A CPU advances several bisections together, so that their loads overlap.
  constexpr int kAtOnce = kThreads == 1 ? 4 : 1;
  for (int top = stop - 1 - Thread(); top >= start && a.keys[top] > row; top -= kThreads * kAtOnce) {
    int edge[kAtOnce];
    uint64 length[kAtOnce], lengths = 0;
    int64 wanted[kAtOnce];
    const int64* found[kAtOnce];
    UNROLLED(i, kAtOnce) {
      edge[i] = top - i >= start && a.keys[top - i] > row ? top - i : top;
      const int source = a.keys[edge[i]];
      found[i] = a.keys + a.start[source], lengths |= (length[i] = a.degree[source]) - 1;
      wanted[i] = Key(-(a.keys[edge[i]] >> 32), row);
    }
    for (; lengths; lengths /= 2) UNROLLED(i, kAtOnce) {
        const uint64 half = length[i] / 2;
        found[i] += half & -uint64(found[i][half] <= wanted[i]), length[i] -= half;
      }
    UNROLLED(i, kAtOnce) a.reverse[edge[i]] = found[i] - a.keys, a.reverse[found[i] - a.keys] = edge[i];
  }
}
