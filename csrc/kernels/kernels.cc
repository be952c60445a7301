// All vectorised kernels, compiled once for each instruction set JGS_ISA.
//
// Everything in this directory has internal linkage and calls no inline function of the standard library,
// so the linker cannot give one instruction set's code to another's caller.
#include "aggregate.h"

#ifdef __AVX512F__
// These use narrow vectors only, so compiling them again would gain nothing.
namespace jgs {
static RowKernel<SegmentSoftmax> ChooseSoftmax(const SegmentSoftmax& problem) {
  return avx2_kernels.softmax(problem);
}
static void RunEdgeDot(const EdgeDot& problem, int64_t begin, int64_t end) {
  avx2_kernels.edge_dot(problem, begin, end);
}
}  // namespace jgs
#else
#include "edge_dot.h"
#include "softmax.h"
#endif

#define JGS_KERNELS_NAMED(name) \
  const Kernels name##_kernels = {#name, ChooseAggregate, ChooseSoftmax, RunEdgeDot}
#define JGS_KERNELS(name) JGS_KERNELS_NAMED(name)

namespace jgs {
JGS_KERNELS(JGS_ISA);
}
