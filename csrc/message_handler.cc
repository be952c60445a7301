// Runs a printed kernel on the row scheduler. jgs/_backends/cpu/propagate.py lists the operands.
#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "../jgs/_compiler/include/cpu_entry.h"
#include "handler.h"
#include "printed.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// A task that zeroes padding looks at this many edges.
constexpr int64_t kFillEdges = 4096;
// A costly message has few edges in all, so its long rows need shorter pieces to reach every thread.
constexpr int64_t kPieceWork = 4 << 20, kShortestPiece = 128;
// A walk gets several short rows at once, until they have so many edges for each span that it can take.
constexpr int64_t kMostSpans = 32, kEdgesPerSpan = 8;

// Groups edges that come without an ordering into rows. Only nodes with edges get a row, so the time follows
// the edges even if they are a small part of a large graph.
struct Grouped {
  std::vector<int32_t> bounds, nodes, others, edges;

  // Without `sorts`, a node gets a row for each stretch of its edges.
  Grouped(const int32_t* row_end, const int32_t* other_end, int64_t num_edges, int64_t num_nodes,
          bool sorts) {
    for (int64_t edge = 0; edge < num_edges; ++edge) {
      if (uint32_t(row_end[edge]) < num_nodes) edges.push_back(edge);
    }
    const auto is_before = [&](int32_t one, int32_t other) { return row_end[one] < row_end[other]; };
    if (sorts && !std::is_sorted(edges.begin(), edges.end(), is_before)) Sort(row_end, num_nodes);
    for (const int32_t edge : edges) {
      if (nodes.empty() || nodes.back() != row_end[edge]) {
        bounds.push_back(others.size());
        nodes.push_back(row_end[edge]);
      }
      others.push_back(other_end[edge]);
    }
    bounds.push_back(others.size());
    others.resize(num_edges, -1);
    edges.resize(num_edges);
  }

  // A stable radix sort.
  void Sort(const int32_t* keys, int64_t num_keys) {
    constexpr int kDigitBits = 11, kMask = (1 << kDigitBits) - 1;
    std::vector<int32_t> sorted(edges.size());
    for (int shift = 0; (num_keys - 1) >> shift; shift += kDigitBits) {
      std::array<int32_t, kMask + 2> next{};
      for (const int32_t edge : edges) ++next[(keys[edge] >> shift & kMask) + 1];
      std::partial_sum(next.begin(), next.end(), next.begin());
      for (const int32_t edge : edges) sorted[next[keys[edge] >> shift & kMask]++] = edge;
      edges.swap(sorted);
    }
  }
};

// An array that the kernel writes, with a row for each edge or for each chunk.
struct Output {
  char* data;
  int64_t row_bytes;
  bool is_boolean;

  void Set(int64_t row, bool to_nan) const {
    std::memset(data + row * row_bytes, to_nan && !is_boolean ? 0xff : 0, row_bytes);
  }
};

struct Message {
  Rows rows;
  std::optional<Grouped> grouped;
  const PrintedKernel* kernel;
  std::vector<void*> arrays;
  MessageCall call;
  Ending ending;
  int64_t num_nodes;
  const int32_t* row_end;  // the node whose row each edge is in, in the caller's order; negative for padding
  std::vector<Output> stored, outer_sums;

  int64_t Node(int64_t row) const { return rows.node ? uint32_t(rows.node[row]) : row; }
  bool IsVoid(int64_t row) const { return rows.stop[row] < rows.start[row]; }
};

// Consecutive tasks, which one thread runs in order. Each chunk has its own part of every outer sum.
struct Chunk {
  const Message& message;
  int64_t number;
};

void Walk(const Chunk& chunk, const RowTask& task, void* scratch) {
  const Message& message = chunk.message;
  const PrintedKernel& kernel = *message.kernel;
  char* const partials = static_cast<char*>(scratch) + kernel.buffer_bytes;
  const int64_t most = std::min<int64_t>(kernel.most_spans, kMostSpans);
  for (int64_t row = task.first_row; row < task.last_row;) {
    Span spans[kMostSpans];
    Ending endings[kMostSpans];
    int count = 0;
    for (int64_t edges = 0; row < task.last_row && count < most && edges < most * kEdgesPerSpan; ++row) {
      const Span span{message.Node(row), std::max<int64_t>(message.rows.start[row], task.begin),
                      std::min<int64_t>(message.rows.stop[row], task.end)};
      if (span.row >= message.num_nodes) continue;
      endings[count] = message.IsVoid(row) ? Ending::kVoid : message.ending;
      if (endings[count] == Ending::kVoid) {
        for (const Output& total : message.outer_sums) total.Set(chunk.number, true);
      }
      spans[count++] = span;
      edges += span.end - span.begin;
    }
    if (count)
      kernel.walk(message.call, spans, count, {task.carry ? task.carry : partials, scratch, chunk.number});
    for (int span = 0; span < count && !task.carry; ++span)
      kernel.finish(message.call, spans[span].row, partials + span * kernel.partial_bytes, 1, endings[span]);
  }
}

void Merge(const Chunk& chunk, int64_t row, const char* carries, int64_t pieces, void*) {
  const Message& message = chunk.message;
  if (message.Node(row) >= message.num_nodes) return;
  message.kernel->finish(message.call, message.Node(row), carries, pieces, message.ending);
}

// The walk skips padding, which gets zeros here. After a false `sorted=True`, all real edges get NaN.
void Fill(const Message& message, int64_t begin) {
  const int64_t num_edges = message.rows.num_edges;
  for (int64_t edge = begin; edge < std::min(begin + kFillEdges, num_edges); ++edge) {
    const int64_t node = uint32_t(message.row_end[edge]);
    const bool exists = node < message.num_nodes;
    if (exists && (message.rows.node || !message.IsVoid(node))) continue;
    for (const Output& array : message.stored) array.Set(edge, exists);
  }
}

// With `adds`, the sums are updated in place, and the edges are grouped here.
ffi::Future HandleMessage(Call& call) {
  const int64_t num_nodes = call.Count("num_nodes"), num_others = call.Count("num_others");
  const int64_t num_inputs = call.Count("num_inputs"), num_sums = call.Count("num_sums");
  const int64_t num_stored = call.Count("num_stored"), num_chunks = call.Count("num_chunks");
  const bool adds = Attribute<bool>(call.attributes, "adds");
  const auto message = std::make_shared<Message>();
  const Buffer row_end = call.Operand();
  const int64_t num_edges = Size(row_end);
  message->row_end = Data<int32_t>(row_end, Type::kS32, num_edges, "the edges");
  if (adds) {
    const int32_t* other_end = Data<int32_t>(call.Operand(), Type::kS32, num_edges, "the edges");
    const Grouped& grouped =
        message->grouped.emplace(message->row_end, other_end, num_edges, num_nodes, num_sums > 0);
    message->rows = {grouped.bounds.data(),
                     grouped.bounds.data() + 1,
                     grouped.others.data(),
                     grouped.edges.data(),
                     grouped.nodes.data(),
                     int64_t(grouped.nodes.size()),
                     num_others,
                     num_edges};
  } else {
    message->rows = ReadRows(call, num_others, num_edges);
    Require(message->rows.num_rows == num_nodes && message->rows.source, "the rows");
  }
  for (int64_t index = 0; index < num_inputs; ++index)
    message->arrays.push_back(call.Operand().untyped_data());
  for (int64_t index = 0; index < int64_t(call.results.size()); ++index) {
    const Buffer result = call.Result();
    message->arrays.push_back(result.untyped_data());
    if (index < num_sums || num_edges == 0) continue;
    const bool is_stored = index < num_sums + num_stored;
    Require(is_stored || num_chunks > 0, "the chunks");
    const int64_t row_bytes = result.size_bytes() / (is_stored ? num_edges : num_chunks);
    (is_stored ? message->stored : message->outer_sums)
        .push_back(
            {static_cast<char*>(result.untyped_data()), row_bytes, result.element_type() == ffi::PRED});
  }
  const auto* kernel = message->kernel =
      static_cast<const PrintedKernel*>(FindPrinted(call.attributes, kForHost));
  message->call = {message->arrays.data(), message->rows.source, message->rows.edge, num_others, num_edges};
  message->ending = adds ? Ending::kAdd : Ending::kStore;
  message->num_nodes = num_nodes;

  const RowKernel<Chunk> walker{Walk, Merge, kernel->partial_bytes,
                                kernel->buffer_bytes + kernel->most_spans * kernel->partial_bytes};
  const int64_t workers = CountWorkers(call.pool, num_edges + message->rows.num_rows, kernel->work);
  const int64_t piece_edges =
      std::clamp(kPieceWork / int64_t(kernel->work), kShortestPiece, RowSchedule::kPieceEdges);
  // The order of an outer sum follows the tasks, which must then not depend on the number of threads.
  const auto schedule = std::make_shared<RowSchedule>(message->rows, num_chunks ? num_chunks : workers,
                                                      walker.carry_bytes, piece_edges);
  const int64_t tasks = schedule->size(), chunks = num_chunks ? num_chunks : tasks;
  const int64_t fills = message->stored.empty() ? 0 : CeilDiv(num_edges, kFillEdges);
  return RunTasks(call.pool, workers, chunks + fills, walker.scratch_bytes,
                  [=](int64_t number, void* scratch) {
                    if (number >= chunks) return Fill(*message, (number - chunks) * kFillEdges);
                    for (const Output& total : message->outer_sums) total.Set(number, false);
                    for (int64_t task = tasks * number / chunks; task < tasks * (number + 1) / chunks; ++task)
                      schedule->Run(walker, Chunk{*message, number}, task, scratch);
                  });
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_propagate, jgs::HandleMessage);
