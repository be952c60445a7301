// What the handlers hand to the kernels. jgs/_structure and jgs/_backends/base.py explain every array.
//
// Plain data only: code built for different instruction sets includes this file, and the linker would keep
// an arbitrary one of the copies of an inline function.
#pragma once

#include <cstdint>

namespace jgs {

enum class Type { kF16, kBF16, kF32, kF64, kS32, kS64, kU32, kU64 };
enum class Reduce { kSum, kMean, kMax, kMin };  // in the order of REDUCTIONS in cpu/backend.py

// A row-major operand; `data` is null if it is absent.
struct Array {
  const void* data;
  const void* end;
  Type type;
};

// The edges grouped by destination, as in CSR: a row has the positions `start[row] <= k < stop[row]`. The
// kernels check every index that they read, so no value in these arrays can make them leave an operand.
struct Rows {
  const int32_t* start;
  const int32_t* stop;
  const int32_t* source;  // null for segment ids
  const int32_t* edge;    // null if positions are in the caller's order
  const int32_t* node;    // whose edges each row holds; null if that is the row's number
  int64_t num_rows, num_sources, num_edges;
};

// Columns in each panel of the matrix that follows an aggregation; PANEL_WIDTH in cpu/backend.py.
constexpr int64_t kPanelWidth = 32;

// SpMM: reduces each row's terms, values[source or edge, head, d] * weights[edge, head].
struct Aggregate {
  Rows rows;
  Array values, weights;  // `weights` is optional
  bool gathers;           // whether `values` has a row for each source, and not for each edge
  int64_t heads, width;
  Reduce reduce;
  Type accumulator, out_type;
  const void* empty_value;
  const void* panels;  // [panels, width, kPanelWidth] to multiply the rows by, or null
  int64_t out_width;
  void* out;
  void* ties;  // null unless they are counted
};

// SDDMM: sum(a[source] * b[destination]) over the width, for each edge and head. Without `a`, it gathers `b`.
struct EdgeDot {
  const int32_t* source;  // null without `a`
  const int32_t* destination;
  const int32_t* edge;  // null if positions are in the caller's order
  int64_t num_sources, num_destinations, num_edges;
  Array a, b;
  int64_t heads, width;
  int64_t element_bytes;
  void* out;
};

// The softmax of `values` over each row. With `tangent`, the derivative of the softmax that gave `values`.
struct SegmentSoftmax {
  Rows rows;
  const int32_t* destination;  // of each edge in the caller's order; negative for padding
  Array values, tangent;       // [edges, row_size]
  int64_t row_size;
  void* out;
};

// Whole rows or, if `carry` is set, the positions `begin <= k < end` of one long row.
struct RowTask {
  int64_t first_row, last_row;
  int64_t begin, end;
  void* carry;
};

// A long row is cut into pieces, and a piece's carry is the memory for its partial result. `walk` finishes
// whole rows or fills one carry. `merge` finishes a row from the carries of its pieces, which lie
// `carry_bytes` apart. Each worker has its own `scratch`.
template <class Problem>
struct RowKernel {
  void (*walk)(const Problem&, const RowTask&, void* scratch);
  void (*merge)(const Problem&, int64_t row, const char* carries, int64_t pieces, void* scratch);
  int64_t carry_bytes, scratch_bytes;
};

struct Kernels {
  const char* instruction_set;
  RowKernel<Aggregate> (*aggregate)(const Aggregate&);
  RowKernel<SegmentSoftmax> (*softmax)(const SegmentSoftmax&);
  void (*edge_dot)(const EdgeDot&, int64_t begin, int64_t end);
};

// kernels/kernels.cc is compiled once for each of these.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

// The best that this machine runs and JGS_CPU_ISA allows.
const Kernels& ChosenKernels();

}  // namespace jgs
