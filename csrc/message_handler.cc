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
// A costly message has few edges in all, so its hubs need shorter pieces to reach every thread.
constexpr int64_t kPieceWork = 4 << 20, kShortestPiece = 128;
// A walk gets several short rows at once, until they have so many edges for each span that it can take.
constexpr int64_t kMostSpans = 32, kEdgesPerSpan = 8;

// The rows of an edge list that comes without any. Only nodes with edges get a row, so the time follows the
// edges even if they are a small part of a large graph.
struct Grouped {
  std::vector<int32_t> bounds, nodes, others, edges;

  // Without `sorts`, a node gets a row for each stretch of its edges.
  Grouped(const int32_t* own_end, const int32_t* other_end, int64_t num_edges, int64_t num_nodes,
          bool sorts) {
    for (int64_t edge = 0; edge < num_edges; ++edge) {
      if (uint32_t(own_end[edge]) < num_nodes) edges.push_back(edge);
    }
    const auto is_before = [&](int32_t one, int32_t other) { return own_end[one] < own_end[other]; };
    if (sorts && !std::is_sorted(edges.begin(), edges.end(), is_before)) Sort(own_end, num_nodes);
    for (const int32_t edge : edges) {
      if (nodes.empty() || nodes.back() != own_end[edge]) {
        bounds.push_back(others.size());
        nodes.push_back(own_end[edge]);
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
struct Stored {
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
  const int32_t* own_end;  // of each edge in the caller's order; negative for padding
  std::vector<Stored> stored, outer_sums;

  int64_t Node(int64_t row) const { return rows.place ? uint32_t(rows.place[row]) : row; }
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
        for (const Stored& total : message.outer_sums) total.Set(chunk.number, true);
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

// The walk skips padding, which gets zeros here. After a false `sorted=True` it skips all edges, which get
// NaN.
void Fill(const Message& message, int64_t begin) {
  const int64_t num_edges = message.rows.num_edges;
  for (int64_t edge = begin; edge < std::min(begin + kFillEdges, num_edges); ++edge) {
    const int64_t node = uint32_t(message.own_end[edge]);
    const bool exists = node < message.num_nodes;
    if (exists && (message.rows.place || !message.IsVoid(node))) continue;
    for (const Stored& array : message.stored) array.Set(edge, exists);
  }
}

// With `adds`, the sums are updated in place, and the edges are grouped here.
ffi::Future HandleMessage(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          std::string_view key, std::string_view source, int64_t num_nodes,
                          int64_t num_others, int64_t num_inputs, int64_t num_sums, int64_t num_stored,
                          int64_t num_chunks, bool adds) {
  Buffers buffers(operands, results);
  const auto message = std::make_shared<Message>();
  const Buffer own_end = buffers.Operand();
  const int64_t num_edges = Size(own_end);
  RequireCount(num_nodes, "the number of nodes");
  message->own_end = Data<int32_t>(own_end, Type::kS32, num_edges, "the edges");
  if (adds) {
    const int32_t* other_end = Data<int32_t>(buffers.Operand(), Type::kS32, num_edges, "the edges");
    const Grouped& own =
        message->grouped.emplace(message->own_end, other_end, num_edges, num_nodes, num_sums > 0);
    message->rows = {own.bounds.data(), own.bounds.data() + 1,     own.others.data(), own.edges.data(),
                     own.nodes.data(),  int64_t(own.nodes.size()), num_others,        num_edges};
  } else {
    message->rows = ReadRows(buffers, num_others, num_edges);
    Require(message->rows.num_rows == num_nodes && message->rows.source, "the rows");
  }
  for (int64_t index = 0; index < num_inputs; ++index)
    message->arrays.push_back(buffers.Operand().untyped_data());
  for (int64_t index = 0; index < int64_t(results.size()); ++index) {
    const Buffer result = buffers.Result();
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
      static_cast<const PrintedKernel*>(FindPrinted(key, source, kForHost));
  message->call = {message->arrays.data(), message->rows.source, message->rows.edge, num_others, num_edges};
  message->ending = adds ? Ending::kAdd : Ending::kStore;
  message->num_nodes = num_nodes;

  const RowKernel<Chunk> walker{Walk, Merge, kernel->partial_bytes,
                                kernel->buffer_bytes + kernel->most_spans * kernel->partial_bytes};
  const int64_t workers = CountWorkers(pool, num_edges + message->rows.num_rows, kernel->work);
  const int64_t piece_edges =
      std::clamp(kPieceWork / int64_t(kernel->work), kShortestPiece, RowSchedule::kPieceEdges);
  // The order of an outer sum follows the tasks, which must then not depend on the number of threads.
  const auto schedule = std::make_shared<RowSchedule>(message->rows, num_chunks ? num_chunks : workers,
                                                      walker.carry_bytes, piece_edges);
  const int64_t tasks = schedule->size(), chunks = num_chunks ? num_chunks : tasks;
  const int64_t fills = message->stored.empty() ? 0 : CeilDiv(num_edges, kFillEdges);
  return RunTasks(pool, workers, chunks + fills, walker.scratch_bytes, [=](int64_t number, void* scratch) {
    if (number >= chunks) return Fill(*message, (number - chunks) * kFillEdges);
    for (const Stored& total : message->outer_sums) total.Set(number, false);
    for (int64_t task = tasks * number / chunks; task < tasks * (number + 1) / chunks; ++task)
      schedule->Run(walker, Chunk{*message, number}, task, scratch);
  });
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_propagate, jgs::HandleMessage,
            .RemainingArgs()
                .RemainingRets()
                .Attr<std::string_view>("key")
                .Attr<std::string_view>("source")
                .Attr<int64_t>("num_nodes")
                .Attr<int64_t>("num_others")
                .Attr<int64_t>("num_inputs")
                .Attr<int64_t>("num_sums")
                .Attr<int64_t>("num_stored")
                .Attr<int64_t>("num_chunks")
                .Attr<bool>("adds"));
