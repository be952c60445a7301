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

// An array with a row for each edge, which the kernel writes.
struct Stored {
  char* data;
  int64_t row_bytes;
  bool is_boolean;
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
  std::vector<Stored> stored;

  int64_t Node(int64_t row) const { return rows.place ? uint32_t(rows.place[row]) : row; }
  bool IsVoid(int64_t row) const { return rows.stop[row] < rows.start[row]; }
};

void Walk(const Message& message, const RowTask& task, void* scratch) {
  for (int64_t row = task.first_row; row < task.last_row; ++row) {
    const int64_t node = message.Node(row), begin = std::max<int64_t>(message.rows.start[row], task.begin);
    const int64_t end = std::min<int64_t>(message.rows.stop[row], task.end);
    if (node >= message.num_nodes) continue;
    message.kernel->walk(message.call, node, begin, end, task.carry ? task.carry : scratch);
    if (task.carry) continue;
    message.kernel->finish(message.call, node, scratch, 1,
                           message.IsVoid(row) ? Ending::kVoid : message.ending);
  }
}

void Merge(const Message& message, int64_t row, const char* carries, int64_t pieces, void*) {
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
    for (const auto& [data, row_bytes, is_boolean] : message.stored) {
      std::memset(data + edge * row_bytes, exists && !is_boolean ? 0xff : 0, row_bytes);
    }
  }
}

// With `adds`, the sums are updated in place, and the edges are grouped here.
ffi::Future HandleMessage(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          std::string_view key, std::string_view source, int64_t num_nodes,
                          int64_t num_others, int64_t num_inputs, int64_t num_sums, bool adds) {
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
    message->stored.push_back({static_cast<char*>(result.untyped_data()),
                               int64_t(result.size_bytes()) / num_edges, result.element_type() == ffi::PRED});
  }
  const auto* kernel = message->kernel =
      static_cast<const PrintedKernel*>(FindPrinted(key, source, kForHost));
  message->call = {message->arrays.data(), message->rows.source, message->rows.edge, num_others, num_edges};
  message->ending = adds ? Ending::kAdd : Ending::kStore;
  message->num_nodes = num_nodes;

  const RowKernel<Message> walker{Walk, Merge, kernel->partial_bytes, kernel->partial_bytes};
  const int64_t workers = CountWorkers(pool, num_edges + message->rows.num_rows, kernel->work);
  const int64_t piece_edges =
      std::clamp(kPieceWork / int64_t(kernel->work), kShortestPiece, RowSchedule::kPieceEdges);
  const auto schedule =
      std::make_shared<RowSchedule>(message->rows, workers, walker.carry_bytes, piece_edges);
  const int64_t walks = schedule->size(),
                fills = message->stored.empty() ? 0 : CeilDiv(num_edges, kFillEdges);
  return RunTasks(pool, workers, walks + fills, walker.scratch_bytes, [=](int64_t task, void* scratch) {
    task < walks ? schedule->Run(walker, *message, task, scratch)
                 : Fill(*message, (task - walks) * kFillEdges);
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
                .Attr<bool>("adds"));
