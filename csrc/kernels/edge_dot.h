// SDDMM. Edges are independent, so a task is a range of positions. The vectors run along the width, or
// along the heads if the width is 1.
#pragma once

#include "indices.h"

namespace jgs {
namespace {

// An edge's two nodes, and its number in the caller's order.
struct Ends {
  int64_t source, destination, edge;
};

// Calls `compute(ends, out)` for the edges that exist, and zeroes the results of the others.
template <class Compute>
JGS_INLINE void ForEachEdge(const EdgeDot& problem, int64_t begin, int64_t end, Compute compute) {
  const int64_t row_bytes = problem.heads * problem.width * problem.element_bytes;
  const int64_t out_bytes = problem.heads * problem.element_bytes;
  // As in the aggregation, about 50 cache lines are in flight.
  const int64_t ahead = row_bytes >= 512 ? 8 : row_bytes >= 256 ? 12 : 24;
  const auto read = [&](int64_t position) JGS_LAMBDA {
    return Ends{problem.source ? ReadIndex(problem.source, position) : 0,
                ReadIndex(problem.destination, position), ReadEdge(problem.edge, position)};
  };
  char* out = static_cast<char*>(problem.out);
  for (int64_t position = begin; position < end; ++position) {
    const Ends next = read(Min(position + ahead, end - 1));
    const auto prefetch = [&](const Array& array, int64_t row) JGS_LAMBDA {
      if (array.data) PrefetchRow(Address(As<char>(array), row * row_bytes), row_bytes);
    };
    prefetch(problem.a, next.source);
    // Reordered edges are grouped by destination, so `b` streams and the results are scattered.
    if (problem.edge) {
      PrefetchRow(Address(out, next.edge * out_bytes), out_bytes);
    } else {
      prefetch(problem.b, next.destination);
    }
    const Ends ends = read(position);
    if (JGS_UNLIKELY(ends.edge >= problem.num_edges)) continue;
    if (JGS_UNLIKELY(ends.destination >= problem.num_destinations ||
                     (problem.source && ends.source >= problem.num_sources))) {
      std::memset(out + ends.edge * out_bytes, 0, out_bytes);
    } else {
      compute(ends, out + ends.edge * out_bytes);
    }
  }
}

template <int kUnitBytes>
void GatherInUnits(const EdgeDot problem, int64_t begin, int64_t end) {
  const int64_t bytes = problem.heads * problem.element_bytes, last = bytes - kUnitBytes;
  ForEachEdge(problem, begin, end, [&](const Ends& ends, char* to) JGS_LAMBDA {
    using Unit = Vector<char, kUnitBytes>;
    const char* from = As<char>(problem.b) + ends.destination * bytes;
    for (int64_t byte = 0; byte < last; byte += kUnitBytes) Store(to + byte, Load<Unit>(from + byte));
    Store(to + last, Load<Unit>(from + last));
  });
}

void Gather(const EdgeDot& problem, int64_t begin, int64_t end) {
  const int64_t bytes = problem.heads * problem.element_bytes;
  if (bytes >= kNarrowBytes) return GatherInUnits<kNarrowBytes>(problem, begin, end);
  (bytes >= 4 ? GatherInUnits<4> : GatherInUnits<2>)(problem, begin, end);
}

template <class T>
void Dot(const EdgeDot problem, int64_t begin, int64_t end) {
  using V = Narrow<T>;
  constexpr int kStep = kLanes<V>;
  const int64_t heads = problem.heads, width = problem.width, row_size = heads * width;
  Integers<V> lane;
  for (int index = 0; index < kStep; ++index) lane[index] = index;
  const auto in_tail = lane < Splat<Integers<V>>(width % kStep);

  // One vector of a[source] * b[destination]. If it is not `whole`, the arrays may end inside it.
  const auto products = [&](const Ends& ends, int64_t offset, bool whole) JGS_LAMBDA {
    const auto read = [&](const Array& array, int64_t index) JGS_LAMBDA {
      const T* from = As<T>(array) + index * row_size + offset;
      return whole ? Load<V>(from) : LoadWithin<V>(from, array.end);
    };
    return read(problem.b, ends.destination) * read(problem.a, ends.source);
  };

  if (width == 1) {
    return ForEachEdge(problem, begin, end, [&](const Ends& ends, char* to) JGS_LAMBDA {
      for (int64_t head = 0; head < heads; head += kStep) {
        StoreFirst(reinterpret_cast<T*>(to) + head, products(ends, head, false), heads - head);
      }
    });
  }
  ForEachEdge(problem, begin, end, [&](const Ends& ends, char* to) JGS_LAMBDA {
    for (int64_t head = 0; head < heads; ++head) {
      const auto at = [&](int64_t offset) JGS_LAMBDA { return products(ends, offset, true); };
      const int64_t stop = (head + 1) * width;
      int64_t offset = head * width;
      V sum{};
      for (; offset + 4 * kStep <= stop; offset += 4 * kStep) {
        sum += (at(offset) + at(offset + kStep)) + (at(offset + 2 * kStep) + at(offset + 3 * kStep));
      }
      for (; offset + kStep <= stop; offset += kStep) sum += at(offset);
      if (offset < stop) sum += in_tail ? products(ends, offset, false) : V{};
      reinterpret_cast<T*>(to)[head] = SumLanes(sum);
    }
  });
}

void RunEdgeDot(const EdgeDot& problem, int64_t begin, int64_t end) {
  if (!problem.a.data) return Gather(problem, begin, end);
  switch (problem.b.type) {
    case Type::kF32: return Dot<float>(problem, begin, end);
    case Type::kF64: return Dot<double>(problem, begin, end);
    // Wrapping arithmetic is the same with and without a sign.
    default: return (problem.element_bytes == 4 ? Dot<uint32_t> : Dot<uint64_t>)(problem, begin, end);
  }
}

}  // namespace
}  // namespace jgs
