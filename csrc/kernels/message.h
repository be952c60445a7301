// Interprets a user's message, which jgs/_backends/cpu/instructions.py has turned into a list of instructions.
//
// An instruction runs on a block of edges before the next one starts, which spreads the cost of decoding it.
// Its registers lie in the worker's scratch area and stay in its cache. A scalar is held as one
// vector of equal lanes, so one loop serves every mix of scalars and vectors.
#pragma once

#include "../problems.h"
#include "indices.h"
#include "vector_math.h"

namespace jgs {
namespace {

class Interpreter {
  using V = Vector<float, kVectorBytes / sizeof(float)>;
  static constexpr int64_t kStep = kLanes<V>;

 public:
  Interpreter(const Message& message, void* scratch)
      : message_(message), registers_(static_cast<float*>(scratch)) {}

  // Takes the edges whose node at the summed end belongs to `part`, in their order. So no two parts add to the
  // same row, and a row's sum has the same bits however many parts there are.
  void Run(int64_t part, int64_t parts) {
    count_ = message_.block;
    for (int64_t at = 0; at < message_.num_constants; ++at) {
      const Instruction& constant = message_.instructions[at];
      Map(Register(constant.result), [&]() JGS_LAMBDA { return Splat<V>(BitCast<float>(constant.operands[0])); });
    }
    Link blocks[2][kMostBlockEdges];
    int64_t next = 0, filled = Fill(blocks[0], next, part, parts);
    for (int turn = 0; filled > 0; turn = 1 - turn) {
      links_ = blocks[turn];
      count_ = filled;
      filled = Fill(blocks[1 - turn], next, part, parts);
      // The next block's rows are fetched a few cache lines at a time. A burst would stall the arithmetic.
      const int64_t lines = QueueRows(blocks[1 - turn], filled), steps = message_.num_instructions - message_.num_constants;
      for (int64_t at = message_.num_constants; at < message_.num_instructions; ++at) {
        Fetch(lines / steps + 1);
        Execute(message_.instructions[at]);
      }
    }
  }

 private:
  // Finds the next block of edges.
  int64_t Fill(Link* block, int64_t& at, int64_t part, int64_t parts) const {
    int64_t count = 0;
    for (; at < message_.num_edges && count < message_.block; ++at) {
      const Link link{ReadIndex(message_.source, at), ReadIndex(message_.destination, at), ReadEdge(message_.edge, at)};
      if (link.edge >= message_.num_edges) continue;
      if (link.source >= message_.num_sources || link.destination >= message_.num_destinations) {
        if (part == 0) ClearPadding(link.edge);
      } else {
        block[count] = link;
        count += PartOf(link.At(message_.end), parts) == part;
      }
    }
    return count;
  }

  // Lists the rows that a block needs and the edge before it did not, and returns their cache lines' number.
  int64_t QueueRows(const Link* block, int64_t count) {
    int64_t bytes = 0;
    queued_ = fetched_ = 0;
    for (int64_t index = 0; index < message_.num_tables; ++index) {
      const Table& table = message_.tables[index];
      const char* previous = Row(table, links_[count_ - 1]);
      for (int64_t edge = 0; edge < count && queued_ < kMostQueued; ++edge) {
        const char* row = Row(table, block[edge]);
        if (row == previous) continue;
        queue_[queued_++] = {uintptr_t(row) & -uintptr_t(kLineBytes), uintptr_t(row) + table.row_bytes};
        bytes += table.row_bytes + kLineBytes - 1;
        previous = row;
      }
    }
    return bytes / kLineBytes;
  }

  JGS_INLINE void Fetch(int64_t lines) {
    for (; lines > 0 && fetched_ < queued_; --lines) {
      Range& range = queue_[fetched_];
      Prefetch(range.next);
      range.next += kLineBytes;
      fetched_ += range.next >= range.end;
    }
  }

  // Neighbouring rows can share a cache line, so they go together. The hash evens out the parts' work.
  static int64_t PartOf(int64_t row, int64_t parts) {
    return int64_t(uint64_t(uint32_t(row >> 2) * 0x9E3779B9u) * parts >> 32);
  }

  void ClearPadding(int64_t edge) const {
    for (int64_t index = message_.first_stored; index < message_.num_tables; ++index) {
      std::memset(Row(message_.tables[index], {0, 0, edge}), 0, message_.tables[index].row_bytes);
    }
  }

  static char* Row(const Table& table, const Link& link) {
    return table.data + (table.is_shared ? 0 : link.At(table.place) * table.row_bytes);
  }

  // Where a register's vectors are: `row` floats from one edge to the next, and `step` within an edge.
  struct View {
    float* data;
    int64_t row, step;
  };

  JGS_INLINE View Register(int32_t number) const {
    const int64_t block = message_.block;
    if (number < message_.num_scalars) return {registers_ + number * block * kMostLanes, kMostLanes, 0};
    const int64_t vectors = (number - message_.num_scalars) * message_.padded_width;
    return {registers_ + (message_.num_scalars * kMostLanes + vectors) * block, message_.padded_width, kStep};
  }

  template <class Function, class... Views>
  JGS_INLINE void Map(View out, Function function, Views... in) const {
    const int64_t length = out.step ? message_.padded_width : kStep, count = count_;
    if (((in.step != 0) && ... && out.step)) {  // Registers of vectors have no gaps between their edges.
      for (int64_t at = 0; at < count * length; at += kStep) Store(out.data + at, function(Load<V>(in.data + at)...));
      return;
    }
    for (int64_t edge = 0; edge < count; ++edge) {
      MapEdge(out.data + edge * out.row, length, function, View{in.data + edge * in.row, 0, in.step}...);
    }
  }

  template <class Function, class... Views>
  static JGS_INLINE void MapEdge(float* out, int64_t length, Function function, Views... in) {
    for (float* end = out + length; out < end; out += kStep, (void(), ..., (in.data += in.step))) Store(out, function(Load<V>(in.data)...));
  }

  static JGS_INLINE V Truth(Integers<V> mask) { return mask ? Splat<V>(1) : V{}; }

  JGS_INLINE void Execute(const Instruction& instruction) const {
    const View out = Register(instruction.result);
    const int32_t* operands = instruction.operands;
#define JGS_CASE_1(name, value) \
  case Opcode::name: return Map(out, [](V a) JGS_LAMBDA { return value; }, Register(operands[0]))
#define JGS_CASE_2(name, value) \
  case Opcode::name:            \
    return Map(out, [](V a, V b) JGS_LAMBDA { return value; }, Register(operands[0]), Register(operands[1]))
#define JGS_CASE_3(name, value)                                                            \
  case Opcode::name:                                                                       \
    return Map(out, [](V a, V b, V c) JGS_LAMBDA { return value; }, Register(operands[0]), \
               Register(operands[1]), Register(operands[2]))
    switch (instruction.opcode) {
      case Opcode::kConstant: return;
      case Opcode::kLoad:
        switch (const Table& table = message_.tables[operands[0]]; table.type) {
          case Type::kF16: return Read<Float16>(out, table, operands[1], operands[2]);
          case Type::kBF16: return Read<BFloat16>(out, table, operands[1], operands[2]);
          default: return Read<float>(out, table, operands[1], operands[2]);
        }
      case Opcode::kStore: return Write<false>(out, message_.tables[operands[0]], operands[1], operands[2]);
      case Opcode::kAccumulate: return Write<true>(out, message_.tables[operands[0]], operands[1], operands[2]);
      case Opcode::kSum: return SumFeatures(out, Register(operands[0]));
      JGS_CASE_1(kNeg, -a);
      JGS_CASE_1(kAbs, Abs(a));
      JGS_CASE_1(kExp, ExpOfAny(a));
      JGS_CASE_1(kExpm1, Expm1(a));
      JGS_CASE_1(kLog, Log(a));
      JGS_CASE_1(kLog1p, Log1p(a));
      JGS_CASE_1(kTanh, Tanh(a));
      JGS_CASE_1(kSqrt, Sqrt(a));
      JGS_CASE_2(kAdd, a + b);
      JGS_CASE_2(kSub, a - b);
      JGS_CASE_2(kMul, a * b);
      JGS_CASE_2(kDiv, a / b);
      JGS_CASE_2(kMax, (a > b) | (a != a) ? a : b);
      JGS_CASE_2(kMin, (a < b) | (a != a) ? a : b);
      JGS_CASE_2(kEq, Truth(a == b));
      JGS_CASE_2(kNe, Truth(a != b));
      JGS_CASE_2(kLt, Truth(a < b));
      JGS_CASE_2(kLe, Truth(a <= b));
      JGS_CASE_3(kMultiplyAdd, MultiplyAdd(a, b, c));
      JGS_CASE_3(kSelect, a != 0 ? c : b);
    }
#undef JGS_CASE_1
#undef JGS_CASE_2
#undef JGS_CASE_3
  }

  template <class Stored>
  void Read(View out, const Table& table, int64_t start, int64_t stride) const {
    const int64_t width = message_.width;
    for (int64_t edge = 0; edge < count_; ++edge) {
      const Stored* from = reinterpret_cast<const Stored*>(Row(table, links_[edge])) + start;
      float* to = out.data + edge * out.row;
      if (stride == 0) {
        Store(to, Splat<V>(Widen(from)));
      } else if (stride == 1) {
        const void* end = table.end;
        for (int64_t done = 0; done < width; done += kStep) Store(to + done, LoadWithin<V>(from + done, end));
      } else {
        for (int64_t feature = 0; feature < width; ++feature) to[feature] = Widen(from + feature * stride);
      }
    }
  }

  template <class Stored>
  static JGS_INLINE float Widen(const Stored* from) {
    const Stored lanes[4] = {*from};
    return Load<Vector<float, 4>>(lanes)[0];
  }

  template <bool kAdds>
  void Write(View in, const Table& table, int64_t start, int64_t stride) const {
    const int64_t length = stride ? message_.width : 1, whole = stride == 1 ? length / kStep * kStep : 0;
    for (int64_t edge = 0; edge < count_; ++edge) {
      if (kAdds && links_[edge].edge < message_.counted_already) continue;
      float* to = reinterpret_cast<float*>(Row(table, links_[edge])) + start;
      const float* from = in.data + edge * in.row;
      for (int64_t done = 0; done < whole; done += kStep) {
        const V value = Load<V>(from + (in.step ? done : 0));
        Store(to + done, kAdds ? Load<V>(to + done) + value : value);
      }
      for (int64_t feature = whole; feature < length; ++feature) {
        const float value = from[in.step ? feature : 0];
        to[feature * stride] = kAdds ? to[feature * stride] + value : value;
      }
    }
  }

  void SumFeatures(View out, View in) const {
    const int64_t width = message_.width, whole = width / kStep * kStep;
    for (int64_t edge = 0; edge < count_; ++edge) {
      const float* from = in.data + edge * in.row;
      V sums{};
      for (int64_t done = 0; done < whole; done += kStep) sums += Load<V>(from + done);
      float total = SumLanes(sums);
      for (int64_t feature = whole; feature < width; ++feature) total += from[feature];
      Store(out.data + edge * out.row, Splat<V>(total));
    }
  }

  struct Range {
    uintptr_t next, end;
  };
  static constexpr int64_t kMostQueued = 128;

  const Message& message_;
  float* registers_;
  const Link* links_ = nullptr;  // The edges of the current block.
  int64_t count_ = 0;
  Range queue_[kMostQueued];
  int64_t queued_ = 0, fetched_ = 0;
};

void RunMessage(const Message& message, int64_t part, int64_t parts, void* scratch) {
  Interpreter(message, scratch).Run(part, parts);
}

}  // namespace
}  // namespace jgs
