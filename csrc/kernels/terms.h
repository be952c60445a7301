// The terms that an aggregation reduces, one tile of features at a time.
//
// GeneralTerm decides everything at run time and covers every case. The others are the common cases with
// those decisions made at compile time. Each has:
//   Prefetch(position)       starts loading what AddTo will read there
//   AddTo(states, position)  adds the term to one reduction state per vector; false for padding
#pragma once

#include "indices.h"
#include "reductions.h"

namespace jgs {
namespace {

// Where a tile lies in a row. `count` is less than the tile's width only in the narrow tile.
struct Strip {
  int64_t offset, count, head;
};

// The features of a row that are held in registers at once.
template <class Value, int kTileBytes>
struct Tile {
  using T = Value;
  using V = Vector<T, Min(kTileBytes, kVectorBytes) / sizeof(T)>;
  static constexpr int kVectors = kTileBytes / sizeof(V);
  static constexpr int kWidth = kTileBytes / sizeof(T);
  static constexpr bool kIsNarrow = kTileBytes == kNarrowBytes;
  // Edges to prefetch ahead: about 50 cache lines in flight cover the latency of memory.
  static constexpr int kAhead = kTileBytes >= 512 ? 8 : kTileBytes >= 256 ? 12 : 24;

  // Rows to prefetch the output ahead, so that its lines are owned when they are stored. Six did no better.
  static constexpr int kRowsAhead = 2;

  template <class Stored>
  static JGS_INLINE V Read(const Stored* from, int vector, const void* end) {
    if constexpr (kIsNarrow) return LoadWithin<V>(from, end);
    return Load<V>(from + vector * kLanes<V>);
  }

  static JGS_INLINE void Write(T* to, int vector, V value, int64_t count) {
    if constexpr (kIsNarrow) return StoreFirst(to, value, count);
    Store(to + vector * kLanes<V>, value);
  }
};

// Reads a strip of an operand with `row_size` elements in a row.
template <class Tile, class Stored>
class StripReader {
 public:
  JGS_INLINE StripReader(const Array& array, int64_t row_size, const Strip& strip)
      : first_(As<Stored>(array) + strip.offset),
        end_(array.end),
        row_size_(row_size),
        straddles_((Address(first_, 0) | row_size * sizeof(Stored)) % Min<int>(kBytes, kLineBytes) != 0) {}

  JGS_INLINE typename Tile::V Read(int64_t index, int vector) const {
    return Tile::Read(first_ + index * row_size_, vector, end_);
  }

  JGS_INLINE void Prefetch(int64_t index) const {
    const uintptr_t address = Address(first_, index * row_size_);
    PrefetchLines<kBytes>(address);
    if (straddles_) jgs::Prefetch(address + kBytes - 1);
  }

 private:
  static constexpr int kBytes = Tile::kWidth * sizeof(Stored);

  const Stored* first_;
  const void* end_;
  int64_t row_size_;
  bool straddles_;  // whether a strip can end in one more cache line than its size needs
};

// x[source], times one weight for the whole strip if kWeighted.
template <class Stored, bool kWeighted>
struct SourceTerm {
  template <class Tile>
  struct For {
    using T = typename Tile::T;

    JGS_INLINE For(const Aggregate& problem, const Strip& strip)
        : rows(problem.rows),
          x(problem.values, problem.heads * problem.width, strip),
          weights(kWeighted ? As<T>(problem.weights) + strip.head : nullptr),
          heads(problem.heads) {}

    JGS_INLINE void Prefetch(int64_t position) const {
      x.Prefetch(ReadIndex(rows.source, position));
      if constexpr (kWeighted) jgs::Prefetch(Address(weights, ReadEdge(rows.edge, position) * heads));
    }

    template <class State>
    JGS_INLINE bool AddTo(State* states, int64_t position) const {
      const int64_t source = ReadIndex(rows.source, position);
      if (JGS_UNLIKELY(source >= rows.num_sources)) return false;
      if constexpr (kWeighted) {
        const int64_t edge = ReadEdge(rows.edge, position);
        if (JGS_UNLIKELY(edge >= rows.num_edges)) return false;
        const T weight = weights[edge * heads];
        JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) states[v].Add(x.Read(source, v) * weight);
      } else {
        JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) states[v].Add(x.Read(source, v));
      }
      return true;
    }

    Rows rows;
    StripReader<Tile, Stored> x;
    const T* weights;
    int64_t heads;
  };
};

// weight[edge], as in a segment reduction.
template <class Stored>
struct EdgeTerm {
  template <class Tile>
  struct For {
    JGS_INLINE For(const Aggregate& problem, const Strip& strip)
        : rows(problem.rows),
          data(problem.values, problem.heads, strip),
          streams(!rows.edge && strip.count == problem.heads && Tile::kWidth * sizeof(Stored) >= 512) {}

    JGS_INLINE void Prefetch(int64_t position) const {
      if (!streams) data.Prefetch(ReadEdge(rows.edge, position));
    }

    template <class State>
    JGS_INLINE bool AddTo(State* states, int64_t position) const {
      const Link link = ReadLink(rows, position);
      if (JGS_UNLIKELY(!Exists(rows, link))) return false;
      JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) states[v].Add(data.Read(link.edge, v));
      return true;
    }

    Rows rows;
    StripReader<Tile, Stored> data;
    bool streams;  // long rows, read whole and in order: the processor's own prefetcher is a quarter faster
  };
};

struct GeneralTerm {
  template <class Tile>
  struct For {
    using T = typename Tile::T;
    using V = typename Tile::V;
    using Vectors = V[Tile::kVectors];

    JGS_INLINE For(const Aggregate& problem, const Strip& strip)
        : problem(problem),
          strip(strip),
          row_size(problem.heads * problem.width),
          is_half(problem.values.type != problem.accumulator) {}

    JGS_INLINE void Prefetch(int64_t position) const {
      const Link link = ReadLink(problem.rows, position);
      PrefetchStrip(problem.values, problem.gathers ? link.source : link.edge, is_half ? 2 : sizeof(T));
      if (!problem.weights.data) return;
      if (problem.width == 1) return PrefetchStrip(problem.weights, link.edge, sizeof(T));
      jgs::Prefetch(Address(As<T>(problem.weights), link.edge * problem.heads + strip.head));
    }

    template <class State>
    JGS_INLINE bool AddTo(State* states, int64_t position) const {
      const Link link = ReadLink(problem.rows, position);
      if (JGS_UNLIKELY(!Exists(problem.rows, link))) return false;
      Vectors terms;
      ReadValues(terms, problem.gathers ? link.source : link.edge);
      if (problem.weights.data) Weigh(terms, link.edge);
      JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) states[v].Add(terms[v]);
      return true;
    }

    template <class Stored = T>
    JGS_INLINE void Read(Vectors& to, const Array& array, int64_t index) const {
      const Stored* from = As<Stored>(array) + index * row_size + strip.offset;
      JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) to[v] = Tile::Read(from, v, array.end);
    }

    JGS_INLINE void ReadValues(Vectors& to, int64_t index) const {
      const Array& values = problem.values;
      if constexpr (std::is_same_v<T, float>) {
        if (values.type == Type::kBF16) return Read<BFloat16>(to, values, index);
        if (values.type == Type::kF16) return Read<Float16>(to, values, index);
      }
      Read(to, values, index);
    }

    JGS_INLINE void Weigh(Vectors& terms, int64_t edge) const {
      if (problem.width == 1) {
        Vectors weights;
        Read(weights, problem.weights, edge);
        JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) terms[v] *= weights[v];
      } else {
        const T weight = As<T>(problem.weights)[edge * problem.heads + strip.head];
        JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) terms[v] *= weight;
      }
    }

    JGS_INLINE void PrefetchStrip(const Array& array, int64_t index, int64_t bytes) const {
      PrefetchRow(Address(As<char>(array), (index * row_size + strip.offset) * bytes), strip.count * bytes);
    }

    const Aggregate& problem;
    Strip strip;
    int64_t row_size;
    bool is_half;
  };
};

}  // namespace
}  // namespace jgs
