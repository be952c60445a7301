"""Estimates what one edge takes in a kernel, in bytes that stream through memory."""

from jgs._compiler.kernel import Kernel, results_of
from jgs._compiler.operations import RULES
from jgs._compiler.products import count_terms

# What a byte costs, by its `Kernel.index`, against one that streams through memory. Those at the row are read
# once for all its edges, and those at the other end come partly from the last-level cache.
_BYTE_COST = {"edge": 1.0, "other": 0.7, "row": 0.05, "shared": 0.0, "product": 0.05}
# Edges tend to be listed by destination, and arrays on edges are then read in order.
_END_COST = {"destination": 1.0, "source": 1.02}
# What one instruction on one channel costs in that unit, and a kernel's own indices and launch.
INSTRUCTION_COST, _KERNEL_COST = 0.1, 64


def cost(kernel: Kernel) -> float:
    total = _KERNEL_COST + count_terms(kernel.products, kernel.outer_sums) * INSTRUCTION_COST
    total += sum(output.value.aval.size * output.dtype.itemsize for output in kernel.stores)
    for number in kernel.operations.needed_by(results_of(kernel.outputs)):
        name, _, _, width, load = kernel.operations[number]
        if name == "load":
            total += (
                width // load.repeat * load.value.aval.dtype.itemsize * _BYTE_COST[kernel.index(load.value)]
            )
        elif name in RULES:
            total += width * RULES[name].cost * INSTRUCTION_COST
    return total * _END_COST[kernel.end]
