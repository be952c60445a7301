"""Says whether a step works edge by edge, and where its operands then have their edge axis.

Take `y = x * w`, where `x` is `[E, 3, F]` and `w` is `[1, 1, F]`. Index `e` on axis 0 of `y` needs only index
`e` on axis 0 of `x`, and all of `w`. So for axis 0 of the result, the operands' axes are `[0, None]`. Such a
step computes a single edge once every edge axis has length 1, and few steps need new parameters for that.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jgs._compiler.operations import COMPOSED, RULES
from jgs._compiler.program import Step, keeps_order
from jgs._fuse.indexing import unfit

# A value's axis for each axis of the edge list. That has two, `[N, K]`, for a dense neighbour list.
Axes = tuple[int | None, ...]
# The `Axes` of a result that adds up all edges, and so has no edge axis.
SUMMED: Axes = (-1,)
# Each operand's axis for one axis of the results, or None if the step mixes the entries on that axis.
_Found = list[int | None] | None

_ELEMENTWISE = {*RULES, *COMPOSED, "copy", "stop_gradient", "erf_inv"} - {"bitcast_convert_type"}


def operand_axes(step: Step, axes: Axes) -> list[Axes] | None:
    """The operands' edge axes, given those of the results. None if the step does not work edge by edge."""
    rule = _RULES.get(step.name)
    if rule is _by_built_in_index and step.inputs[1].built_in is None:
        return None
    if rule is None or any(unfit(value) or not value.aval.size for value in (*step.inputs, *step.outputs)):
        return None
    found: list[Any] = [[None] * len(step.inputs) if axis is None else rule(step, axis) for axis in axes]
    return None if None in found else list(zip(*found, strict=True))


def summed_axes(step: Step, index: int, axes: Axes) -> list[Axes] | None:
    """The operands' edge axes, if the step adds up these axes of the operand at `index`."""
    if step.name == "reduce_sum":
        return [axes] if {*axes} <= {*step.params["axes"]} else None
    if step.name != "dot_general" or any(map(unfit, step.inputs)):
        return None
    contracted = [list(each) for each in step.params["dimension_numbers"][0]]
    if not {*axes} <= {*contracted[index]}:
        return None
    return [tuple(side[contracted[index].index(axis)] for axis in axes) for side in contracted]


def for_one_edge(shape: tuple[int, ...], axes: Axes, length: int = 1) -> tuple[int, ...]:
    return tuple(length if axis in axes else size for axis, size in enumerate(shape))


def parameters_for(step: Step, axes: Axes, length: int = 1) -> dict[str, Any]:
    """The step's parameters, changed so that its result has this `length` on these `axes`."""
    if step.name == "gather":
        array_axes = tuple(None if axis is None else _spanned(step)[axis] for axis in axes)
        return step.params | {"slice_sizes": for_one_edge(step.params["slice_sizes"], array_axes)}
    name = _SHAPES.get(step.name)
    return step.params | ({name: for_one_edge(step.params[name], axes, length)} if name else {})


def _unless_repeated(step: Step, axis: int, candidates: list[int | None]) -> _Found:
    """An operand's axis of length 1 is broadcast, so it is no edge axis."""
    length = step.outputs[0].shape[axis]
    pairs = zip(step.inputs, candidates, strict=True)
    return [
        at if at is not None and value.shape and value.shape[at] == length else None for value, at in pairs
    ]


def _elementwise(step: Step, axis: int) -> _Found:
    return _unless_repeated(step, axis, [axis] * len(step.inputs))


def _broadcast(step: Step, axis: int) -> _Found:
    placed = list(step.params["broadcast_dimensions"])
    return _unless_repeated(step, axis, [placed.index(axis) if axis in placed else None])


def _reshape(step: Step, axis: int) -> _Found:
    old, new = step.inputs[0].shape, step.outputs[0].shape
    for old_axis, size in enumerate(old if keeps_order(step) else ()):
        if size == new[axis] and math.prod(old[:old_axis]) == math.prod(new[:axis]):
            return [old_axis]
    return None


def _along(name: str) -> Callable[[Step, int], _Found]:
    """The rule for a step that works along the axes in this parameter, and keeps the rank."""
    return lambda step, axis: None if axis in np.atleast_1d(step.params[name]) else [axis] * len(step.inputs)


def _removing(name: str) -> Callable[[Step, int], _Found]:
    """The rule for a step that removes the axes in this parameter."""

    def rule(step: Step, axis: int) -> _Found:
        removed = np.atleast_1d(step.params[name])
        return [[old_axis for old_axis in range(len(step.inputs[0].shape)) if old_axis not in removed][axis]]

    return rule


def _stack(step: Step, axis: int) -> _Found:
    new = step.params["axis"]
    return None if axis == new else [axis - (axis > new)] * len(step.inputs)


def _if_same_length(step: Step, axis: int) -> _Found:
    return [axis] if step.inputs[0].shape[axis] == step.outputs[0].shape[axis] else None


def _product(step: Step, axis: int) -> _Found:
    """The result has the batch axes, then the left operand's free axes, and then the right one's."""
    contracted, batch = step.params["dimension_numbers"]
    left, right = (
        [free for free in range(len(value.shape)) if free not in (*contracted[side], *batch[side])]
        for side, value in enumerate(step.inputs)
    )
    origins: list[Any] = [*zip(*batch, strict=True), *((free, None) for free in left)]
    return list([*origins, *((None, free) for free in right)][axis])


def _spanned(step: Step) -> dict[int, int]:
    """Maps each axis of a gather's result or a scatter's updates to the array's axis that it copies whole."""
    windows, dropped, indexed, *_ = step.params["dimension_numbers"]
    array, moved = step.inputs[0], step.outputs[0] if step.name == "gather" else step.inputs[2]
    pairs = zip(windows, (axis for axis in range(len(array.shape)) if axis not in dropped), strict=False)
    return {
        copy: axis for copy, axis in pairs if axis not in indexed and moved.shape[copy] == array.shape[axis]
    }


def _by_built_in_index(step: Step, axis: int) -> _Found:
    if step.name == "gather":
        return [_spanned(step)[axis], None] if axis in _spanned(step) else None
    return next(([axis, None, copy] for copy, spanned in _spanned(step).items() if spanned == axis), None)


_RULES: dict[str, Callable[[Step, int], _Found]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **{f"reduce_{how}": _removing("axes") for how in ("sum", "prod", "max", "min", "and", "or")},
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "cumsum": _along("axis"),
    "dot_general": _product,
    "gather": _by_built_in_index,
    "scatter-add": _by_built_in_index,
    "pad": lambda step, axis: None if any(step.params["padding_config"][axis]) else [axis, None],
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "slice": _if_same_length,
    "split": _along("axis"),
    "squeeze": _removing("dimensions"),
    "stack": _stack,
    "tile": _if_same_length,
    "transpose": lambda step, axis: [step.params["permutation"][axis]],
    "unstack": _removing("axis"),
}
# The parameters that hold the length of an edge axis.
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}
