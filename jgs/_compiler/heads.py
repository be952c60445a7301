"""Finds the sums over each head's channels, which a kernel computes for all heads in one vector.

In `(q * k).sum(-1)[:, None] * v` with 8 heads of 32, a vector for each head would keep 32 threads busy, and
each head's score would be a scalar. Instead, the vector has 256 channels, the sum is taken *within* each 32
of them, and every channel gets its head's score. Whatever follows from the scores is as wide, and *repeats*
each of its 8 numbers 32 times. A CPU holds such a vector as just those 8.
"""

import collections
from collections.abc import Iterable, Sequence

from jgs._compiler.analysis import Analysis
from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import REDUCTIONS
from jgs._compiler.program import Step, Value
from jgs._compiler.unrolling import NARROWEST, reduced_last_axis
from jgs._structure.dtypes import is_float

# A head lies within one warp, and a shorter one is better unrolled.
_DEPTHS, _WIDEST = (8, 16, 32), 1024


def depths_of(steps: Iterable[Step], attended: Sequence[Value]) -> dict[Value, int]:
    """The values that have a number for each head, with the channels of a head.

    A softmax's score and values are `attended`. They show the heads even if nothing is summed over them.
    """
    found: dict[Value, int] = {}
    for value in attended[2:]:
        count, size = attended[0].aval.size, value.aval.size
        if count > 1 and size <= _WIDEST and size // count in _DEPTHS:
            found[attended[0]] = size // count
    for step in steps:
        count = step.outputs[0].aval.size
        depth = _depth(step) or next(
            (found[each] for each in step.inputs if each in found and each.aval.size == count), 0
        )
        if depth and count > 1 and count * depth <= _WIDEST:
            found.update(dict.fromkeys(step.outputs, depth))
    return found


def projections(analysis: Analysis, depths: dict[Value, int]) -> list[Step]:
    """The products with a shared matrix that mix the heads' numbers with other features, or with each other.

    They would take the heads apart again. Their operands are narrow, so a matrix product costs little.
    """
    of_heads = set(depths)
    for step in reversed(analysis.program.steps):
        if step.outputs[0] in of_heads:
            of_heads.update(each for each in step.inputs if each.aval.size == step.outputs[0].aval.size)
    found = []
    for step in (each for each in analysis.program.steps if each.name == "dot_general" and not _depth(each)):
        varying = [value for value in (*step.inputs, *step.outputs) if value in analysis.varying]
        is_large = max(value.aval.size for value in varying or step.outputs) >= NARROWEST
        if (
            len(varying) == 2
            and is_large
            and not of_heads.isdisjoint(varying)
            and not step.params["dimension_numbers"][1][0]
        ):
            found.append(step)
    return found


def _depth(step: Step) -> int:
    """The channels of a head, if the step reduces each head's channels and nothing else. Otherwise 0."""
    if step.name not in (*REDUCTIONS, "dot_general") or not is_float(step.outputs[0].aval.dtype):
        return 0
    depth = step.inputs[0].aval.size // max(step.outputs[0].aval.size, 1)
    is_last = all(reduced_last_axis(step, side) == depth for side in range(len(step.inputs)))
    return depth if depth in _DEPTHS and is_last and len({each.aval.size for each in step.inputs}) == 1 else 0


def stay_joined(kernels: Iterable[Kernel]) -> bool:
    """False if the kernels also take heads one by one, as a tensor product of 32 channels does.

    That would load rows twice, and could round one sum in two ways.
    """
    made = [
        (kernel.operations[each], kernel.operations.steps[each])
        for kernel in kernels
        for each in kernel.order
    ]
    widths = collections.Counter(operation.width for operation, _ in made)
    apart = {step for operation, step in made if operation.name == "across"}
    return not any(
        step in apart or widths[operation.detail[1]] > widths[operation.width]
        for operation, step in made
        if operation.name == "within"
    )
