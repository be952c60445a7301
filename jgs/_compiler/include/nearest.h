// Finds the `kCount` nearest points of each query. jgs/_neighbors/nearest.py sorts both by their system.
//
// An item is a tile of queries, which share each load of a candidate. A query keeps its nearest points so far
// in ascending order, and only the few candidates that beat the last of those are inserted.
#pragma once

#include "lanes.h"

// A step compares this many queries with this many times `kLanes` points, in 16 registers.
constexpr int kQueries = 4, kBlocks = 4;

struct Clouds {
  struct alignas(16) Tile {
    Real at[kQueries];
  };
  const Real* points;      // [features, stride]
  const Tile* queries;     // [tiles, features]
  const int *begin, *end;  // for each query, the points of its system
  const int* excluded;     // and the one among them that it skips
  int* found;              // [queries, kCount], with -1 where there are too few
  int64 stride;
};

// The entry at rank `i * kThreads + Thread()` is this thread's `i`-th. Of equal ones, the earlier stays
// first.
template <int kCount>
struct Ranking {
  static constexpr int kHeld = (kCount + kThreads - 1) / kThreads;
  Real distances[kHeld], worst;
  int indices[kHeld];

  JGS_MEMBER void Insert(Real distance, int index) {
#ifdef JGS_KERNEL
    const auto previous = [](const auto& held, int i) {
      return __shfl_sync(~0u, Thread() == 31 && i ? held[i - 1] : held[i], (Thread() + 31) % 32);
    };
    for (int i = kHeld - 1; i >= 0; --i) {
      const Real before = previous(distances, i);
      const int index_before = previous(indices, i);
      const bool moves = (i || Thread()) && distance < before;
      if (distance < distances[i])
        distances[i] = moves ? before : distance, indices[i] = moves ? index_before : index;
    }
    worst = __shfl_sync(~0u, distances[kHeld - 1], (kCount - 1) % 32);
#else
    if (distance >= worst) return;
    int i = kCount - 1;
    for (; i && distance < distances[i - 1]; --i)
      distances[i] = distances[i - 1], indices[i] = indices[i - 1];
    distances[i] = distance, indices[i] = index, worst = distances[kCount - 1];
#endif
  }
};

template <int kFeatures, int kCount>
JGS_INLINE void Nearest(const Clouds a, int64 tile) {
  Ranking<kCount> rankings[kQueries];
  int begin[kQueries], end[kQueries], excluded[kQueries], lowest = kHighest<int>, highest = 0;
  UNROLLED(q, kQueries) {
    const int64 query = tile * kQueries + q;
    begin[q] = a.begin[query], end[q] = a.end[query], excluded[q] = a.excluded[query];
    if (begin[q] < end[q]) lowest = begin[q] < lowest ? begin[q] : lowest, highest = end[q];
    auto& ranking = rankings[q];
    ranking.worst = FromBits(0x7f800000u);  // infinity
    for (int i = 0; i < ranking.kHeld; ++i) ranking.distances[i] = ranking.worst, ranking.indices[i] = -1;
  }
  for (int first = lowest; first < highest; first += kBlocks * kLanes) {
    Reals sums[kQueries][kBlocks] = {};
    const Real* points = a.points + first;
    for (int feature = 0; feature < kFeatures; ++feature, points += a.stride) {
      const Clouds::Tile queries = a.queries[tile * kFeatures + feature];
      UNROLLED(q, kQueries) UNROLLED(block, kBlocks) {
        sums[q][block] = AddSquare(sums[q][block], Load(points + block * kLanes) - queries.at[q]);
      }
    }
    UNROLLED(q, kQueries) UNROLLED(block, kBlocks) {
      const int base = first + block * kLanes;
      const Reals distances = sums[q][block];
      const Integers index = base + Lanes();
      uint32 votes = Vote(distances < rankings[q].worst,
                          (index >= begin[q]) & (index < end[q]) & (index != excluded[q]));
      for (; votes; votes &= votes - 1)
        rankings[q].Insert(FromLane(distances, __ffs(votes) - 1), base + __ffs(votes) - 1);
    }
  }
  UNROLLED(q, kQueries) for (int i = 0; i < rankings[q].kHeld; ++i) {
    const int rank = i * kThreads + Thread();
    if (rank < kCount) a.found[(tile * kQueries + q) * kCount + rank] = rankings[q].indices[i];
  }
}
