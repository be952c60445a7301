// SpMM. A task's rows are walked once for each tile of features. A row's tile stays in registers while its
// edges stream past, and is stored once; sources are prefetched a fixed number of positions ahead, across
// the ends of rows.
//
// Tiles come in a few widths. The last one of a row overlaps its neighbour instead of being masked, and a
// one-vector narrow tile takes what is too short for that. Every feature is reduced in edge order, so the
// bits depend on neither the tiles nor the instruction set.
#pragma once

#include "epilogues.h"
#include "terms.h"

namespace jgs {
namespace {

// Features of this size stay mostly in the second-level cache, and their plain sum is up to a fifth faster
// without prefetching.
constexpr int64_t kCachedBytes = 3 << 20;

// The node whose edges are in `row`. They differ where `optimize` has reordered the rows.
JGS_INLINE int64_t NodeOf(const Rows& rows, int64_t row) {
  return rows.node ? Min(ReadIndex(rows.node, row), rows.num_rows - 1) : row;
}

// Where the result of a task's first row goes. For a piece of a long row, `count` receives its number of
// edges, and the division of a mean and the value of an empty row are left to the merge.
template <class T>
struct Target {
  T *values, *ties;
  int64_t* count;
  bool is_scattered = false;  // Whether each row goes to its node. If not, they lie one after the other.

  // How many rows from the first row's result that of `row` is.
  JGS_INLINE int64_t Distance(const Rows& rows, int64_t first_row, int64_t row) const {
    return is_scattered ? NodeOf(rows, Min(row, rows.num_rows - 1)) - NodeOf(rows, first_row)
                        : row - first_row;
  }
};

// A piece's carry holds its count of edges, then its values, then its ties.
template <class T>
int64_t CarryBytes(const Aggregate& problem) {
  return sizeof(int64_t) + 2 * problem.heads * problem.width * sizeof(T);
}

template <class T>
Target<T> CarryTarget(const Aggregate& problem, const void* carry) {
  int64_t* count = static_cast<int64_t*>(const_cast<void*>(carry));
  T* values = reinterpret_cast<T*>(count + 1);
  return {values, values + problem.heads * problem.width, count};
}

template <class T>
JGS_INLINE T EmptyValue(const Aggregate& problem, int64_t row) {
  return IsVoid(problem.rows, row) ? kNan<T> : *static_cast<const T*>(problem.empty_value);
}

template <class Tile, class Reduction, class State>
JGS_INLINE void StoreRow(const Aggregate& problem, State* states, int64_t row, int64_t count,
                         const Target<typename Tile::T>& target, int64_t offset, int64_t lanes) {
  using T = typename Tile::T;
  using V = typename Tile::V;
  const auto write = [&](T* to, auto value) JGS_LAMBDA {
    JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) Tile::Write(to + offset, v, value(states[v]), lanes);
  };
  if constexpr (Reduction::kCountsTies) {
    write(target.ties, [](const State& state) JGS_LAMBDA { return __builtin_convertvector(state.ties, V); });
  }
  write(target.values, [](const State& state) JGS_LAMBDA { return state.value; });
  // Finishing the stored values keeps the registers of the common case free.
  T* stored = target.values + offset;
  if (target.count) {
    *target.count = count;
  } else if (count == 0) {
    const V fill = Splat<V>(EmptyValue<T>(problem, row));
    for (int v = 0; v < Tile::kVectors; ++v) Tile::Write(stored, v, fill, lanes);
  } else if constexpr (Reduction::kIsSum && std::is_floating_point_v<T>) {
    if (problem.reduce != Reduce::kMean) return;
    if constexpr (Tile::kIsNarrow) return Tile::Write(stored, 0, states[0].value / T(count), lanes);
    const V divisor = Splat<V>(T(count));
    _Pragma("GCC unroll 1") for (int v = 0; v < Tile::kVectors; ++v) {
      Tile::Write(stored, v, Tile::Read(stored, v, nullptr) / divisor, lanes);
    }
  }
}

template <class Tile, class Term, class Reduction>
void WalkTile(const Aggregate& problem, RowTask task, Strip strip, Target<typename Tile::T> target) {
  const typename Term::template For<Tile> term(problem, strip);
  const int64_t row_size = problem.heads * problem.width, last_position = problem.rows.num_edges - 1;
  const bool is_cached = problem.rows.num_sources * row_size <= kCachedBytes / int64_t(sizeof(float));
  for (int64_t row = task.first_row; row < task.last_row; ++row) {
    const int64_t offset = target.Distance(problem.rows, task.first_row, row) * row_size + strip.offset;
    if constexpr (!Tile::kIsNarrow) {
      const int64_t ahead = target.Distance(problem.rows, task.first_row, row + Tile::kRowsAhead);
      PrefetchLines<Tile::kWidth * sizeof *target.values>(
          Address(target.values, ahead * row_size + strip.offset));
    }
    const Positions positions(problem.rows, task, row);
    int64_t count = positions.end - positions.begin;
    typename Reduction::template State<typename Tile::V> states[Tile::kVectors];
    JGS_UNROLL for (int v = 0; v < Tile::kVectors; ++v) states[v].Reset();
    if (std::is_same_v<Term, SourceTerm<float, false>> && Reduction::kIsSum && is_cached) {
      _Pragma("GCC unroll 4") for (int64_t position = positions.begin; position < positions.end; ++position) {
        if (JGS_UNLIKELY(!term.AddTo(states, position))) --count;
      }
    } else {
      for (int64_t position = positions.begin; position < positions.end; ++position) {
        term.Prefetch(Min(position + Tile::kAhead, last_position));
        if (JGS_UNLIKELY(!term.AddTo(states, position))) --count;
      }
    }
    StoreRow<Tile, Reduction>(problem, states, row, count, target, offset, strip.count);
  }
}

// Covers the features with the narrow tile and those of kWideBytes, which ascend.
template <class T, class Term, class Reduction, int... kWideBytes>
void WalkTiles(const Aggregate& problem, const RowTask& task, const Target<T>& target) {
  static constexpr struct {
    int64_t width;
    void (*walk)(const Aggregate&, RowTask, Strip, Target<T>);
  } kTiles[] = {{kNarrowBytes / sizeof(T), WalkTile<Tile<T, kNarrowBytes>, Term, Reduction>},
                {kWideBytes / sizeof(T), WalkTile<Tile<T, kWideBytes>, Term, Reduction>}...};
  // A tile cannot cross from one head to the next if each has its own weight.
  const bool by_head = problem.width > 1 && problem.weights.data;
  const int64_t groups = by_head ? problem.heads : 1, row_size = problem.heads * problem.width / groups;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t done = 0; done < row_size;) {
      size_t tile = 0;
      while (tile < sizeof...(kWideBytes) && kTiles[tile].width < row_size - done &&
             kTiles[tile + 1].width <= row_size)
        ++tile;
      const int64_t count = Min(kTiles[tile].width, row_size), offset = Min(done, row_size - count);
      kTiles[tile].walk(problem, task, {group * row_size + offset, count, group}, target);
      done = offset + count;
    }
  }
}

// Every tile width of every case is compiled, so only the common cases get them all. The widest is at most
// 16 vectors; a case that needs two registers for each vector stops at half that.
template <class T, class Term, class Reduction>
void WalkWidths(const Aggregate& problem, const RowTask& task, const Target<T>& target) {
  constexpr bool kGeneral = std::is_same_v<Term, GeneralTerm>;
  if constexpr (std::is_integral_v<T>) {
    WalkTiles<T, Term, Reduction, 128>(problem, task, target);
  } else if constexpr (kVectorBytes == 16) {
    WalkTiles<T, Term, Reduction, kGeneral ? 64 : 128>(problem, task, target);
  } else if constexpr (kGeneral) {
    WalkTiles<T, Term, Reduction, 128, 256>(problem, task, target);
  } else if constexpr (kVectorBytes == 32 && Reduction::kCountsTies) {
    WalkTiles<T, Term, Reduction, 64, 128, 256>(problem, task, target);
  } else {
    WalkTiles<T, Term, Reduction, 64, 128, 256, 512>(problem, task, target);
  }
}

// The plain sum of one number for each source. On short rows, setting up a tile would take most of the time.
void SumScalars(const Aggregate& problem, RowTask task, float* out) {
  const Rows rows = problem.rows;
  const float* x = As<float>(problem.values);
  for (int64_t row = task.first_row; row < task.last_row; ++row) {
    const Positions positions(rows, task, row);
    int64_t count = positions.end - positions.begin;
    float sum = 0;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t source = ReadIndex(rows.source, position);
      if (JGS_UNLIKELY(source >= rows.num_sources)) {
        --count;
      } else {
        sum += x[source];
      }
    }
    out[row - task.first_row] = count ? sum : EmptyValue<float>(problem, row);
  }
}

template <class Stored>
void WalkFloatSum(const Aggregate& problem, const RowTask& task, const Target<float>& target) {
  if (!problem.gathers) return WalkWidths<float, EdgeTerm<Stored>, Sum>(problem, task, target);
  if (!problem.weights.data) return WalkWidths<float, SourceTerm<Stored, false>, Sum>(problem, task, target);
  WalkWidths<float, SourceTerm<Stored, true>, Sum>(problem, task, target);
}

// Chooses the fastest kind of term that covers the problem.
template <class T, class Reduction>
void WalkTerms(const Aggregate& problem, const RowTask& task, const Target<T>& target) {
  if constexpr (std::is_same_v<T, float>) {
    const bool is_plain = problem.gathers && !problem.weights.data && problem.values.type == Type::kF32;
    if constexpr (!Reduction::kIsSum) {
      if (is_plain) return WalkWidths<T, SourceTerm<float, false>, Reduction>(problem, task, target);
    } else if (is_plain && problem.heads * problem.width == 1 && problem.reduce == Reduce::kSum &&
               !task.carry && !target.is_scattered) {
      return SumScalars(problem, task, target.values);
    } else if (!problem.weights.data || problem.width > 1 || problem.heads == 1) {
      if (problem.values.type == Type::kBF16) return WalkFloatSum<BFloat16>(problem, task, target);
      if (problem.values.type == Type::kF16) return WalkFloatSum<Float16>(problem, task, target);
      return WalkFloatSum<float>(problem, task, target);
    }
  }
  WalkWidths<T, GeneralTerm, Reduction>(problem, task, target);
}

template <class T, class Reduction>
struct Aggregator {
  // A scratch tile of this size stays in the first-level cache beside a panel of the matrix.
  static constexpr int64_t kScratchBytes = 24 << 10;

  static RowKernel<Aggregate> Kernel(const Aggregate& problem) {
    const int64_t row_bytes = problem.heads * problem.width * sizeof(T);
    return {Walk, Merge, CarryBytes<T>(problem), HasEpilogue(problem) ? ScratchRows(problem) * row_bytes : 0};
  }

  static bool HasEpilogue(const Aggregate& problem) {
    return problem.panels || problem.out_type != problem.accumulator;
  }

  static int64_t ScratchRows(const Aggregate& problem) {
    const int64_t multiple = problem.panels ? kBlockRows : 1;
    const int64_t rows =
        Min<int64_t>(kScratchBytes / (problem.heads * problem.width * sizeof(T)), problem.rows.num_rows);
    return (Max<int64_t>(rows, 1) + multiple - 1) / multiple * multiple;
  }

  static Target<T> RowTarget(const Aggregate& problem, int64_t row, void* scratch) {
    const int64_t offset = NodeOf(problem.rows, row) * problem.heads * problem.width;
    return {HasEpilogue(problem) ? static_cast<T*>(scratch) : static_cast<T*>(problem.out) + offset,
            problem.ties ? static_cast<T*>(problem.ties) + offset : nullptr, nullptr,
            problem.rows.node && !HasEpilogue(problem)};
  }

  static void Epilogue(const Aggregate& problem, int64_t row, int64_t rows, const T* tile) {
    const int64_t row_size = problem.heads * problem.width;
    if constexpr (std::is_floating_point_v<T>) {
      if (problem.panels) {
        MultiplyTile(tile, rows, row_size, static_cast<const T*>(problem.panels), problem.out_width,
                     static_cast<T*>(problem.out) + row * problem.out_width);
      }
    }
    if constexpr (std::is_same_v<T, float>) {
      if (problem.out_type == Type::kF32) return;
      const int64_t step = problem.rows.node ? 1 : rows;
      for (int64_t done = 0; done < rows; done += step) {
        RoundToHalf(tile + done * row_size, step * row_size, problem.out_type,
                    static_cast<uint16_t*>(problem.out) + NodeOf(problem.rows, row + done) * row_size);
      }
    }
  }

  static void Walk(const Aggregate& problem, const RowTask& task, void* scratch) {
    if (task.carry) return WalkTerms<T, Reduction>(problem, task, CarryTarget<T>(problem, task.carry));
    const int64_t step = HasEpilogue(problem) ? ScratchRows(problem) : task.last_row - task.first_row;
    for (int64_t row = task.first_row; row < task.last_row; row += step) {
      const RowTask part{row, Min(row + step, task.last_row), task.begin, task.end, nullptr};
      const Target<T> target = RowTarget(problem, row, scratch);
      WalkTerms<T, Reduction>(problem, part, target);
      Epilogue(problem, row, part.last_row - row, target.values);
    }
  }

  static void Merge(const Aggregate& problem, int64_t row, const char* carries, int64_t pieces,
                    void* scratch) {
    using V = Narrow<T>;
    const int64_t row_size = problem.heads * problem.width;
    const Target<T> target = RowTarget(problem, row, scratch);
    for (int64_t offset = 0; offset < row_size; offset += kLanes<V>) {
      typename Reduction::template State<V> state;
      state.Reset();
      int64_t count = 0;
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const Target<T> carry = CarryTarget<T>(problem, carries + piece * CarryBytes<T>(problem));
        const V ties =
            Reduction::kCountsTies ? LoadWithin<V>(carry.ties + offset, carry.ties + row_size) : V{};
        state.Add(LoadWithin<V>(carry.values + offset, carry.values + row_size),
                  __builtin_convertvector(ties, Integers<V>));
        count += *carry.count;
      }
      StoreRow<Tile<T, kNarrowBytes>, Reduction>(problem, &state, row, count, target, offset,
                                                 row_size - offset);
    }
    Epilogue(problem, row, 1, target.values);
  }
};

template <class T>
RowKernel<Aggregate> ChooseReduction(const Aggregate& problem) {
  const bool largest = problem.reduce == Reduce::kMax;
  if (!largest && problem.reduce != Reduce::kMin) return Aggregator<T, Sum>::Kernel(problem);
  if constexpr (std::is_floating_point_v<T>) {
    if (problem.ties && largest) return Aggregator<T, Extreme<true, true>>::Kernel(problem);
    if (problem.ties) return Aggregator<T, Extreme<false, true>>::Kernel(problem);
  }
  if (largest) return Aggregator<T, Extreme<true, false>>::Kernel(problem);
  return Aggregator<T, Extreme<false, false>>::Kernel(problem);
}

RowKernel<Aggregate> ChooseAggregate(const Aggregate& problem) {
  switch (problem.accumulator) {
    case Type::kF32: return ChooseReduction<float>(problem);
    case Type::kF64: return ChooseReduction<double>(problem);
#ifdef __AVX512F__
    default: return avx2_kernels.aggregate(problem);  // integers are not worth compiling again
#else
    case Type::kS32: return ChooseReduction<int32_t>(problem);
    case Type::kS64: return ChooseReduction<int64_t>(problem);
    case Type::kU32: return ChooseReduction<uint32_t>(problem);
    default: return ChooseReduction<uint64_t>(problem);
#endif
  }
}

}  // namespace
}  // namespace jgs
