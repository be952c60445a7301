"""Chooses what a region stores for later ones, and what those compute again.

The gradient of `silu(x[s] @ W)` reads the product and its sigmoid, both of which the forward pass has had.
Storing a value costs a write and a read, and computing it again costs its steps and whatever they read. The
cheapest choice is a minimum cut through the steps: those before it are done, and those behind it repeated.
"""

from collections.abc import Callable, Collection, Container, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jgs._compiler import saving
from jgs._compiler.costs import INSTRUCTION_COST
from jgs._compiler.products import LONGEST_SHORT_SIDE, Scope
from jgs._compiler.program import Step, Value
from jgs._fuse.labels import Labels

# What a byte costs if it streams through memory, is gathered (partly from a cache), or is computed again.
_BYTE, _GATHERED_BYTE, _COMPUTED_BYTE = 64, 24, 1
_MULTIPLICATION = int(INSTRUCTION_COST * _BYTE)  # One term of a matrix product, inside a kernel.
_NEVER = 1 << 29
_SOURCE, _SINK = 0, 1


def values_to_store(
    labels: Labels,
    steps: Sequence[Step],
    is_open: Callable[[Value], bool],
    computed: Container[Step],
    once: Container[Step],
    wanted: Collection[Value],
    scope: Scope | None,
) -> list[Value]:
    """The cheapest values from which a later region can have the `wanted` ones.

    Args:
        labels: those of the program.
        steps: all that can be computed by now, in order.
        is_open: whether a region has to compute a value, rather than read it.
        computed: the steps that this region runs anyway. Any other runs once, now or later.
        once: the steps that must not be repeated.
        wanted: what the steps that cannot run yet read.
        scope: the matrix products that the kernels run themselves.
    """
    numbers: dict[Step | Value, int] = {}
    arcs: dict[tuple[int, int], int] = {}

    def number(node: Step | Value) -> int:
        return numbers.setdefault(node, len(numbers) + 2)

    inside = {step for step in steps if scope and _fits_kernel(labels, step, scope)}
    in_memory = {
        value
        for step in steps
        if step in computed
        and step not in inside
        and _is_large_product(labels, step)
        and not _is_of_nodes(labels, step)
        for value in (*step.inputs, *step.outputs)
    }
    at_hand = {step for step in steps if step in labels.gathers and step in computed}
    for step in steps:
        joined = labels.joined(step)
        arcs[_SOURCE, number(step)] = (
            _NEVER if step in once else _cost_of(labels, step, step in computed, step in inside)
        )
        if any(value.step in at_hand for value in joined):
            at_hand.add(step)
            # Later regions seldom share their loads, so a step that shrinks its operands is best done now.
            read, written = (
                sum(_bytes(labels, step, each) for each in values) for values in (joined, step.outputs)
            )
            if step not in computed and 2 * written < read and not labels.is_view(step):
                arcs[_SOURCE, number(step)] += _BYTE * read
        for value, axes in labels.uses(step):
            if None not in axes:
                arcs[number(value), number(step)] = _NEVER
                if value not in joined or not is_open(value):
                    arcs[_SOURCE, number(value)] = _BYTE * _bytes(labels, step, value)
        for value in filter(is_open, step.outputs):
            passes = 1 if value in in_memory else 2
            arcs[number(step), number(value)] = passes * _BYTE * _bytes(labels, step, value)
    arcs.update({(number(value), _SINK): _NEVER for value in wanted})

    rows, columns = np.array(list(arcs), np.int32).T
    capacities = np.minimum(list(arcs.values()), _NEVER).astype(np.int32)
    graph = sparse.csr_array((capacities, (rows, columns)), shape=(len(numbers) + 2,) * 2)
    is_unused = (graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow) > 0
    # A step comes before the cut only if it must, so that no region does another's work for nothing.
    before = set(csgraph.breadth_first_order(is_unused, _SOURCE, return_predecessors=False).tolist())

    needed, stored = set(wanted), list[Value]()
    for step in reversed(steps):
        if results := [value for value in step.outputs if value in needed and is_open(value)]:
            if number(step) in before:
                stored += results
            else:
                needed.update(labels.joined(step))
    return stored[::-1]


def _bytes(labels: Labels, step: Step, value: Value) -> int:
    return value.aval.size * value.aval.dtype.itemsize // int(np.prod(labels.layouts[step].edge_shape))


def _is_large_product(labels: Labels, step: Step) -> bool:
    matrix = labels.matrix_of(step)
    return matrix is not None and saving.shorter_side(step, step.inputs.index(matrix)) > LONGEST_SHORT_SIDE


def _fits_kernel(labels: Labels, step: Step, scope: Scope) -> bool:
    """Whether the step multiplies one row of each edge by a matrix of a size that the kernels take.

    This is an estimate from shapes. `products.as_product` decides later, also by types and precision.
    """
    if not (matrix := labels.matrix_of(step)) or _is_of_nodes(labels, step):
        return False
    row = step.inputs[1 - step.inputs.index(matrix)]
    rows, columns = (_bytes(labels, step, each) // each.aval.dtype.itemsize for each in (row, *step.outputs))
    return rows * columns == matrix.aval.size and scope.has(step, rows, columns)


def _is_of_nodes(labels: Labels, step: Step) -> bool:
    """Whether the step reads nothing on edges but a gather, through views."""
    makers = [value.step for value in labels.joined(step) if value.step]
    return len(makers) == 1 and (
        makers[0] in labels.gathers or (labels.is_view(makers[0]) and _is_of_nodes(labels, makers[0]))
    )


def _cost_of(labels: Labels, step: Step, is_repeated: bool, is_inside: bool) -> int:
    """What it adds to run the step in a later region."""
    written = sum(_bytes(labels, step, value) for value in step.outputs)
    if step in labels.gathers:
        return _GATHERED_BYTE * written
    if labels.is_view(step) or not is_repeated:
        return 0
    if is_inside and (matrix := labels.matrix_of(step)):
        return _MULTIPLICATION * matrix.aval.size
    if _is_large_product(labels, step):
        # A hoisted one is only gathered again.
        return _GATHERED_BYTE * written if _is_of_nodes(labels, step) else 4 * _BYTE * written
    return written * _COMPUTED_BYTE * (8 if labels.matrix_of(step) else 1)
