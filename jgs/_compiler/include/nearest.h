// Finds the `kCount` nearest points of each query. jgs/_neighbors/nearest.py sorts both by their system.
//
// An item is a tile of queries, which share each load of a candidate. A query keeps its nearest points so far
// in ascending order, and only the few candidates that beat the last of those are inserted.
#pragma once

#include "lanes.h"

// A step compares this many queries with this many times `kLanes` points, in 16 registers.
constexpr int kQueries = 4, kBlocks = 4;

template <class T>
struct Clouds {
  struct alignas(16) Tile {
    T at[kQueries];
  };
  const T* points;            // [features, stride]
  const Tile* queries;        // [tiles, features]
  const int *begin, *end;     // for each query, the points of its system
  const int* excluded;        // and the one among them that it skips
  int* found;                 // [queries, kCount], with -1 where there are too few
  int64 stride;
};

// The entry at rank `i * kThreads + Thread()` is this thread's `i`-th. Of equal ones, the earlier stays first.
template <class T, int kCount>
struct Ranking {
  static constexpr int kHeld = (kCount + kThreads - 1) / kThreads;
  T distances[kHeld], worst;
  int places[kHeld];

  JGS_MEMBER void Insert(T distance, int place) {
#ifdef JGS_KERNEL
    const auto previous = [](const auto& held, int i) {
      return __shfl_sync(~0u, Thread() == 31 && i ? held[i - 1] : held[i], (Thread() + 31) % 32);
    };
    for (int i = kHeld - 1; i >= 0; --i) {
      const T before = previous(distances, i);
      const int place_before = previous(places, i);
      const bool moves = (i || Thread()) && distance < before;
      if (distance < distances[i]) distances[i] = moves ? before : distance, places[i] = moves ? place_before : place;
    }
    worst = __shfl_sync(~0u, distances[kHeld - 1], (kCount - 1) % 32);
#else
    if (distance >= worst) return;
    int i = kCount - 1;
    for (; i && distance < distances[i - 1]; --i) distances[i] = distances[i - 1], places[i] = places[i - 1];
    distances[i] = distance, places[i] = place, worst = distances[kCount - 1];
#endif
  }
};

template <class T, int kFeatures, int kCount>
JGS_INLINE void Nearest(const Clouds<T>& a, int tile) {
  Ranking<T, kCount> rankings[kQueries];
  int begin[kQueries], end[kQueries], excluded[kQueries], lowest = kHighest<int>, highest = 0;
  UNROLLED(q, kQueries) {
    const int64 query = int64(tile) * kQueries + q;
    begin[q] = a.begin[query], end[q] = a.end[query], excluded[q] = a.excluded[query];
    if (begin[q] < end[q]) lowest = begin[q] < lowest ? begin[q] : lowest, highest = end[q];
    auto& own = rankings[q];
    own.worst = FromBits(0x7f800000u);  // infinity
    for (int i = 0; i < own.kHeld; ++i) own.distances[i] = own.worst, own.places[i] = -1;
  }
  for (int first = lowest; first < highest; first += kBlocks * kLanes) {
    T sums[kQueries][kBlocks][kOwn] = {};
    const T* points = a.points + first + Thread();
    for (int feature = 0; feature < kFeatures; ++feature, points += a.stride) {
      const auto queries = a.queries[int64(tile) * kFeatures + feature];
      UNROLLED(q, kQueries) UNROLLED(block, kBlocks) EACH(kOwn) {
        const T apart = points[block * kLanes + c] - queries.at[q];
        sums[q][block][c] = MultiplyAdd(apart, apart, sums[q][block][c]);
      }
    }
    UNROLLED(q, kQueries) UNROLLED(block, kBlocks) {
      const int base = first + block * kLanes;
      uint32 votes = Vote([&](int c) {
        const int place = base + Thread() + c;
        return (sums[q][block][c] < rankings[q].worst) & (place >= begin[q]) & (place < end[q]) &
               (place != excluded[q]);
      });
      for (; votes; votes &= votes - 1) {
        rankings[q].Insert(FromLane(sums[q][block], FirstLane(votes)), base + FirstLane(votes));
      }
    }
  }
  UNROLLED(q, kQueries) for (int i = 0; i < rankings[q].kHeld; ++i) {
    const int rank = i * kThreads + Thread();
    if (rank < kCount) a.found[(int64(tile) * kQueries + q) * kCount + rank] = rankings[q].places[i];
  }
}
