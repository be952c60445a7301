// The handlers of the two sparse products, aggregate and edge_dot. cpu/backend.py lists their operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Edges in one task of edge_dot, at most: enough to make the cold start of its prefetching negligible.
constexpr int64_t kEdgeDotTaskEdges = 8192;
// A core does about this many multiply-adds of a matrix product while it could touch one operand in memory.
constexpr int64_t kMultiplyAddsPerElement = 8;

struct Shape {
  int64_t num_sources, num_destinations, num_edges, heads, width;
  Type accumulator;

  int64_t Size(Place place) const {
    if (place == Place::kEdge) return num_edges * heads;
    return (place == Place::kSource ? num_sources : num_destinations) * heads * width;
  }
};

// Takes the operands x and weight. The first of them that is present may have a half type.
Product ReadProduct(Buffers& buffers, const Shape& shape, Place x_place, bool allow_half) {
  const Buffer x = buffers.Operand(), weight = buffers.Operand();
  const bool has_x = Size(x) > 0;
  const Buffer& values = has_x ? x : weight;
  if (Size(values) == 0) return {};
  const Place place = has_x ? x_place : Place::kEdge;
  const Type type = allow_half ? TypeOf(values) : shape.accumulator;
  Require(AccumulatorOf(type) == shape.accumulator && (has_x || shape.width == 1), "x");
  return {ReadArray(values, type, shape.Size(place), "x or weight"), place,
          has_x ? OptionalArray(weight, shape.accumulator, shape.Size(Place::kEdge), "weight") : Array{}};
}

// Takes the operands x, weight and best.
Winners ReadWinners(Buffers& buffers, const Shape& shape, bool flipped) {
  const Product term = ReadProduct(buffers, shape, flipped ? Place::kDestination : Place::kSource, false);
  const Place best_place = flipped ? Place::kSource : Place::kDestination;
  const int64_t size = term.values.data ? shape.Size(best_place) : 0;
  const Array best = ReadArray(buffers.Operand(), shape.accumulator, size, "best");
  Require(term.values.data ? best.data && IsFloat(shape.accumulator) : true, "winners");
  return {term, best, best_place};
}

bool ReadsSources(const Product& term, const Winners& winners) {
  const auto at_source = [](const Array& array, Place place) {
    return array.data && place == Place::kSource;
  };
  return at_source(term.values, term.place) || at_source(winners.term.values, winners.term.place) ||
         at_source(winners.best, winners.best_place);
}

ffi::Future HandleAggregate(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                            int64_t num_sources, int64_t num_edges, int64_t heads, int64_t width,
                            int64_t reduce, bool flipped) {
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
  const Shape shape{num_sources, num_rows, num_edges, heads, width, problem.accumulator};
  problem.term = ReadProduct(buffers, shape, Place::kSource, true);
  problem.winners = ReadWinners(buffers, shape, flipped);
  problem.empty_value = Data(buffers.Operand(), shape.accumulator, 1, "empty_value");
  problem.out_width = Extent(out, 1);
  problem.panels = OptionalData(buffers.Operand(), problem.out_type,
                                CeilDiv(problem.out_width, kPanelWidth) * kPanelWidth * row_size, "kernel");
  problem.out =
      Data(out, problem.out_type, num_rows * (problem.panels ? problem.out_width : row_size), "the result");
  problem.ties = OptionalData(buffers.Result(), shape.accumulator, num_rows * row_size, "ties");

  const bool is_float = IsFloat(shape.accumulator), is_extreme = problem.reduce >= Reduce::kMax;
  Require(problem.term.values.data && num_edges > 0 && num_rows > 0, "an empty problem");
  Require(problem.rows.source || !ReadsSources(problem.term, problem.winners), "source");
  Require(!problem.winners.best.data || problem.reduce == Reduce::kSum, "winners");
  Require(!problem.ties || (is_float && is_extreme), "ties");
  Require(!problem.panels || IsFloat(problem.out_type), "kernel");
  Require(!problem.rows.place || !(problem.panels || problem.winners.best.data || problem.ties), "place");
  Require(is_float || problem.reduce != Reduce::kMean, "reduce");

  int64_t bytes = row_size * ElementBytes(out);
  if (problem.panels) {
    const double share_of_rows = double(num_rows) / double(num_rows + num_edges);
    bytes += int64_t(share_of_rows * double(bytes * problem.out_width / kMultiplyAddsPerElement));
  }
  return RunRows(pool, problem, ChosenKernels().aggregate(problem), bytes);
}

ffi::Future HandleEdgeDot(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          int64_t num_sources, int64_t num_destinations, int64_t heads, int64_t width,
                          bool flipped) {
  Buffers buffers(operands, results);
  const Buffer out = buffers.Result();
  const int64_t num_edges = Extent(out, 0);
  const Type type = TypeOf(out);
  RequireCount(num_sources, "the number of sources");
  RequireCount(num_destinations, "the number of destinations");
  RequireCount(num_edges, "the number of edges");
  Require(heads > 0 && width > 0, "the width");
  const Shape shape{num_sources, num_destinations, num_edges, heads, width, type};
  const EdgeDot problem{OptionalData<int32_t>(buffers.Operand(), Type::kS32, num_edges, "source"),
                        Data<int32_t>(buffers.Operand(), Type::kS32, num_edges, "destination"),
                        OptionalData<int32_t>(buffers.Operand(), Type::kS32, num_edges, "edge"),
                        num_sources,
                        num_destinations,
                        num_edges,
                        OptionalArray(buffers.Operand(), type, shape.Size(Place::kSource), "a"),
                        ReadArray(buffers.Operand(), type, shape.Size(Place::kDestination), "b"),
                        ReadWinners(buffers, shape, flipped),
                        heads,
                        width,
                        ElementBytes(out),
                        Data(out, type, num_edges * heads, "the result")};
  Require(problem.source || !ReadsSources({problem.a, Place::kSource, {}}, problem.winners), "source");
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
                .Attr<int64_t>("reduce")
                .Attr<bool>("flipped"));

JGS_HANDLER(jgs_cpu_edge_dot, jgs::HandleEdgeDot,
            .RemainingArgs()
                .RemainingRets()
                .Attr<int64_t>("num_sources")
                .Attr<int64_t>("num_destinations")
                .Attr<int64_t>("heads")
                .Attr<int64_t>("width")
                .Attr<bool>("flipped"));
