// A stable counting sort of edges by row, for a batch of independent edge lists.
//
// A short list is sorted in one step. Doing that to a long one would miss the cache on every write and need
// a histogram of all rows for each thread, so it is first dealt into buckets of neighbouring rows:
//   jgs_cpu_bucket_count  counts each bucket's edges in each chunk of the list
//   jgs_cpu_bucket_fill   copies each chunk's edges to their buckets, in order
//   jgs_cpu_order         sorts each bucket, which now fits the cache
// The last bucket takes the padding. For a list that is sorted already, jgs_cpu_row_bounds finds its rows.
#include <algorithm>

#include "handler.h"

namespace jgs {
namespace {

// Sorting an edge takes about as long as touching this much memory does.
constexpr int64_t kBytesPerEdge = 64;

// An edge on its way through a bucket.
struct Record {
  int32_t row, source, edge;
};
constexpr int64_t kRecordFields = 3;

// The operands rows and sources, [batch, E], and their split into buckets of 2^shift rows.
struct Lists {
  explicit Lists(Call& call) : num_rows(call.Count("num_rows")), shift(call.Count("shift")) {
    const Buffer buffer = call.Operand();
    batch = Extent(buffer, 0);
    num_edges = Extent(buffer, 1);
    RequireCount(num_edges, "the number of edges");
    Require(shift <= 31 && num_rows > 0 && num_edges > 0, "the buckets");
    rows = Data<int32_t>(buffer, Type::kS32, batch * num_edges, "rows");
    sources = OptionalData<int32_t>(call.Operand(), Type::kS32, batch * num_edges, "sources");
    buckets = CeilDiv(num_rows, int64_t{1} << shift) + 1;
    workers = CountWorkers(call.pool, batch * (num_edges + num_rows), kBytesPerEdge);
  }

  int64_t Bucket(int32_t row) const { return uint32_t(row) < num_rows ? row >> shift : buckets - 1; }

  Record Read(int64_t list, int64_t edge) const {
    const int64_t index = list * num_edges + edge;
    return {rows[index], sources ? sources[index] : 0, int32_t(edge)};
  }

  int64_t ChunkStart(int64_t chunk, int64_t chunks) const { return num_edges * chunk / chunks; }

  const int32_t *rows, *sources;
  int64_t batch, num_edges, num_rows, shift, buckets, workers;
};

ffi::Future HandleCount(Call& call) {
  const Lists shared(call);
  const Buffer result = call.Result();
  const int64_t chunks = Extent(result, 1);
  int32_t* counts = Data<int32_t>(result, Type::kS32, shared.batch * chunks * shared.buckets, "counts");
  return RunTasks(call.pool, shared.workers, shared.batch * chunks, 0, [=](int64_t task, void*) {
    const Lists lists = shared;  // a copy, which no store can alias
    const int64_t chunk = task % chunks, end = lists.ChunkStart(chunk + 1, chunks);
    const int32_t* rows = lists.rows + task / chunks * lists.num_edges;
    int32_t* count = counts + task * lists.buckets;
    std::fill_n(count, lists.buckets, 0);
    for (int64_t edge = lists.ChunkStart(chunk, chunks); edge < end; ++edge)
      ++count[lists.Bucket(rows[edge])];
  });
}

ffi::Future HandleFill(Call& call) {
  const Lists shared(call);
  const Buffer operand = call.Operand();
  const int64_t batch = shared.batch, chunks = Extent(operand, 1), buckets = shared.buckets;
  const int32_t* counts = Data<int32_t>(operand, Type::kS32, batch * chunks * buckets, "counts");
  Record* records =
      Data<Record>(call.Result(), Type::kS32, batch * shared.num_edges * kRecordFields, "records");
  int32_t* starts = Data<int32_t>(call.Result(), Type::kS32, batch * buckets, "bucket starts");
  const auto fill = [=](int64_t task, void* scratch) {
    const Lists lists = shared;
    const int64_t list = task / chunks, chunk = task % chunks;
    uint32_t* cursor = static_cast<uint32_t*>(scratch);
    uint32_t total = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      for (int64_t other = 0; other < chunks; ++other) {
        if (other == chunk) cursor[bucket] = total;
        total += counts[(list * chunks + other) * buckets + bucket];
      }
    }
    if (chunk == 0) std::copy_n(cursor, buckets, starts + list * buckets);
    Record* out = records + list * lists.num_edges;
    const int64_t end = lists.ChunkStart(chunk + 1, chunks);
    for (int64_t edge = lists.ChunkStart(chunk, chunks); edge < end; ++edge) {
      const Record record = lists.Read(list, edge);
      const uint32_t position = cursor[lists.Bucket(record.row)]++;
      if (position < lists.num_edges) out[position] = record;
    }
  };
  return RunTasks(call.pool, shared.workers, batch * chunks, buckets * sizeof(uint32_t), fill);
}

struct Ordering {
  int32_t *start, *stop, *row, *source, *edge;

  Ordering Of(const Lists& lists, int64_t list) const {
    const int64_t rows = list * lists.num_rows, edges = list * lists.num_edges;
    return {start + rows, stop + rows, row + edges, source ? source + edges : nullptr, edge + edges};
  }
};

// Sorts the records at `begin <= k < end` into the same positions. Those outside the rows are padding.
template <class Read>
void Sort(Read read, int64_t begin, int64_t end, int64_t first_row, int64_t last_row, int32_t num_rows,
          Ordering out) {
  const auto is_padding = [=](int32_t row) {
    return uint64_t(row - first_row) >= uint64_t(last_row - first_row);
  };
  std::fill(out.stop + first_row, out.stop + last_row, 0);
  for (int64_t position = begin; position < end; ++position) {
    const int32_t row = read(position).row;
    if (!is_padding(row)) ++out.stop[row];
  }
  // Each row's `stop` is its cursor, and ends where it should.
  int32_t padding = int32_t(begin);
  for (int64_t row = first_row; row < last_row; ++row) {
    const int32_t count = out.stop[row];
    out.start[row] = out.stop[row] = padding;
    padding += count;
  }
  for (int64_t position = begin; position < end; ++position) {
    Record record = read(position);
    int32_t target;
    if (is_padding(record.row)) {
      target = padding++;
      record = {num_rows, -1, record.edge};
    } else {
      target = out.stop[record.row]++;
    }
    out.row[target] = record.row;
    out.edge[target] = record.edge;
    if (out.source) out.source[target] = record.source;
  }
}

ffi::Future HandleOrder(Call& call) {
  const Lists lists(call);
  const int64_t batch = lists.batch, num_edges = lists.num_edges, num_rows = lists.num_rows;
  const int64_t buckets = lists.buckets, shift = lists.shift;
  const auto* records =
      OptionalData<Record>(call.Operand(), Type::kS32, batch * num_edges * kRecordFields, "records");
  const auto* starts =
      Data<int32_t>(call.Operand(), Type::kS32, records ? batch * buckets : 0, "bucket starts");
  const auto result = [&](int64_t size) {
    return Data<int32_t>(call.Result(), Type::kS32, batch * size, "the ordering");
  };
  const Ordering out{result(num_rows), result(num_rows), result(num_edges),
                     result(lists.sources ? num_edges : 0), result(num_edges)};
  if (!records) {
    return RunTasks(call.pool, lists.workers, batch, 0, [=](int64_t list, void*) {
      const auto read = [lists, list](int64_t edge) { return lists.Read(list, edge); };
      Sort(read, 0, num_edges, 0, num_rows, int32_t(num_rows), out.Of(lists, list));
    });
  }
  return RunTasks(call.pool, lists.workers, batch * buckets, 0, [=](int64_t task, void*) {
    const int64_t list = task / buckets, bucket = task % buckets;
    const int64_t begin = std::clamp<int64_t>(starts[task], 0, num_edges);
    const int64_t end =
        bucket + 1 < buckets ? std::clamp<int64_t>(starts[task + 1], begin, num_edges) : num_edges;
    const auto read = [first = records + list * num_edges](int64_t position) { return first[position]; };
    Sort(read, begin, end, std::min(bucket << shift, num_rows), std::min((bucket + 1) << shift, num_rows),
         int32_t(num_rows), out.Of(lists, list));
  });
}

// Each bucket searches for its first row and scans from there. Where a stretch of rows does not ascend
// after all, the bounds of those rows mean nothing but still lie within the list.
ffi::Future HandleBounds(Call& call) {
  const Lists lists(call);
  const int64_t num_rows = lists.num_rows, shift = lists.shift, buckets = lists.buckets - 1;
  int32_t* start = Data<int32_t>(call.Result(), Type::kS32, lists.batch * num_rows, "start");
  int32_t* stop = Data<int32_t>(call.Result(), Type::kS32, lists.batch * num_rows, "stop");
  return RunTasks(call.pool, lists.workers, lists.batch * buckets, 0, [=](int64_t task, void*) {
    const int64_t list = task / buckets, first_row = task % buckets << shift;
    const int64_t last_row = std::min(first_row + (int64_t{1} << shift), num_rows);
    const int32_t* rows = lists.rows + list * lists.num_edges;
    int64_t position = 0;
    for (int64_t stride = int64_t{1} << 30; stride > 0; stride /= 2) {
      if (position + stride <= lists.num_edges && rows[position + stride - 1] < first_row) position += stride;
    }
    for (int64_t row = first_row; row < last_row; ++row) {
      start[list * num_rows + row] = int32_t(position);
      while (position < lists.num_edges && rows[position] <= row) ++position;
      stop[list * num_rows + row] = int32_t(position);
    }
  });
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_bucket_count, jgs::HandleCount);
JGS_HANDLER(jgs_cpu_bucket_fill, jgs::HandleFill);
JGS_HANDLER(jgs_cpu_order, jgs::HandleOrder);
JGS_HANDLER(jgs_cpu_row_bounds, jgs::HandleBounds);
