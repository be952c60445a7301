// The handlers of attention's three passes and of the softmax. cpu_attention.py lists their operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Beside a plain sum, an edge of attention takes about this many times as long.
constexpr int64_t kCostFactor = 3;

template <Pass kPass>
ffi::Future HandleAttention(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                            int64_t num_columns, int64_t num_edges, int64_t heads, int64_t depth,
                            int64_t score, double constant) {
  Require(0 <= score && score <= int64_t(Score::kDot), "score");
  Require(heads > 0 && depth > 0 && depth % kDepthMultiple == 0, "the width");
  Buffers buffers(operands, results);
  Attention problem{};
  problem.pass = kPass;
  problem.score = Score(score);
  problem.constant = constant;
  problem.heads = heads;
  problem.depth = depth;
  problem.rows = ReadRows(buffers, num_columns, num_edges);
  Require(problem.rows.column && problem.rows.num_rows > 0, "an empty problem");

  const int64_t num_rows = problem.rows.num_rows;
  const int64_t sources = kPass == Pass::kToSources ? num_rows : num_columns;
  const int64_t destinations = kPass == Pass::kToSources ? num_columns : num_rows;
  const int64_t width = heads * depth, score_width = problem.score == Score::kGat ? heads : width;
  const int64_t att_width = problem.score == Score::kGatv2 ? width : 0, value_width = width - att_width;
  const Buffer key = buffers.Operand();
  const Type type = TypeOf(key);
  Require(IsFloat(type), "key");
  problem.key = ReadArray(key, type, sources * score_width, "key");
  problem.value = ReadArray(buffers.Operand(), type, sources * value_width, "value");
  problem.query = ReadArray(buffers.Operand(), type, destinations * score_width, "query");
  problem.att = ReadArray(buffers.Operand(), type, att_width, "att");
  problem.features = OptionalArray(buffers.Operand(), type, num_edges * score_width, "features");
  problem.bias = OptionalArray(buffers.Operand(), type, num_edges * heads, "bias");
  problem.scale = OptionalArray(buffers.Operand(), type, num_edges * heads, "scale");
  if (kPass != Pass::kForward) {
    problem.lse_top = ReadArray(buffers.Operand(), type, destinations * heads, "lse_top");
    problem.lse_rest = ReadArray(buffers.Operand(), type, destinations * heads, "lse_rest");
    problem.cotangent = ReadArray(buffers.Operand(), type, destinations * width, "cotangent");
  }

  const auto take_outputs = [&](std::initializer_list<int64_t> widths) {
    std::copy(widths.begin(), widths.end(), problem.output_widths);
    for (int output = 0; output < kPassOutputs; ++output) {
      problem.outputs[output] =
          Data(buffers.Result(), type, num_rows * problem.output_widths[output], "a result");
    }
  };
  if (kPass == Pass::kForward) {
    take_outputs({width, heads, heads});
  } else if (kPass == Pass::kToSources) {
    problem.expected = ReadArray(buffers.Operand(), type, destinations * heads, "expected");
    take_outputs({score_width, value_width, 0});
  } else {
    problem.out = ReadArray(buffers.Operand(), type, destinations * width, "out");
    take_outputs({score_width, att_width, heads});
    // These results arrive filled with the gradient of padding, as aliases of further operands.
    const auto take_gradient = [&](const Array& input, int64_t edge_width) {
      return Data(buffers.Result(), type, input.data ? num_edges * edge_width : 0, "a gradient");
    };
    problem.features_gradient = take_gradient(problem.features, score_width);
    problem.bias_gradient = take_gradient(problem.bias, heads);
    problem.scale_gradient = take_gradient(problem.scale, heads);
  }
  return RunRows(pool, problem, ChosenKernels().attention(problem), kCostFactor * width * ElementBytes(key));
}

ffi::Future HandleSoftmax(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          int64_t num_columns) {
  Buffers buffers(operands, results);
  const Buffer out = buffers.Result();
  const Type type = TypeOf(out);
  const int64_t num_edges = Extent(out, 0), width = Extent(out, 1), size = num_edges * width;
  const SegmentSoftmax problem{ReadRows(buffers, num_columns, num_edges),
                               Data<int32_t>(buffers.Operand(), Type::kS32, num_edges, "destination"),
                               ReadArray(buffers.Operand(), type, size, "values"),
                               OptionalArray(buffers.Operand(), type, size, "tangent"),
                               width,
                               Data(out, type, size, "the result")};
  Require(IsFloat(type), "the result");
  Require(size > 0 && problem.rows.num_rows > 0, "an empty problem");
  return RunRows(pool, problem, ChosenKernels().softmax(problem), kCostFactor * width * ElementBytes(out));
}

}  // namespace
}  // namespace jgs

#define JGS_ATTENTION_BINDING       \
  .RemainingArgs()                  \
      .RemainingRets()              \
      .Attr<int64_t>("num_columns") \
      .Attr<int64_t>("num_edges")   \
      .Attr<int64_t>("heads")       \
      .Attr<int64_t>("depth")       \
      .Attr<int64_t>("score")       \
      .Attr<double>("constant")
JGS_HANDLER(jgs_cpu_attend, jgs::HandleAttention<jgs::Pass::kForward>, JGS_ATTENTION_BINDING);
JGS_HANDLER(jgs_cpu_attend_to_destinations, jgs::HandleAttention<jgs::Pass::kToDestinations>,
            JGS_ATTENTION_BINDING);
JGS_HANDLER(jgs_cpu_attend_to_sources, jgs::HandleAttention<jgs::Pass::kToSources>, JGS_ATTENTION_BINDING);

JGS_HANDLER(jgs_cpu_softmax, jgs::HandleSoftmax,
            .RemainingArgs().RemainingRets().Attr<int64_t>("num_columns"));
