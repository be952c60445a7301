// Sums narrow rows by unsorted ids in one pass, which takes far less time than sorting the ids.
//
// One running sum loses accuracy on a very long row, which the row kernels therefore cut into pieces.
// Counting each row's terms here would double the time. So a second task finds the long rows in a sample of
// the ids, and adds those up again in the same pieces. The result then has the row kernels' bits.
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

constexpr int64_t kWidest = 8;  // WIDEST in cpu/unsorted.py

struct Unsorted {
  const int32_t *source, *destination;  // Without sources, `values` has a row for each edge.
  const void* values;
  void* out;
  int64_t num_sources, num_destinations, num_edges;
};

template <class T, int kWidth, bool kGathers>
class Adder {
 public:
  static ffi::Future Run(ffi::ThreadPool& pool, const Unsorted& problem) {
    const bool can_round = std::is_floating_point_v<T> && problem.num_edges > RowSchedule::kPieceEdges;
    const int64_t tasks = 1 + can_round;
    auto adder = std::make_shared<Adder>(problem, tasks);
    return RunTasks(pool, CountWorkers(pool, problem.num_edges, 0), tasks, 0, [adder](int64_t task, void*) {
      task == 0 ? adder->AddAll() : adder->AddLongRows();
      if (--adder->unfinished_ == 0) adder->StoreLongRows();
    });
  }

  // A task must not throw, so everything is allocated here.
  Adder(const Unsorted& problem, int64_t tasks) : problem_(problem), unfinished_(tasks) {
    if (tasks == 1) return;
    marks_.reset(static_cast<int32_t*>(std::calloc(problem.num_destinations, sizeof(int32_t))));
    if (!marks_) throw std::bad_alloc();
    long_rows_.reserve(problem.num_edges / (kStride * kSamplesOfLongRow) + 1);
  }

 private:
  using Row = std::array<T, kWidth>;
  struct LongRow {
    int64_t row, terms;
    Row piece, total;
  };

  // One id in this many is sampled, which is 256 for a row that just fills a piece. Such a row stays below
  // the threshold with a chance under 1e-7, and is then merely rounded differently.
  static constexpr int64_t kStride = 16, kSamplesOfLongRow = 172;
  static_assert(RowSchedule::kPieceEdges == 256 * kStride);
  // The edges of long rows are picked out of this many edges at a time.
  static constexpr int64_t kBatch = 2048;

  static void Add(Row& sum, const Row term) {
    _Pragma("GCC unroll 8") for (int at = 0; at < kWidth; ++at) sum[at] += term[at];
  }

  // Calls `visit` with the edge's row and its term, unless the edge is padding.
  template <class Visit>
  static void AtEdge(const Unsorted& problem, int64_t edge, Visit visit) {
    const int64_t row = uint32_t(problem.destination[edge]),
                  from = kGathers ? uint32_t(problem.source[edge]) : edge;
    if (row < problem.num_destinations && (!kGathers || from < problem.num_sources)) {
      visit(row, static_cast<const Row*>(problem.values)[from]);
    }
  }

  void AddAll() const {
    const Unsorted problem = problem_;
    Row* out = static_cast<Row*>(problem.out);
    std::memset(out, 0, problem.num_destinations * sizeof(Row));
    _Pragma("GCC unroll 4") for (int64_t edge = 0; edge < problem.num_edges; ++edge) {
      AtEdge(problem, edge, [out](int64_t row, const Row& term) { Add(out[row], term); });
    }
  }

  // A row's mark counts its samples, and becomes the complement of its index in `long_rows_` once it has
  // enough.
  void FindLongRows() {
    int32_t* marks = marks_.get();
    for (int64_t first = 0; first + kStride <= problem_.num_edges; first += kStride) {
      const uint64_t mixed = uint64_t(first) * 0x9E3779B97F4A7C15;  // A fixed offset would miss periodic ids.
      const int64_t row =
          uint32_t(problem_.destination[first + ((mixed ^ mixed >> 29) * mixed >> 32) % kStride]);
      if (row >= problem_.num_destinations || marks[row] < 0 || ++marks[row] < kSamplesOfLongRow) continue;
      marks[row] = ~int32_t(long_rows_.size());
      long_rows_.push_back({row, 0, {}, {}});
    }
  }

  // The long rows' edges are picked out in batches and without a branch, which would often be mispredicted.
  void AddLongRows() {
    FindLongRows();
    const Unsorted problem = problem_;
    const int32_t* marks = marks_.get();
    for (int64_t first = 0; first < problem.num_edges && !long_rows_.empty(); first += kBatch) {
      uint32_t picked[kBatch];
      const int32_t* ids = problem.destination + first;
      const int64_t size = std::min(kBatch, problem.num_edges - first);
      int64_t count = 0;
      _Pragma("GCC unroll 8") for (int64_t at = 0; at < size; ++at) {
        const int64_t row = uint32_t(ids[at]);
        picked[count] = at;
        if (__builtin_expect(row < problem.num_destinations, 1)) count += uint32_t(marks[row]) >> 31;
      }
      for (int64_t at = 0; at < count; ++at) {
        AtEdge(problem, first + picked[at], [&](int64_t row, const Row& term) {
          LongRow& long_row = long_rows_[~marks[row]];
          Add(long_row.piece, term);
          if (++long_row.terms % RowSchedule::kPieceEdges == 0)
            Add(long_row.total, std::exchange(long_row.piece, {}));
        });
      }
    }
  }

  void StoreLongRows() {
    for (LongRow& long_row : long_rows_) {
      Add(long_row.total, long_row.piece);
      static_cast<Row*>(problem_.out)[long_row.row] = long_row.total;
    }
  }

  const Unsorted problem_;
  std::atomic<int64_t> unfinished_;
  std::unique_ptr<int32_t, void (*)(void*)> marks_{nullptr, std::free};
  std::vector<LongRow> long_rows_;
};

template <class T, int kWidth = kWidest>
auto Choose(int64_t width, bool gathers) -> ffi::Future (*)(ffi::ThreadPool&, const Unsorted&) {
  if constexpr (kWidth > 1) {
    if (width < kWidth) return Choose<T, kWidth - 1>(width, gathers);
  }
  return gathers ? Adder<T, kWidth, true>::Run : Adder<T, kWidth, false>::Run;
}

ffi::Future HandleUnsorted(Call& call) {
  const Buffer out = call.Result(), destinations = call.Operand();
  const int64_t num_rows = Extent(out, 0), num_edges = Size(destinations);
  const Type type = TypeOf(out);
  const int64_t num_sources = call.Count("num_sources"), width = call.Count("width");
  Require(0 < width && width <= kWidest && AccumulatorOf(type) == type && num_rows > 0, "the result");
  const int32_t* source = OptionalData<int32_t>(call.Operand(), Type::kS32, num_edges, "source");
  const Unsorted problem{source,
                         Data<int32_t>(destinations, Type::kS32, num_edges, "destination"),
                         Data(call.Operand(), type, (source ? num_sources : num_edges) * width, "the terms"),
                         Data(out, type, num_rows * width, "the result"),
                         num_sources,
                         num_rows,
                         num_edges};
  // Signed and unsigned integers wrap around alike.
  const auto add = type == Type::kF32       ? Choose<float>(width, source)
                   : type == Type::kF64     ? Choose<double>(width, source)
                   : ElementBytes(out) == 4 ? Choose<uint32_t>(width, source)
                                            : Choose<uint64_t>(width, source);
  return add(call.pool, problem);
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_sum_unsorted, jgs::HandleUnsorted);
