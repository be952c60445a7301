// Interprets a user's message, which jgs/_backends/cpu/instructions.py has turned into a list of
// instructions.
//
// An instruction runs on a block of edges before the next one starts, which spreads the cost of decoding it.
// Its registers lie in the worker's scratch area and stay in its cache. A scalar is held as one
// vector of equal lanes, so one loop serves every mix of scalars and vectors. Where an array holds whole
// vectors of float32, a register is only a view of it: a load copies nothing, and a result goes straight to
// its array.
#pragma once

#include "../problems.h"
#include "indices.h"
#include "vector_math.h"

namespace jgs {
namespace {

class Interpreter {
  using V = Vector<float, kVectorBytes / sizeof(float)>;
  static constexpr int64_t kStep = kLanes<V>;
  using Offsets = int64_t[kMostBlockEdges];

 public:
  // The scratch area has the registers, then the offsets of a block's rows in each table, then the views.
  Interpreter(const Message& message, void* scratch)
      : message_(message),
        registers_(static_cast<float*>(scratch)),
        offsets_(reinterpret_cast<Offsets*>(registers_ + message.block * message.floats_per_edge)),
        views_(reinterpret_cast<View*>(offsets_ + message.num_tables)) {
    for (int64_t edge = 0; edge < kMostBlockEdges; ++edge) {
      scalar_offsets_[edge] = edge * kMostLanes;
      vector_offsets_[edge] = edge * message.padded_width;
    }
  }

  // Takes the edges whose node at the summed end belongs to `part`, in their order. So no two parts add to
  // the same row, and a row's sum has the same bits however many parts there are.
  void Run(int64_t part, int64_t parts) {
    count_ = message_.block;
    for (int64_t at = 0; at < message_.num_constants; ++at) {
      const Instruction& constant = message_.instructions[at];
      Map(views_[constant.result] = Register(constant.result),
          [&]() JGS_LAMBDA { return Splat<V>(BitCast<float>(constant.operands[0])); });
    }
    // The next block's rows are not prefetched. That was no faster in any of the benchmark's messages.
    for (int64_t next = 0; (count_ = Fill(links_, next, part, parts)) > 0;) {
      FindRows();
      for (int64_t at = message_.num_constants; at < message_.num_instructions; ++at) {
        Execute(message_.instructions[at], Destination(at));
      }
    }
  }

 private:
  // Finds the next block of edges.
  int64_t Fill(Link* block, int64_t& at, int64_t part, int64_t parts) const {
    int64_t count = 0;
    for (; at < message_.num_edges && count < message_.block; ++at) {
      const Link link{ReadIndex(message_.source, at), ReadIndex(message_.destination, at),
                      ReadEdge(message_.edge, at)};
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

  // Narrow rows can share a cache line, so four of them go together. The hash evens out the parts' work.
  int64_t PartOf(int64_t row, int64_t parts) const {
    const uint32_t group = row >> (message_.width < kMostLanes ? 2 : 0);
    return int64_t(uint64_t(group * 0x9E3779B9u) * parts >> 32);
  }

  void ClearPadding(int64_t edge) const {
    for (int64_t index = message_.first_stored; index < message_.num_tables; ++index) {
      std::memset(Row(message_.tables[index], {0, 0, edge}), 0, message_.tables[index].row_bytes);
    }
  }

  static char* Row(const Table& table, const Link& link) {
    return table.data + (table.is_shared ? 0 : link.At(table.place) * table.row_bytes);
  }

  void FindRows() {
    for (int64_t index = 0; index < message_.num_tables; ++index) {
      const Table& table = message_.tables[index];
      const int64_t size = table.is_shared ? 0 : table.row_size;
      for (int64_t edge = 0; edge < count_; ++edge)
        offsets_[index][edge] = links_[edge].At(table.place) * size;
    }
  }

  // An edge's vectors begin at `data + offsets[edge]`, and lie `step` floats apart.
  struct View {
    float* data;
    const int64_t* offsets;
    int64_t step;

    JGS_INLINE View At(int64_t edge) const { return {data + offsets[edge], nullptr, step}; }
  };
  static_assert(sizeof(View) <= kViewBytes);

  JGS_INLINE View Register(int32_t number) const {
    const int64_t block = message_.block;
    if (number < message_.num_scalars) return {registers_ + number * block * kMostLanes, scalar_offsets_, 0};
    const int64_t vectors = (number - message_.num_scalars) * message_.padded_width;
    return {registers_ + (message_.num_scalars * kMostLanes + vectors) * block, vector_offsets_, kStep};
  }

  // Whether the register of a load or a store can be a view of the array.
  JGS_INLINE bool IsWholeVectors(const Instruction& access) const {
    return access.operands[2] == 1 && message_.tables[access.operands[0]].type == Type::kF32 &&
           message_.width == message_.padded_width && access.result >= message_.num_scalars;
  }

  JGS_INLINE View InArray(const Instruction& access) const {
    const int32_t index = access.operands[0];
    return {reinterpret_cast<float*>(message_.tables[index].data) + access.operands[1], offsets_[index],
            kStep};
  }

  // Where the register of an instruction is from now on.
  JGS_INLINE View Destination(int64_t at) const {
    const Instruction &own = message_.instructions[at], &next = (&own)[at + 1 < message_.num_instructions];
    View& view = views_[own.result];
    if (own.opcode == Opcode::kAccumulate || own.opcode == Opcode::kStore) return view;
    if (own.opcode == Opcode::kLoad) return view = IsWholeVectors(own) ? InArray(own) : Register(own.result);
    const bool is_stored = next.opcode == Opcode::kStore && next.result == own.result && IsWholeVectors(next);
    return view = is_stored ? InArray(next) : Register(own.result);
  }

  template <class Function, class... Views>
  JGS_INLINE void Map(View out, Function function, Views... in) const {
    const int64_t length = out.step ? message_.padded_width : kStep, count = count_;
    // For a scalar or a narrow vector, the loops over features would take most of the time.
    if (length == kStep) {
      for (int64_t edge = 0; edge < count; ++edge)
        Store(out.At(edge).data, function(Load<V>(in.At(edge).data)...));
      return;
    }
    for (int64_t edge = 0; edge < count; ++edge) MapEdge(out.At(edge).data, length, function, in.At(edge)...);
  }

  template <class Function, class... Views>
  static JGS_INLINE void MapEdge(float* out, int64_t length, Function function, Views... in) {
    float* const end = out + length;
    // Four vectors are loaded before any is stored, so their latencies overlap and the loop costs little.
    for (; end - out >= 4 * kStep; out += 4 * kStep, (void(), ..., (in.data += 4 * in.step))) {
      V results[4];
      JGS_UNROLL for (int at = 0; at < 4; ++at) results[at] = function(Load<V>(in.data + at * in.step)...);
      JGS_UNROLL for (int at = 0; at < 4; ++at) Store(out + at * kStep, results[at]);
    }
    for (; out < end; out += kStep, (void(), ..., (in.data += in.step)))
      Store(out, function(Load<V>(in.data)...));
  }

  static JGS_INLINE V Truth(Integers<V> mask) { return mask ? Splat<V>(1) : V{}; }

  JGS_INLINE void Execute(const Instruction& instruction, View out) const {
    const int32_t* operands = instruction.operands;
#define JGS_CASE_1(name, value) \
  case Opcode::name: return Map(out, [](V a) JGS_LAMBDA { return value; }, views_[operands[0]])
#define JGS_CASE_2(name, value) \
  case Opcode::name:            \
    return Map(out, [](V a, V b) JGS_LAMBDA { return value; }, views_[operands[0]], views_[operands[1]])
#define JGS_CASE_3(name, value)                                                                        \
  case Opcode::name:                                                                                   \
    return Map(                                                                                        \
        out, [](V a, V b, V c) JGS_LAMBDA { return value; }, views_[operands[0]], views_[operands[1]], \
        views_[operands[2]])
    switch (instruction.opcode) {
      case Opcode::kConstant: return;
      case Opcode::kLoad:
        if (IsWholeVectors(instruction)) return;
        switch (const Table& table = message_.tables[operands[0]]; table.type) {
          case Type::kF16: return Read<Float16>(out, table, operands[1], operands[2]);
          case Type::kBF16: return Read<BFloat16>(out, table, operands[1], operands[2]);
          default: return Read<float>(out, table, operands[1], operands[2]);
        }
      case Opcode::kStore:
        if (out.offsets == offsets_[operands[0]] && out.data == InArray(instruction).data) return;
        return Write(instruction, [](auto, auto value) JGS_LAMBDA { return value; }, out);
      case Opcode::kAccumulate:
        if (operands[3] < 0)
          return Write(instruction, [](auto sum, auto a) JGS_LAMBDA { return sum + a; }, out);
        return Write(
            instruction, [](auto sum, auto a, auto b) JGS_LAMBDA { return sum + a * b; }, out,
            views_[operands[3]]);
        // clang-format off
      case Opcode::kSum: return SumFeatures(out, views_[operands[0]]);
      JGS_CASE_1(kNeg, -a);
      JGS_CASE_1(kAbs, Abs(a));
      JGS_CASE_1(kExp, ExpOfAny(a));
      JGS_CASE_1(kExpm1, Expm1(a));
      JGS_CASE_1(kLog, Log(a));
      JGS_CASE_1(kLog1p, Log1p(a));
      JGS_CASE_1(kTanh, Tanh(a));
      JGS_CASE_1(kLogistic, Logistic(a));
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
        // clang-format on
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
      float* to = out.At(edge).data;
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

  // Replaces a part of each edge's row with a function of that part and of the registers.
  template <class Function, class... Views>
  JGS_INLINE void Write(const Instruction& access, Function function, Views... in) const {
    const int64_t stride = access.operands[2], length = stride ? message_.width : 1;
    const int64_t whole = stride == 1 ? length / kStep * kStep : 0, count = count_;
    const int64_t in_fours = stride == 1 ? length / 4 * 4 : 0;
    const View array = InArray(access);
    for (int64_t edge = 0; edge < count; ++edge) {
      WriteEdge(array.At(edge), whole, in_fours, length, stride, function, in.At(edge)...);
    }
  }

  // The features up to `whole` go in whole vectors, those up to `in_fours` four at a time, and the rest
  // singly.
  template <class Function, class... Views>
  static JGS_INLINE void WriteEdge(View row, int64_t whole, int64_t in_fours, int64_t length, int64_t stride,
                                   Function function, Views... in) {
    using Four = Vector<float, 4>;
    float* to = row.data;
    if (whole) MapEdge(to, whole, function, row, in...);
    for (int64_t feature = whole; feature < in_fours; feature += 4) {
      Store(to + feature,
            function(Load<Four>(to + feature), Load<Four>(in.data + (in.step ? feature : 0))...));
    }
    for (int64_t feature = in_fours; feature < length; ++feature) {
      to[feature * stride] = function(to[feature * stride], in.data[in.step ? feature : 0]...);
    }
  }

  void SumFeatures(View out, View in) const {
    const int64_t width = message_.width, whole = width / kStep * kStep;
    for (int64_t edge = 0; edge < count_; ++edge) {
      const float* from = in.At(edge).data;
      V sums{};
      for (int64_t done = 0; done < whole; done += kStep) sums += Load<V>(from + done);
      float total = SumLanes(sums);
      for (int64_t feature = whole; feature < width; ++feature) total += from[feature];
      Store(out.At(edge).data, Splat<V>(total));
    }
  }

  const Message& message_;
  float* registers_;
  Offsets* offsets_;
  View* views_;
  Offsets scalar_offsets_, vector_offsets_;
  Link links_[kMostBlockEdges];  // The edges of the current block.
  int64_t count_ = 0;
};

void RunMessage(const Message& message, int64_t part, int64_t parts, void* scratch) {
  Interpreter(message, scratch).Run(part, parts);
}

}  // namespace
}  // namespace jgs
