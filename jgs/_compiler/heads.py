"""Finds the sums over each head's channels, which a GPU computes for all heads in one vector.

In `(q * k).sum(-1)[:, None] * v` with 8 heads of 32, a vector for each head would keep 32 threads busy, and
each head's score would be a scalar. Instead, the vector has 256 channels, the sum is taken *within* each 32
of them, and every channel gets its head's score. Whatever follows from the scores is as wide, and *repeats*
each of its 8 numbers 32 times.
"""

import collections
from collections.abc import Iterable

from jgs._compiler.kernel import Kernel
from jgs._compiler.operations import REDUCTIONS
from jgs._compiler.program import Step, Value
from jgs._structure.dtypes import is_float

# A head lies within one warp, and a shorter one is better unrolled.
_DEPTHS, _WIDEST = (8, 16, 32), 1024


def depths_of(steps: Iterable[Step]) -> dict[Value, int]:
    """The values that have a number for each head, with the channels of a head."""
    found: dict[Value, int] = {}
    for step in steps:
        count = step.outputs[0].aval.size
        depth = _depth(step) or next(
            (found[each] for each in step.inputs if each in found and each.aval.size == count), 0
        )
        if depth and count > 1 and count * depth <= _WIDEST:
            found.update(dict.fromkeys(step.outputs, depth))
    return found


def _depth(step: Step) -> int:
    if (step.name not in REDUCTIONS and step.name != "dot_general") or not is_float(
        step.outputs[0].aval.dtype
    ):
        return 0
    depth = step.inputs[0].aval.size // max(step.outputs[0].aval.size, 1)
    axes = step.params["dimension_numbers"][0] if step.name == "dot_general" else [step.params["axes"]]
    lasts = [
        max((axis for axis, size in enumerate(each.shape) if size > 1), default=0) for each in step.inputs
    ]
    is_last = all(
        last in own and each.shape[last] == depth
        for each, last, own in zip(step.inputs, lasts, axes, strict=True)
    )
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
