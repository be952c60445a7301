// The handlers of the kernels in kernels/. jgs/_backends/cpu/backend.py lists their operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Edges in one task of edge_dot, at most: enough to make the cold start of its prefetching negligible.
constexpr int64_t kEdgeDotTaskEdges = 8192;
// A core does about this many multiply-adds of a matrix product while it could touch one operand in memory.
constexpr int64_t kMultiplyAddsPerElement = 8;
// An edge of a softmax takes about this many times as long as one of a plain sum.
constexpr int64_t kSoftmaxCost = 3;

// Takes the operands x and weight. The first of them that is present may have a half type.
void ReadTerms(Call& call, Aggregate& problem) {
  const Buffer x = call.Operand(), weight = call.Operand();
  const int64_t weights = problem.rows.num_edges * problem.heads;
  problem.gathers = Size(x) > 0;
  const Type type = TypeOf(problem.gathers ? x : weight);
  Require(AccumulatorOf(type) == problem.accumulator, "x");
  Require(problem.gathers ? !!problem.rows.source : problem.width == 1, "x");
  if (problem.gathers) {
    problem.values = ReadArray(x, type, problem.rows.num_sources * problem.heads * problem.width, "x");
    problem.weights = OptionalArray(weight, problem.accumulator, weights, "weight");
  } else {
    problem.values = ReadArray(weight, type, weights, "weight");
  }
}

ffi::Future HandleAggregate(Call& call) {
  const Buffer out = call.Result();
  Aggregate problem{};
  problem.heads = call.Number("heads");
  problem.width = call.Number("width");
  problem.reduce = Reduce(call.Count("reduce"));
  Require(problem.reduce <= Reduce::kMin, "reduce");
  Require(problem.heads > 0 && problem.width > 0, "the width");
  problem.out_type = TypeOf(out);
  problem.accumulator = AccumulatorOf(problem.out_type);
  const int64_t num_edges = call.Count("num_edges");
  problem.rows = ReadRows(call, call.Count("num_sources"), num_edges);
  const int64_t num_rows = problem.rows.num_rows, row_size = problem.heads * problem.width;
  ReadTerms(call, problem);
  problem.empty_value = Data(call.Operand(), problem.accumulator, 1, "empty_value");
  problem.out_width = Extent(out, 1);
  problem.panels = OptionalData(call.Operand(), problem.out_type,
                                CeilDiv(problem.out_width, kPanelWidth) * kPanelWidth * row_size, "kernel");
  problem.out =
      Data(out, problem.out_type, num_rows * (problem.panels ? problem.out_width : row_size), "the result");
  problem.ties = OptionalData(call.Result(), problem.accumulator, num_rows * row_size, "ties");

  const bool is_float = IsFloat(problem.accumulator), is_extreme = problem.reduce >= Reduce::kMax;
  Require(problem.values.data && num_edges > 0 && num_rows > 0, "an empty problem");
  Require(!problem.ties || (is_float && is_extreme), "ties");
  Require(!problem.panels || IsFloat(problem.out_type), "kernel");
  Require(!problem.rows.node || !(problem.panels || problem.ties), "node");
  Require(is_float || problem.reduce != Reduce::kMean, "reduce");

  int64_t bytes = row_size * ElementBytes(out);
  if (problem.panels) {
    const double share_of_rows = double(num_rows) / double(num_rows + num_edges);
    bytes += int64_t(share_of_rows * double(bytes * problem.out_width / kMultiplyAddsPerElement));
  }
  return RunRows(call.pool, problem, ChosenKernels().aggregate(problem), bytes);
}

ffi::Future HandleEdgeDot(Call& call) {
  const Buffer out = call.Result();
  const int64_t num_edges = Extent(out, 0);
  const Type type = TypeOf(out);
  const int64_t num_sources = call.Count("num_sources"), num_destinations = call.Count("num_destinations");
  const int64_t heads = call.Number("heads"), width = call.Number("width");
  RequireCount(num_edges, "the number of edges");
  Require(heads > 0 && width > 0, "the width");
  const EdgeDot problem{OptionalData<int32_t>(call.Operand(), Type::kS32, num_edges, "source"),
                        Data<int32_t>(call.Operand(), Type::kS32, num_edges, "destination"),
                        OptionalData<int32_t>(call.Operand(), Type::kS32, num_edges, "edge"),
                        num_sources,
                        num_destinations,
                        num_edges,
                        OptionalArray(call.Operand(), type, num_sources * heads * width, "a"),
                        ReadArray(call.Operand(), type, num_destinations * heads * width, "b"),
                        heads,
                        width,
                        ElementBytes(out),
                        Data(out, type, num_edges * heads, "the result")};
  Require(problem.source || !problem.a.data, "source");
  Require(problem.a.data ? AccumulatorOf(type) == type : width == 1, "a");

  const int64_t workers = CountWorkers(call.pool, num_edges, heads * width * problem.element_bytes);
  const int64_t step =
      std::clamp<int64_t>(num_edges / (workers * RowSchedule::kTasksPerWorker), 1, kEdgeDotTaskEdges);
  return RunTasks(call.pool, workers, CeilDiv(num_edges, step), 0, [=](int64_t task, void*) {
    ChosenKernels().edge_dot(problem, task * step, std::min(num_edges, (task + 1) * step));
  });
}

ffi::Future HandleSoftmax(Call& call) {
  const Buffer out = call.Result();
  const Type type = TypeOf(out);
  const int64_t num_edges = Extent(out, 0), row_size = Extent(out, 1), size = num_edges * row_size;
  const SegmentSoftmax problem{ReadRows(call, call.Count("num_sources"), num_edges),
                               Data<int32_t>(call.Operand(), Type::kS32, num_edges, "destination"),
                               ReadArray(call.Operand(), type, size, "values"),
                               OptionalArray(call.Operand(), type, size, "tangent"),
                               row_size,
                               Data(out, type, size, "the result")};
  Require(IsFloat(type), "the result");
  Require(size > 0 && problem.rows.num_rows > 0, "an empty problem");
  return RunRows(call.pool, problem, ChosenKernels().softmax(problem),
                 kSoftmaxCost * row_size * ElementBytes(out));
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_aggregate, jgs::HandleAggregate);
JGS_HANDLER(jgs_cpu_edge_dot, jgs::HandleEdgeDot);
JGS_HANDLER(jgs_cpu_softmax, jgs::HandleSoftmax);
