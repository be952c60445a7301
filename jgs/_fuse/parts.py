"""Cuts the steps around a concatenation or a split into parts, so that each part can run apart.

    before:  h = concatenate([e, x[s]], 1) @ W
    after:   h = e @ W[:F] + x[s] @ W[F:]

The compiler can then move the second product to the nodes. The gradient of the first line splits a product
and sums one part, and is cut alike. So is one filter that is computed for all layers and split between them,
which no layer could otherwise compute for itself, and the concatenation in its gradient.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from jax import lax

from jgs._compiler.program import Program, Step, Value, bind, spliced
from jgs._fuse.axes import operand_axes, parameters_for
from jgs._fuse.labels import Labels
from jgs._fuse.one_edge import WIDE
from jgs._structure.dtypes import accumulator

# The steps that are cut. Any other gets the parts concatenated.
_CARRYING = {"add", "add_any", "sub", "mul", "div", "neg", "broadcast_in_dim", "reshape", "squeeze"}
_CARRYING |= {"transpose", "convert_element_type", "dot_general", "reduce_sum"}
Sizes = tuple[int, ...]


def cut_into_parts(program: Program, too_small: Container[int]) -> list[Step]:
    """The program's steps, with new ones for some values. Edge lists that are `too_small` stay."""
    if not any(step.name in ("concatenate", "split") for step in program.steps):
        return program.steps
    labels = Labels(program.steps, reads_rules=False)
    cutter = _Cutter(program, labels)
    for step in program.steps:
        if step not in labels.layouts or math.prod(labels.layouts[step].edge_shape) in too_small:
            continue
        if step.name == "concatenate":
            cutter.after_concatenation(step)
        elif step.name == "split":
            cutter.before_split(step)
    return [each for step in program.steps for each in cutter.in_place_of(step)]


class _Cutter:
    """A step that is cut gives its result as a concatenation, where its readers find the parts."""

    def __init__(self, program: Program, labels: Labels) -> None:
        self.labels, self.replaced = labels, dict[Step, list[Step]]()
        self._on_edges = {step for step in labels.layouts if not labels.is_sink(step)}
        self._depth = collections.Counter[Value]()  # The most sums on any path to a value.
        for step in program.steps:
            depth = max(map(self._depth.__getitem__, step.inputs), default=0) + (step in labels.sums)
            self._depth.update(dict.fromkeys(step.outputs, depth))
        self._most_rows = collections.Counter[tuple[int, ...]]()
        for rows in filter(None, (*labels.gathers.values(), *labels.sums.values())):
            self._most_rows[rows.edge_shape] = max(self._most_rows[rows.edge_shape], rows.access.num_rows)

    def in_place_of(self, step: Step) -> list[Step]:
        if step not in self.replaced:
            return [step]
        return [each for new in self.replaced[step] for each in self.in_place_of(new)]

    def after_concatenation(self, step: Step) -> None:
        [whole], axis = step.outputs, step.params["dimension"]
        parts = _leaves(whole, axis)
        if any(map(self._is_gathered, parts)):
            groups = itertools.groupby(parts, lambda part: part if self._is_gathered(part) else None)
            sizes = tuple(sum(part.shape[axis] for part in group) for _, group in groups)
            # The compiler can also split a difference that stands beside its operand, so it gets that whole.
            has_difference = any(
                part.made_by("sub") and {*part.step.inputs} & {*parts} for part in parts if part.step
            )
            for user in self.labels.users[whole]:
                if has_difference and user not in self.labels.totals:
                    continue
                if isinstance(user, Step) and user.name == "dot_general" and self._has_matrix(user):
                    self._cut_reader(user, whole, axis, sizes)
        elif self._are_layers([self._depth[part] for part in parts], parts, axis):
            sizes, waiting = tuple(part.shape[axis] for part in parts), [(whole, axis)]
            for value, value_axis in waiting:
                for user in self.labels.users[value]:
                    if (
                        isinstance(user, Step)
                        and (kept := self._cut_reader(user, value, value_axis, sizes)) is not None
                    ):
                        waiting.append((user.outputs[0], kept))

    def before_split(self, step: Step) -> None:
        [whole], axis, sizes = step.inputs, step.params["axis"], tuple(map(int, step.params["sizes"]))
        product = _behind_copies(whole).made_by("dot_general")
        is_for_sums = product and any(map(self._is_summed, step.outputs))
        if is_for_sums or self._are_layers(list(map(self._first_use, step.outputs)), step.outputs, axis):
            parts = self._parts(whole, axis, sizes)
            if parts:
                self._replace(step, parts, lambda *given: [lax.copy_p.bind(each) for each in given])

    def _has_matrix(self, step: Step) -> bool:
        return step in self.labels.totals or (
            step in self.labels.layouts and bool(self.labels.matrix_of(step))
        )

    def _is_of_nodes(self, step: Step | None) -> bool:
        """Whether it gathers or sums at what will likely be an end of the edges."""
        rows = self.labels.gathers.get(step) or self.labels.sums.get(step)  # type: ignore[arg-type]
        return rows is not None and rows.access.num_rows * WIDE > self._most_rows[rows.edge_shape]

    def _is_gathered(self, value: Value) -> bool:
        while step := value.made_by("squeeze", "reshape"):
            value = step.inputs[0]
        return value.step in self.labels.gathers and self._is_of_nodes(value.step)

    def _is_summed(self, value: Value) -> bool:
        for user in self.labels.users[value]:
            if isinstance(user, Step) and user.name in ("split", "reshape", "broadcast_in_dim"):
                if any(map(self._is_summed, user.outputs)):
                    return True
            elif isinstance(user, Step) and user in self.labels.sums and self._is_of_nodes(user):
                return True
        return False

    def _first_use(self, value: Value) -> int:
        depths = (
            self._first_use(each)
            if isinstance(user, Step) and self.labels.is_view(user)
            else self._depth[each]
            for user in self.labels.users[value]
            for each in user.outputs
        )
        return min(depths, default=self._depth[value])

    @staticmethod
    def _are_layers(depths: list[int], parts: Sequence[Value], axis: int) -> bool:
        """Whether each part is wide and belongs to another layer, as told by the sums before it."""
        return len({*depths}) == len(depths) > 1 and all(part.shape[axis] >= WIDE for part in parts)

    def _parts(self, value: Value, axis: int, sizes: Sizes) -> list[Value] | None:
        """The value's parts, if it is a concatenation of them or can be made one."""
        value = _behind_copies(value)
        step = value.step
        if step and step.name in _CARRYING and step in self._on_edges:
            self._cut(step, axis, sizes)
        parts = _leaves(value, axis, sizes)
        return parts if tuple(part.shape[axis] for part in parts) == sizes else None

    def _cut_reader(self, step: Step, value: Value, axis: int, sizes: Sizes) -> int | None:
        """Returns the result's axis if the step keeps the edges and the operand's `axis`."""
        if step.name not in _CARRYING or step not in self.labels.layouts or step in self.replaced:
            return None
        index = step.inputs.index(value)
        for result_axis, length in enumerate(step.outputs[0].shape):
            if (
                length == value.shape[axis]
                and (found := operand_axes(step, (result_axis,)))
                and found[index] == (axis,)
            ):
                self._cut(step, result_axis, sizes)
                return None if self.labels.is_sink(step) else result_axis
        if step.name == "reduce_sum" and axis in step.params["axes"]:
            self._in_parts(step, [axis], sizes, None)
        elif (
            step.name == "dot_general" and axis in (contracted := step.params["dimension_numbers"][0])[index]
        ):
            self._in_parts(
                step, [each[list(contracted[index]).index(axis)] for each in contracted], sizes, None
            )
        return None

    def _cut(self, step: Step, axis: int, sizes: Sizes) -> None:
        if found := operand_axes(step, (axis,)):
            self._in_parts(step, [operand_axis for (operand_axis,) in found], sizes, axis)

    def _in_parts(
        self, step: Step, axes: Sequence[int | None], sizes: Sizes, result_axis: int | None
    ) -> None:
        """Applies the step to each part of the operands' `axes`. With no `result_axis`, they add up."""
        operands = [
            (axis is not None and (self._parts(value, axis, sizes) or _leaves(value, axis))) or [value]
            for value, axis in zip(step.inputs, axes, strict=True)
        ]
        dtype = step.outputs[0].aval.dtype

        def function(*given: Any) -> list[Any]:
            arrays, columns = iter(given), []
            for parts, axis in zip(operands, axes, strict=True):
                leaves = list(itertools.islice(arrays, len(parts)))
                columns.append(leaves * len(sizes) if axis is None else _regrouped(leaves, axis, sizes))
            if result_axis is None:
                wider = {"preferred_element_type": accumulator(dtype)} if step.name == "dot_general" else {}
                terms = [bind(step, each, **wider)[0] for each in zip(*columns, strict=True)]
                return [functools.reduce(lax.add, terms).astype(dtype)]
            results = (
                bind(step, each, **parameters_for(step, (result_axis,), size))[0]
                for size, *each in zip(sizes, *columns, strict=True)
            )
            return [lax.concatenate(list(results), result_axis)]

        self._replace(step, [value for parts in operands for value in parts], function)

    def _replace(self, old: Step, operands: list[Value], function: Callable[..., list[Any]]) -> None:
        self.replaced[old] = spliced(function, operands, old.outputs, old)
        if old in self._on_edges:
            self._on_edges.update(step for step in self.replaced[old] if step.name == old.name)


def _behind_copies(value: Value) -> Value:
    while step := value.made_by("copy"):
        value = step.inputs[0]
    return value


def _leaves(value: Value, axis: int, sizes: Sizes = ()) -> list[Value]:
    """The arrays that are concatenated along the axis to make the value, or those of these `sizes`."""
    step = value.made_by("concatenate")
    if step is None or step.params["dimension"] != axis:
        return [value]
    if tuple(each.shape[axis] for each in step.inputs) == sizes:
        return step.inputs
    return [leaf for each in step.inputs for leaf in _leaves(each, axis)]


def _regrouped(leaves: list[Any], axis: int, sizes: Sizes) -> list[Any]:
    """The parts of the leaves' concatenation."""
    stops = [0, *itertools.accumulate(leaf.shape[axis] for leaf in leaves)]
    wanted = [0, *itertools.accumulate(sizes)]
    if not {*wanted} <= {*stops}:
        return list(lax.split(lax.concatenate(leaves, axis), sizes, axis))
    return [
        lax.concatenate(leaves[stops.index(a) : stops.index(b)], axis) for a, b in itertools.pairwise(wanted)
    ]
