// Reads index arrays without trusting them.
#pragma once

#include "../problems.h"
#include "simd.h"

namespace jgs {
namespace {

// Negative indices become too large, so one comparison checks both ends of a range.
JGS_INLINE int64_t ReadIndex(const int32_t* indices, int64_t position) { return uint32_t(indices[position]); }

JGS_INLINE int64_t ReadEdge(const int32_t* edges, int64_t position) {
  return edges ? ReadIndex(edges, position) : position;
}

// The edge at a position of a row: its source, and its number in the caller's order.
struct Link {
  int64_t source, edge;
};

JGS_INLINE Link ReadLink(const Rows& rows, int64_t position) {
  return {rows.source ? ReadIndex(rows.source, position) : 0, ReadEdge(rows.edge, position)};
}

// False for padding.
JGS_INLINE bool Exists(const Rows& rows, const Link& link) {
  return (!rows.source || link.source < rows.num_sources) && link.edge < rows.num_edges;
}

// The positions of a row that a task covers.
struct Positions {
  JGS_INLINE Positions(const Rows& rows, const RowTask& task, int64_t row)
      : begin(Max<int64_t>(rows.start[row], task.begin)),
        end(Max(begin, Min<int64_t>(rows.stop[row], task.end))) {}

  int64_t begin, end;
};

// If `sorted=True` was passed under jit for edges that are not sorted, each row ends before it starts, and
// gives NaN.
JGS_INLINE bool IsVoid(const Rows& rows, int64_t row) { return rows.stop[row] < rows.start[row]; }

template <class T>
JGS_INLINE const T* As(const Array& array) {
  return static_cast<const T*>(array.data);
}

}  // namespace
}  // namespace jgs
