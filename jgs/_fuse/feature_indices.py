"""Tells indices along a feature axis from a graph's.

A tensor product is often written with the coordinates of its non-zero coefficients:

    out = zeros([E, 35, F]).at[:, i].add(x[:, j] * y[:, k] * c[:, None])

These look like a graph's gathers and scatter, but `i`, `j` and `k` are short constants along a feature axis.
Such steps work row by row, and a kernel unrolls them.
"""

import math

import numpy as np

from jgs._compiler.analysis import constants_of
from jgs._compiler.capture import is_readable
from jgs._compiler.program import Program, Step, Value, keeps_order
from jgs._fuse.indexing import unfit

# Such an index has at most this many entries, and the axis that it indexes at most that many.
_MOST_ENTRIES, _LONGEST_AXIS = 1 << 12, 1 << 10
# The indices may be columns of one constant, which JAX wraps and reshapes in a few steps.
_LARGEST_CONSTANT, _MOST_STEPS = 8 * _MOST_ENTRIES, 32
# On the leading axis, a short constant is a small graph, unless another axis is this long.
_FEWEST_ROWS = 1 << 10


def mark_built_in(program: Program) -> None:
    """Sets `built_in` of each such index, and of the constant factors that have a number for each entry."""
    lengths = set[int]()
    for step in program.steps:
        if step.name in ("gather", "scatter-add") and _is_along_features(step) and _mark(step.inputs[1]):
            lengths.add(step.inputs[1].aval.size)
    for step in program.steps if lengths else ():
        for value in step.inputs if step.name == "mul" else ():
            while (broadcast := value.made_by("broadcast_in_dim")) and keeps_order(broadcast):
                value = broadcast.inputs[0]
            if not unfit(value) and value.aval.size in lengths:
                _mark(value)


def has_built_in_index(step: Step) -> bool:
    return step.name in ("gather", "scatter-add") and step.inputs[1].built_in is not None


def _is_along_features(step: Step) -> bool:
    array, indices, indexed = *step.inputs[:2], step.params["dimension_numbers"][2]
    if unfit(array) or unfit(indices) or len(indexed) != 1 or step.params["dimension_numbers"][3]:
        return False
    [axis] = indexed
    has_rows = math.prod(array.shape[:axis]) > 1 or max(array.shape[axis + 1 :], default=0) >= _FEWEST_ROWS
    return has_rows and indices.aval.size <= _MOST_ENTRIES and array.shape[axis] <= _LONGEST_AXIS


def _mark(value: Value) -> bool:
    """Returns whether NumPy can compute the value from small constants."""
    steps = dict[Step, None]()

    def is_known(operand: Value, depth: int) -> bool:
        if unfit(operand) or operand.aval.size > _LARGEST_CONSTANT or depth + len(steps) > _MOST_STEPS:
            return False
        if operand.step is None:
            return isinstance(operand.constant, (int, float)) or (
                operand.constant is not None and is_readable(operand.constant)
            )
        found = operand.step in steps or all(is_known(each, depth + 1) for each in operand.step.inputs)
        steps[operand.step] = None
        return found

    if value.built_in is None and is_known(value, 0):
        known = constants_of(Program([], list(steps), [value])).get(value)
        value.built_in = None if known is None else np.array(known)
    return value.built_in is not None
