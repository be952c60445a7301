// All vectorised kernels, compiled once for each instruction set JGS_ISA.
//
// Everything in this directory has internal linkage and calls no inline function of the standard library,
// so the linker cannot give one instruction set's code to another's caller.
#include "aggregate.h"
#include "attention.h"
#include "edge_dot.h"

#define JGS_KERNELS_NAMED(name) \
  const Kernels name##_kernels = {#name, ChooseAggregate, ChooseAttention, RunEdgeDot}
#define JGS_KERNELS(name) JGS_KERNELS_NAMED(name)

namespace jgs {
JGS_KERNELS(JGS_ISA);
}
