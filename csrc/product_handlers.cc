// The handlers of the two sparse products, aggregate and edge_dot. cpu/backend.py lists their operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Edges in one task of edge_dot, at most: enough to make the cold start of its prefetching negligible.
constexpr int64_t kEdgeDotTaskEdges = 8192;
// A core does about this many multiply-adds of a matrix product while it could touch one operand in memory.
constexpr int64_t kMultiplyAddsPerElement = 8;

// Takes the operands x and weight. The first of them that is present may have a half type.
Product ReadProduct(Buffers& buffers, const Aggregate& problem) {
  const Buffer x = buffers.Operand(), weight = buffers.Operand();
  const int64_t weights = problem.rows.num_edges * problem.heads;
  const bool has_x = Size(x) > 0;
  const Type type = TypeOf(has_x ? x : weight);
  Require(AccumulatorOf(type) == problem.accumulator && (has_x ? !!problem.rows.source : problem.width == 1), "x");
  if (!has_x) return {ReadArray(weight, type, weights, "weight"), Place::kEdge, {}};
  return {ReadArray(x, type, problem.rows.num_sources * problem.heads * problem.width, "x"), Place::kSource,
          OptionalArray(weight, problem.accumulator, weights, "weight")};
}

ffi::Future HandleAggregate(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                            int64_t num_sources, int64_t num_edges, int64_t heads, int64_t width,
                            int64_t reduce) {
  Buffers buffers(operands, results);
  const Buffer out = buffers.Result();
  Require(0 <= reduce && reduce <= int64_t(Reduce::kMin), "reduce");
  Require(heads > 0 && width > 0, "the width");
  Aggregate problem{};
  problem.heads = heads;
  problem.width = width;
  problem.reduce = Reduce(reduce);
  problem.out_type = TypeOf(out);
  problem.accumulator = AccumulatorOf(problem.out_type);
  problem.rows = ReadRows(buffers, num_sources, num_edges);
  const int64_t num_rows = problem.rows.num_rows, row_size = heads * width;
  problem.term = ReadProduct(buffers, problem);
  problem.empty_value = Data(buffers.Operand(), problem.accumulator, 1, "empty_value");
  problem.out_width = Extent(out, 1);
  problem.panels = OptionalData(buffers.Operand(), problem.out_type,
                                CeilDiv(problem.out_width, kPanelWidth) * kPanelWidth * row_size, "kernel");
  problem.out =
      Data(out, problem.out_type, num_rows * (problem.panels ? problem.out_width : row_size), "the result");
  problem.ties = OptionalData(buffers.Result(), problem.accumulator, num_rows * row_size, "ties");

  const bool is_float = IsFloat(problem.accumulator), is_extreme = problem.reduce >= Reduce::kMax;
  Require(problem.term.values.data && num_edges > 0 && num_rows > 0, "an empty problem");
  Require(!problem.ties || (is_float && is_extreme), "ties");
  Require(!problem.panels || IsFloat(problem.out_type), "kernel");
  Require(!problem.rows.place || !(problem.panels || problem.ties), "place");
  Require(is_float || problem.reduce != Reduce::kMean, "reduce");

  int64_t bytes = row_size * ElementBytes(out);
  if (problem.panels) {
    const double share_of_rows = double(num_rows) / double(num_rows + num_edges);
    bytes += int64_t(share_of_rows * double(bytes * problem.out_width / kMultiplyAddsPerElement));
  }
  return RunRows(pool, problem, ChosenKernels().aggregate(problem), bytes);
}

ffi::Future HandleEdgeDot(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          int64_t num_sources, int64_t num_destinations, int64_t heads, int64_t width) {
  Buffers buffers(operands, results);
  const Buffer out = buffers.Result();
  const int64_t num_edges = Extent(out, 0);
  const Type type = TypeOf(out);
  RequireCount(num_sources, "the number of sources");
  RequireCount(num_destinations, "the number of destinations");
  RequireCount(num_edges, "the number of edges");
  Require(heads > 0 && width > 0, "the width");
  const EdgeDot problem{OptionalData<int32_t>(buffers.Operand(), Type::kS32, num_edges, "source"),
                        Data<int32_t>(buffers.Operand(), Type::kS32, num_edges, "destination"),
                        OptionalData<int32_t>(buffers.Operand(), Type::kS32, num_edges, "edge"),
                        num_sources,
                        num_destinations,
                        num_edges,
                        OptionalArray(buffers.Operand(), type, num_sources * heads * width, "a"),
                        ReadArray(buffers.Operand(), type, num_destinations * heads * width, "b"),
                        heads,
                        width,
                        ElementBytes(out),
                        Data(out, type, num_edges * heads, "the result")};
  Require(problem.source || !problem.a.data, "source");
  Require(problem.a.data ? AccumulatorOf(type) == type : width == 1, "a");

  const int64_t workers = CountWorkers(pool, num_edges, heads * width * problem.element_bytes);
  const int64_t step =
      std::clamp<int64_t>(num_edges / (workers * RowSchedule::kTasksPerWorker), 1, kEdgeDotTaskEdges);
  return RunTasks(pool, workers, CeilDiv(num_edges, step), 0, [=](int64_t task, void*) {
    ChosenKernels().edge_dot(problem, task * step, std::min(num_edges, (task + 1) * step));
  });
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_aggregate, jgs::HandleAggregate,
            .RemainingArgs()
                .RemainingRets()
                .Attr<int64_t>("num_sources")
                .Attr<int64_t>("num_edges")
                .Attr<int64_t>("heads")
                .Attr<int64_t>("width")
                .Attr<int64_t>("reduce"));

JGS_HANDLER(jgs_cpu_edge_dot, jgs::HandleEdgeDot,
            .RemainingArgs()
                .RemainingRets()
                .Attr<int64_t>("num_sources")
                .Attr<int64_t>("num_destinations")
                .Attr<int64_t>("heads")
                .Attr<int64_t>("width"));
