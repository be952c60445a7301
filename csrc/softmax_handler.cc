// The handler of the softmax. cpu/backend.py lists its operands.
#include "handler.h"
#include "row_schedule.h"

namespace jgs {
namespace {

// Beside a plain sum, an edge of a softmax takes about this many times as long.
constexpr int64_t kCostFactor = 3;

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

JGS_HANDLER(jgs_cpu_softmax, jgs::HandleSoftmax,
            .RemainingArgs().RemainingRets().Attr<int64_t>("num_sources"));
