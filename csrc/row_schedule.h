// Splits an ordering into tasks, for every kernel that walks rows.
//
// Short rows go in blocks with about the same number of edges and rows. A long row is cut into pieces at
// fixed distances from its start, and whichever thread finishes the last piece merges all of them in order.
// So the order of a row's arithmetic depends on that row alone, never on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "parallel.h"
#include "problems.h"

namespace jgs {

class RowSchedule {
 public:
  // Long enough that a merge costs nothing beside its pieces, and short enough to balance 16 threads on
  // half a million edges. Changing it changes the rounding of longer rows.
  static constexpr int64_t kPieceEdges = 4096;
  // Keeps the output in the second-level cache for kernels that pass over it more than once.
  static constexpr int64_t kRowsAtOnce = 384;
  // Enough tasks that the last ones to finish leave the other workers idle only briefly.
  static constexpr int64_t kTasksPerWorker = 8;

  RowSchedule(const Rows& rows, int64_t workers, int64_t carry_bytes, int64_t piece_edges = kPieceEdges)
      : carry_bytes_(carry_bytes), piece_edges_(piece_edges) {
    const int64_t wanted = workers == 1 ? 1 : workers * kTasksPerWorker;
    // No further apart than a piece is long, so that every long row has a mark.
    const int64_t spacing = std::clamp<int64_t>((rows.num_edges + rows.num_rows) / wanted, 1, piece_edges_);
    const std::vector<int64_t> marked = MarkRows(rows, spacing);
    tasks_.reserve(marked.size() + 1);
    int64_t next = 0;
    for (const int64_t row : marked) {
      if (row < next) continue;
      AddBlock(rows, next, row);
      const int64_t begin = std::clamp<int64_t>(rows.start[row], 0, rows.num_edges);
      const int64_t end = std::clamp<int64_t>(rows.stop[row], begin, rows.num_edges);
      // Rows that do not overlap have fewer pieces than this; the limit bounds the carries of those that do.
      const bool is_long = end - begin > piece_edges_ && pieces_ <= 2 * rows.num_edges / piece_edges_;
      if (is_long) Cut(row, begin, end);
      next = row + is_long;
    }
    AddBlock(rows, next, rows.num_rows);
    carries_.reset(new char[pieces_ * carry_bytes]);
  }

  int64_t size() const { return tasks_.size(); }

  template <class Problem>
  void Run(const RowKernel<Problem>& kernel, const Problem& problem, int64_t index, void* scratch) {
    auto [task, cut, piece] = tasks_[index];
    if (!cut) {
      for (const int64_t last = task.last_row; task.first_row < last; task.first_row += kRowsAtOnce) {
        task.last_row = std::min(task.first_row + kRowsAtOnce, last);
        kernel.walk(problem, task, scratch);
      }
      return;
    }
    task.carry = Carry(piece);
    kernel.walk(problem, task, scratch);
    if (cut->finished.fetch_add(1, std::memory_order_acq_rel) == cut->pieces - 1) {
      kernel.merge(problem, task.first_row, Carry(cut->first_piece), cut->pieces, scratch);
    }
  }

 private:
  struct CutRow {
    int64_t first_piece, pieces;
    std::atomic<int64_t> finished{0};
  };

  struct Entry {
    RowTask task;
    CutRow* cut;
    int64_t piece;
  };

  // Counts along the rows and their edges, and gives the row at every multiple of `spacing`. The binary
  // searches advance in step, so that their cache misses overlap: no worker can start until they end.
  static std::vector<int64_t> MarkRows(const Rows& rows, int64_t spacing) {
    std::vector<int64_t> marked(rows.num_rows ? CeilDiv(rows.num_edges + rows.num_rows, spacing) : 0);
    for (int64_t length = rows.num_rows; length > 1; length -= length / 2) {
      int64_t mark = 0;
      for (int64_t& row : marked) {
        const int64_t later = row + length / 2;
        row += length / 2 & -int64_t(rows.start[later] + later <= mark);
        mark += spacing;
      }
    }
    return marked;
  }

  void AddBlock(const Rows& rows, int64_t first, int64_t last) {
    if (first < last) tasks_.push_back({{first, last, 0, rows.num_edges, nullptr}, nullptr, 0});
  }

  void Cut(int64_t row, int64_t begin, int64_t end) {
    CutRow& cut = cut_rows_.emplace_back();
    cut.first_piece = pieces_;
    cut.pieces = CeilDiv(end - begin, piece_edges_);
    for (; begin < end; begin += piece_edges_) {
      tasks_.push_back(
          {{row, row + 1, begin, std::min(begin + piece_edges_, end), nullptr}, &cut, pieces_++});
    }
  }

  char* Carry(int64_t piece) { return carries_.get() + piece * carry_bytes_; }

  std::vector<Entry> tasks_;
  std::deque<CutRow> cut_rows_;
  int64_t pieces_ = 0;
  int64_t carry_bytes_, piece_edges_;
  std::unique_ptr<char[]> carries_;
};

// `bytes` is about how much memory the kernel touches for each edge and each row.
template <class Problem>
ffi::Future RunRows(ffi::ThreadPool& pool, const Problem& problem, RowKernel<Problem> kernel, int64_t bytes) {
  const int64_t workers = CountWorkers(pool, problem.rows.num_edges + problem.rows.num_rows, bytes);
  auto schedule = std::make_shared<RowSchedule>(problem.rows, workers, kernel.carry_bytes);
  return RunTasks(pool, workers, schedule->size(), kernel.scratch_bytes,
                  [=](int64_t task, void* scratch) { schedule->Run(kernel, problem, task, scratch); });
}

}  // namespace jgs
