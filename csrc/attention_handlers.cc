// The handlers of attention's three passes and of the softmax. cpu/attention.py lists their operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Beside a plain sum, an edge of attention takes about this many times as long.
constexpr int64_t kCostFactor = 3;

template <Pass kPass>
ffi::Future HandleAttention(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                            int64_t num_sources, int64_t num_edges, int64_t heads, int64_t width,
                            int64_t score, double constant) {
  Require(0 <= score && score <= int64_t(Score::kDot), "score");
  Require(heads > 0 && width > 0 && width % kWidthMultiple == 0, "the width");
  Buffers buffers(operands, results);
  Attention problem{};
  problem.pass = kPass;
  problem.score = Score(score);
  problem.constant = constant;
  problem.heads = heads;
  problem.width = width;
  problem.rows = ReadRows(buffers, num_sources, num_edges);
  Require(problem.rows.source && problem.rows.num_rows > 0, "an empty problem");

  const int64_t num_rows = problem.rows.num_rows;
  const int64_t sources = kPass == Pass::kToSources ? num_rows : num_sources;
  const int64_t destinations = kPass == Pass::kToSources ? num_sources : num_rows;
  const int64_t row_size = heads * width, score_size = problem.score == Score::kGat ? heads : row_size;
  const int64_t att_size = problem.score == Score::kGatv2 ? row_size : 0, value_size = row_size - att_size;
  const Buffer key = buffers.Operand();
  const Type type = TypeOf(key);
  Require(IsFloat(type), "key");
  problem.key = ReadArray(key, type, sources * score_size, "key");
  problem.value = ReadArray(buffers.Operand(), type, sources * value_size, "value");
  problem.query = ReadArray(buffers.Operand(), type, destinations * score_size, "query");
  problem.att = ReadArray(buffers.Operand(), type, att_size, "att");
  problem.features = OptionalArray(buffers.Operand(), type, num_edges * score_size, "features");
  problem.bias = OptionalArray(buffers.Operand(), type, num_edges * heads, "bias");
  problem.scale = OptionalArray(buffers.Operand(), type, num_edges * heads, "scale");
  if (kPass != Pass::kForward) {
    problem.lse_top = ReadArray(buffers.Operand(), type, destinations * heads, "lse_top");
    problem.lse_rest = ReadArray(buffers.Operand(), type, destinations * heads, "lse_rest");
    problem.cotangent = ReadArray(buffers.Operand(), type, destinations * row_size, "cotangent");
  }

  const auto take_outputs = [&](std::initializer_list<int64_t> sizes) {
    std::copy(sizes.begin(), sizes.end(), problem.output_sizes);
    for (int output = 0; output < kPassOutputs; ++output) {
      problem.outputs[output] =
          Data(buffers.Result(), type, num_rows * problem.output_sizes[output], "a result");
    }
  };
  if (kPass == Pass::kForward) {
    take_outputs({row_size, heads, heads});
  } else if (kPass == Pass::kToSources) {
    problem.expected = ReadArray(buffers.Operand(), type, destinations * heads, "expected");
    take_outputs({score_size, value_size, 0});
  } else {
    problem.out = ReadArray(buffers.Operand(), type, destinations * row_size, "out");
    take_outputs({score_size, att_size, heads});
    // These results arrive filled with the gradient of padding, as aliases of further operands.
    const auto take_gradient = [&](const Array& input, int64_t edge_size) {
      return Data(buffers.Result(), type, input.data ? num_edges * edge_size : 0, "a gradient");
    };
    problem.features_gradient = take_gradient(problem.features, score_size);
    problem.bias_gradient = take_gradient(problem.bias, heads);
    problem.scale_gradient = take_gradient(problem.scale, heads);
  }
  return RunRows(pool, problem, ChosenKernels().attention(problem),
                 kCostFactor * row_size * ElementBytes(key));
}

ffi::Future HandleSoftmax(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          int64_t num_sources) {
  Buffers buffers(operands, results);
  const Buffer out = buffers.Result();
  const Type type = TypeOf(out);
  const int64_t num_edges = Extent(out, 0), row_size = Extent(out, 1), size = num_edges * row_size;
  const SegmentSoftmax problem{ReadRows(buffers, num_sources, num_edges),
                               Data<int32_t>(buffers.Operand(), Type::kS32, num_edges, "destination"),
                               ReadArray(buffers.Operand(), type, size, "values"),
                               OptionalArray(buffers.Operand(), type, size, "tangent"),
                               row_size,
                               Data(out, type, size, "the result")};
  Require(IsFloat(type), "the result");
  Require(size > 0 && problem.rows.num_rows > 0, "an empty problem");
  return RunRows(pool, problem, ChosenKernels().softmax(problem), kCostFactor * row_size * ElementBytes(out));
}

}  // namespace
}  // namespace jgs

#define JGS_ATTENTION_BINDING       \
  .RemainingArgs()                  \
      .RemainingRets()              \
      .Attr<int64_t>("num_sources") \
      .Attr<int64_t>("num_edges")   \
      .Attr<int64_t>("heads")       \
      .Attr<int64_t>("width")       \
      .Attr<int64_t>("score")       \
      .Attr<double>("constant")
JGS_HANDLER(jgs_cpu_attend, jgs::HandleAttention<jgs::Pass::kForward>, JGS_ATTENTION_BINDING);
JGS_HANDLER(jgs_cpu_attend_to_destinations, jgs::HandleAttention<jgs::Pass::kToDestinations>,
            JGS_ATTENTION_BINDING);
JGS_HANDLER(jgs_cpu_attend_to_sources, jgs::HandleAttention<jgs::Pass::kToSources>, JGS_ATTENTION_BINDING);

JGS_HANDLER(jgs_cpu_softmax, jgs::HandleSoftmax,
            .RemainingArgs().RemainingRets().Attr<int64_t>("num_sources"));
