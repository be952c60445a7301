// The softmax over each row's edges, and its derivative. A row is summarised and then written while it is
// still in the cache, so memory is passed over once. The pieces of a long row are summarised side by side,
// and written by their merge.
//
// Each vector of features is treated by itself. A row also fills the positions up to the next row, so that
// every edge gets a value without a zero fill beforehand.
#pragma once

#include "indices.h"
#include "vector_math.h"

namespace jgs {
namespace {

// Up to one vector of every edge's features, and the positions `begin <= k < end` of the ordering.
template <class T>
struct Slice {
  using V = Narrow<T>;
  // About as many cache lines in flight as cover the latency of memory.
  static constexpr int64_t kAhead = 24;

  const SegmentSoftmax& problem;
  int64_t begin, end, offset;

  JGS_INLINE V Read(const Array& array, int64_t edge) const {
    return LoadWithin<V>(As<T>(array) + edge * problem.row_size + offset, array.end);
  }

  // Calls `visit(edge)` for the edges that exist. The first pass over an unsorted list prefetches.
  template <bool kFirstPass, class Visit>
  JGS_INLINE void ForEach(Visit visit) const {
    const Rows& rows = problem.rows;
    for (int64_t position = begin; position < end; ++position) {
      if (kFirstPass && rows.edge) {
        const int64_t ahead = ReadIndex(rows.edge, Min(position + kAhead, rows.num_edges - 1));
        const int64_t index = ahead * problem.row_size + offset;
        Prefetch(Address(As<T>(problem.values), index));
        Prefetch(Address(static_cast<T*>(problem.out), index));
        if (problem.tangent.data) Prefetch(Address(As<T>(problem.tangent), index));
      }
      if (const Link link = ReadLink(rows, position); Exists(rows, link)) visit(link.edge);
    }
  }

  // Stores `value(edge)` for the edges that exist, and 0 for the others.
  template <class Value>
  JGS_INLINE void Write(Value value) const {
    for (int64_t position = begin; position < end; ++position) {
      const Link link = ReadLink(problem.rows, position);
      if (JGS_UNLIKELY(link.edge >= problem.rows.num_edges)) continue;
      T* to = static_cast<T*>(problem.out) + link.edge * problem.row_size + offset;
      StoreFirst(to, Exists(problem.rows, link) ? value(link.edge) : V{}, problem.row_size - offset);
    }
  }
};

// exp(score - top) / total. A row of only -inf is shifted by 0 and has the total 0.
template <class T>
struct Probabilities {
  using V = Narrow<T>;
  V top, total;

  static JGS_INLINE V Shift(V top) { return top == -kInfinity<T> ? V{} : top; }

  static JGS_INLINE Probabilities Of(const Slice<T>& slice) {
    const Array& scores = slice.problem.values;
    V top = Splat<V>(-kInfinity<T>), total{};
    slice.template ForEach<true>([&](int64_t edge) { top = Better<true>(slice.Read(scores, edge), top); });
    const V shift = Shift(top);
    slice.template ForEach<false>([&](int64_t edge) { total += Exp(slice.Read(scores, edge) - shift); });
    return {top, total};
  }

  JGS_INLINE void Add(const Probabilities& other) {
    const V both = Better<true>(other.top, top), shift = Shift(both);
    total = total * Exp(top - shift) + other.total * Exp(other.top - shift);
    top = both;
  }

  JGS_INLINE void Write(const Slice<T>& slice) const {
    const V shift = Shift(top), scale = T(1) / (total == 0 ? Splat<V>(1) : total);
    slice.Write([&](int64_t edge) { return Exp(slice.Read(slice.problem.values, edge) - shift) * scale; });
  }
};

// probability * (tangent - expected), where `expected` is the row's sum of probability * tangent.
template <class T>
struct Derivative {
  using V = Narrow<T>;
  V expected;

  static JGS_INLINE Derivative Of(const Slice<T>& slice) {
    const SegmentSoftmax& problem = slice.problem;
    V sum{};
    slice.template ForEach<true>(
        [&](int64_t edge) { sum += slice.Read(problem.values, edge) * slice.Read(problem.tangent, edge); });
    return {sum};
  }

  JGS_INLINE void Add(const Derivative& other) { expected += other.expected; }

  JGS_INLINE void Write(const Slice<T>& slice) const {
    const SegmentSoftmax& problem = slice.problem;
    slice.Write([&](int64_t edge) {
      return slice.Read(problem.values, edge) * (slice.Read(problem.tangent, edge) - expected);
    });
  }
};

// A piece's carry is one Summary for each vector of features.
template <class T, class Summary>
struct SoftmaxRows {
  static constexpr int64_t kStep = kLanes<Narrow<T>>;

  static int64_t CarryBytes(const SegmentSoftmax& problem) {
    return (problem.row_size + kStep - 1) / kStep * sizeof(Summary);
  }

  static RowKernel<SegmentSoftmax> Kernel(const SegmentSoftmax& problem) {
    return {Walk, Merge, CarryBytes(problem), 0};
  }

  static void Walk(const SegmentSoftmax& given, const RowTask& task, void*) {
    const SegmentSoftmax problem = given;  // a copy, which no store can alias
    for (int64_t row = task.first_row; row < task.last_row; ++row) {
      const Positions positions(problem.rows, task, row);
      for (int64_t offset = 0; offset < problem.row_size; offset += kStep) {
        const Slice<T> slice{problem, positions.begin, positions.end, offset};
        const Summary summary = Summary::Of(slice);
        if (task.carry) {
          std::memcpy(static_cast<char*>(task.carry) + offset / kStep * sizeof summary, &summary,
                      sizeof summary);
        } else {
          summary.Write(slice);
        }
      }
      if (!task.carry) FillAround(problem, row, positions);
    }
  }

  static void Merge(const SegmentSoftmax& given, int64_t row, const char* carries, int64_t pieces, void*) {
    const SegmentSoftmax problem = given;
    const Positions positions(problem.rows, {row, row + 1, 0, problem.rows.num_edges, nullptr}, row);
    for (int64_t offset = 0; offset < problem.row_size; offset += kStep) {
      const auto carry = [&](int64_t piece) {
        Summary summary;
        std::memcpy(&summary, carries + piece * CarryBytes(problem) + offset / kStep * sizeof summary,
                    sizeof summary);
        return summary;
      };
      Summary summary = carry(0);
      for (int64_t piece = 1; piece < pieces; ++piece) summary.Add(carry(piece));
      summary.Write({problem, positions.begin, positions.end, offset});
    }
    FillAround(problem, row, positions);
  }

  static JGS_INLINE void FillAround(const SegmentSoftmax& problem, int64_t row, const Positions& positions) {
    const Rows& rows = problem.rows;
    const int64_t next = row + 1 < rows.num_rows ? rows.start[row + 1] : rows.num_edges;
    if (row == 0) Fill(problem, 0, positions.begin);
    if (JGS_UNLIKELY(positions.end < next)) Fill(problem, positions.end, next);
  }

  // Writes the positions that belong to no row. Padding gets 0. If `sorted=True` was passed for edges that
  // are not sorted, every row is empty, so the real edges come here too, and they get NaN.
  static void Fill(const SegmentSoftmax& problem, int64_t begin, int64_t end) {
    for (int64_t position = begin; position < Min(end, problem.rows.num_edges); ++position) {
      const int64_t edge = ReadEdge(problem.rows.edge, position);
      if (edge >= problem.rows.num_edges) continue;
      const T value = problem.destination[edge] < 0 ? 0 : kNan<T>;
      T* to = static_cast<T*>(problem.out) + edge * problem.row_size;
      for (int64_t feature = 0; feature < problem.row_size; ++feature) to[feature] = value;
    }
  }
};

template <class T>
RowKernel<SegmentSoftmax> ChooseSummary(const SegmentSoftmax& problem) {
  if (problem.tangent.data) return SoftmaxRows<T, Derivative<T>>::Kernel(problem);
  return SoftmaxRows<T, Probabilities<T>>::Kernel(problem);
}

RowKernel<SegmentSoftmax> ChooseSoftmax(const SegmentSoftmax& problem) {
  return problem.values.type == Type::kF32 ? ChooseSummary<float>(problem) : ChooseSummary<double>(problem);
}

}  // namespace
}  // namespace jgs
