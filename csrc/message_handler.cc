// The handler of one pass of a user's message. jgs/_backends/cpu/instructions.py lists its operands.
#include <algorithm>
#include <memory>
#include <vector>

#include "handler.h"

namespace jgs {
namespace {

// The registers of a block take at most about this much, so they stay in the second-level cache. Blocks small
// enough for the first level took up to 2.6 times as long, because each instruction is then decoded for too
// few edges.
constexpr int64_t kBlockBytes = 200 << 10;
// With several vectors for each edge, this many edges are enough to spread the decoding.
constexpr int64_t kWideBlockEdges = 16;
// The number by which the caller names the place of an array that all edges share.
constexpr int32_t kShared = 3;

Table ReadTable(const Buffer& buffer, int32_t place, const Message& message) {
  Require(0 <= place && place <= kShared && AccumulatorOf(TypeOf(buffer)) == Type::kF32,
          "an array of the message");
  const int64_t counts[] = {message.num_sources, message.num_destinations, message.num_edges, 1};
  const int64_t rows = counts[place];
  Require(rows > 0 && Size(buffer) % rows == 0, "an array of the message");
  const int64_t row_size = Size(buffer) / rows;
  char* data = static_cast<char*>(buffer.untyped_data());
  return {
      data,           data + buffer.size_bytes(),          row_size,        row_size * ElementBytes(buffer),
      TypeOf(buffer), Place(std::min(place, kShared - 1)), place == kShared};
}

void CheckInstructions(const Message& message, int64_t num_registers, int64_t first_sum) {
  const auto is_register = [&](int32_t number) { return 0 <= number && number < num_registers; };
  for (int64_t at = 0; at < message.num_instructions; ++at) {
    const auto& [opcode, result, operands] = message.instructions[at];
    Require(Opcode::kConstant <= opcode && opcode <= Opcode::kSelect && is_register(result),
            "an instruction");
    Require((opcode == Opcode::kConstant) == (at < message.num_constants), "a constant");
    const bool is_vector = result >= message.num_scalars;
    if (opcode >= Opcode::kSum) {
      Require(std::all_of(operands, operands + 3, is_register), "a register");
      Require(opcode != Opcode::kSum || operands[0] >= message.num_scalars, "a sum over features");
    } else if (opcode != Opcode::kConstant) {
      const auto [index, start, stride, factor] = operands;
      Require(factor < 0 || is_register(factor), "a register");
      const int64_t bounds[] = {0, first_sum, message.first_stored, message.num_tables};
      const int kind = int(opcode) - int(Opcode::kLoad);
      Require(bounds[kind] <= index && index < bounds[kind + 1] &&
                  (is_vector || opcode != Opcode::kLoad || !stride),
              "an access");
      const int64_t last = start + int64_t(stride) * (message.width - 1);
      Require(0 <= std::min<int64_t>(start, last) &&
                  std::max<int64_t>(start, last) < message.tables[index].row_size,
              "an access");
    }
  }
}

ffi::Future HandleMessage(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          int64_t num_sources, int64_t num_destinations, int64_t width, int64_t num_constants,
                          int64_t num_scalars, int64_t num_vectors, int64_t num_sums, bool sums_at_sources) {
  Buffers buffers(operands, results);
  const Buffer code = buffers.Operand(), places = buffers.Operand(), sources = buffers.Operand();
  for (const int64_t count : {num_sources, num_destinations, Size(sources), num_sums})
    RequireCount(count, "a count");
  for (const int64_t count : {width - 1, num_scalars, num_vectors})
    Require(0 <= count && count < 1 << 16, "the registers");
  Message message{};
  message.num_sources = num_sources;
  message.num_destinations = num_destinations;
  message.num_edges = Size(sources);
  message.source = Data<int32_t>(sources, Type::kS32, message.num_edges, "source");
  message.destination = Data<int32_t>(buffers.Operand(), Type::kS32, message.num_edges, "destination");
  message.edge = OptionalData<int32_t>(buffers.Operand(), Type::kS32, message.num_edges, "edge");
  message.end = sums_at_sources ? Place::kSource : Place::kDestination;
  message.num_instructions = Extent(code, 0);
  message.instructions =
      Data<Instruction>(code, Type::kS32, message.num_instructions * 6, "the instructions");
  message.num_constants = num_constants;
  message.num_scalars = num_scalars;
  message.width = width;
  message.padded_width = CeilDiv(width, kMostLanes) * kMostLanes;
  Require(0 <= num_constants && num_constants < message.num_instructions, "the constants");

  // The inputs come first, then the sums, which are updated in place, and then what is stored for each edge.
  auto tables = std::make_shared<std::vector<Table>>();
  const int32_t* input_places = Data<int32_t>(places, Type::kS32, Size(places), "the places");
  for (int64_t index = 0; index < Size(places); ++index) {
    tables->push_back(ReadTable(buffers.Operand(), input_places[index], message));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    const Place place = int64_t(index) < num_sums ? message.end : Place::kEdge;
    tables->push_back(ReadTable(buffers.Result(), int32_t(place), message));
    Require(tables->back().type == Type::kF32, "a result");
  }
  message.tables = tables->data();
  message.num_tables = tables->size();
  message.first_stored = Size(places) + num_sums;
  Require(message.first_stored <= message.num_tables, "the sums");
  CheckInstructions(message, num_scalars + num_vectors, Size(places));

  message.floats_per_edge = num_scalars * kMostLanes + num_vectors * message.padded_width;
  const int64_t edge_bytes = message.floats_per_edge * sizeof(float);
  const int64_t most_edges = width <= kMostLanes ? kMostBlockEdges : kWideBlockEdges;
  message.block = std::clamp<int64_t>(kBlockBytes / std::max<int64_t>(edge_bytes, 1), 2, most_edges);
  const int64_t parts =
      CountWorkers(pool, message.num_edges, message.num_instructions * message.padded_width);
  const int64_t scratch_bytes = message.block * edge_bytes +
                                message.num_tables * kMostBlockEdges * sizeof(int64_t) +
                                (num_scalars + num_vectors) * kViewBytes;
  return RunTasks(pool, parts, parts, scratch_bytes, [message, tables, parts](int64_t part, void* scratch) {
    ChosenKernels().message(message, part, parts, scratch);
  });
}

}  // namespace
}  // namespace jgs

JGS_HANDLER(jgs_cpu_propagate, jgs::HandleMessage,
            .RemainingArgs()
                .RemainingRets()
                .Attr<int64_t>("num_sources")
                .Attr<int64_t>("num_destinations")
                .Attr<int64_t>("width")
                .Attr<int64_t>("num_constants")
                .Attr<int64_t>("num_scalars")
                .Attr<int64_t>("num_vectors")
                .Attr<int64_t>("num_sums")
                .Attr<bool>("sums_at_sources"));
