"""Rewrites steps that work on all edges as a function of one edge, whose edge axes have length 1."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util

from jgs._compiler.capture import is_mostly_zero
from jgs._compiler.program import AnyJaxpr, Step, Value, bind, flatten
from jgs._fuse.axes import SUMMED, Axes, operand_axes, parameters_for, summed_axes
from jgs._fuse.indexing import unfit
from jgs._structure.dtypes import is_float

# A value, and the axes on which it has its edges.
Use = tuple[Value, Axes]

# Rows with fewer elements are cheap to store, and XLA gathers them about as fast as a kernel does.
WIDE = 16


@dataclasses.dataclass(frozen=True)
class _Operation:
    """A step that is cut off from its program. The same step in two equal layers compares equal."""

    content: Any
    operands: tuple[int, ...]
    run: Callable[[list[Any]], Sequence[Any]] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class OneEdge:
    """Operands are known by their position: first the inputs, and then the operations' results in turn."""

    operations: tuple[_Operation, ...]
    outputs: tuple[int, ...]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(inputs)
        for operation in self.operations:
            values += operation.run([values[each] for each in operation.operands])
        return [values[each] for each in self.outputs]


def is_built_in(value: Value) -> bool:
    """Whether the value is a constant that a kernel should know, so that its zeros and ones cost nothing."""
    constant = value.constant
    if value.built_in is not None:
        return True
    if (
        constant is None
        or isinstance(constant, jax.core.Tracer)
        or not isinstance(value.aval, jax.core.ShapedArray)
    ):
        return False
    return value.aval.size == 1 or is_mostly_zero(constant)


class Follower:
    """Follows edge axes from results to operands, also through the calls of `custom_jvp` functions.

    With `reads_rules`, such a call works edge by edge only if its derivative rule does too.
    """

    def __init__(self, *, reads_rules: bool = True) -> None:
        self._reads_rules = reads_rules
        self._found: dict[tuple[Step, Axes], list[Axes] | None] = {}
        self._calls: dict[tuple[Step, Axes], _CustomCall] = {}

    def __call__(self, step: Step, axes: Axes) -> list[Axes] | None:
        """The operands' axes, or None if the step does not work edge by edge."""
        key = step, axes
        if key not in self._found and step.name == "custom_jvp_call":
            call = self._calls[key] = _CustomCall(_detached(step), axes)
            self._found[key] = call.operand_axes if call.fits(with_rule=self._reads_rules) else None
        elif key not in self._found:
            self._found[key] = operand_axes(step, axes)
        return self._found[key]

    def adds_up(self, step: Step, index: int, axes: Axes) -> bool:
        """Whether the step sums these axes of an operand. Its result then has the axes `SUMMED`."""
        if found := summed_axes(step, index, axes):
            self._found[step, SUMMED] = found
        return bool(found)

    def collect(
        self, outputs: Sequence[Use], includes: Callable[[Step, Axes], bool]
    ) -> tuple[list[Use], list[tuple[Step, Axes]]]:
        """Goes back from `outputs` through the included steps. Returns the inputs, and the steps in order."""
        inputs, steps, done = list[Use](), list[tuple[Step, Axes]](), set[Use]()
        pending = list(reversed(outputs))
        while pending:
            value, axes = use = pending[-1]
            step = value.step if value.built_in is None else None
            if use in done:
                pending.pop()
            elif step is None or not includes(step, axes) or (found := self(step, axes)) is None:
                done.add(use)
                if not is_built_in(value) or any(axis is not None for axis in axes):
                    inputs.append(use)
            elif missing := [each for each in zip(step.inputs, found, strict=True) if each not in done]:
                pending += reversed(missing)
            else:
                done.update((each, axes) for each in step.outputs)
                steps.append((step, axes))
        return inputs, steps

    def function(
        self, inputs: Sequence[Use], steps: Sequence[tuple[Step, Axes]], outputs: Sequence[Use]
    ) -> OneEdge:
        """The `steps` as a function from `inputs` to `outputs`. Their other operands are constants."""
        positions, operations = {use: index for index, use in enumerate(inputs)}, []

        def position(use: Use) -> int:
            if use not in positions:
                positions[use] = len(positions)
                operations.append(_constant(use[0]))
            return positions[use]

        sliced = self._sliced_products(steps, outputs)
        for step, axes in steps:
            if step.name == "slice" and (step.inputs[0], axes) in sliced:
                continue  # Its product has given its result already.
            operands = tuple(map(position, zip(step.inputs, self(step, axes) or (), strict=True)))
            slices = sliced.get((step.outputs[0], axes), [])
            operations.append(self._operation(step, axes, operands, slices))
            for value in [each.outputs[0] for each in slices] or step.outputs:
                positions[value, axes] = len(positions)
        last = tuple(map(position, outputs))
        return OneEdge(tuple(operations), last)

    def _operation(self, step: Step, axes: Axes, operands: tuple[int, ...], slices: list[Step]) -> _Operation:
        if call := self._calls.get((step, axes)):
            return _Operation((call.body, self._reads_rules and call.rule), operands, call)
        found, params = tuple(self(step, axes) or ()), parameters_for(step, axes)
        run: Any = functools.partial(bind, _detached(step), **params)
        if step.name == "dot_general":
            run = functools.partial(_product, _detached(step), found, axes)
        columns = tuple((each.params["start_indices"][-1], each.outputs[0].shape[-1]) for each in slices)
        if columns:
            run = functools.partial(_by_columns, run, columns)
        return _Operation((step.name, found, columns, *params.items()), operands, run)

    def _sliced_products(
        self, steps: Sequence[tuple[Step, Axes]], outputs: Sequence[Use]
    ) -> dict[Use, list[Step]]:
        """The products with a shared matrix of which only ranges of columns are read, with those slices."""
        found: dict[Use, list[Step]] = {}
        for step, axes in steps:
            uses = list(zip(step.inputs, self(step, axes) or (), strict=True))
            for use in found.keys() & uses:
                is_range = step.name == "slice" and {*(step.params["strides"] or [1])} == {1}
                if is_range and step.outputs[0].shape[:-1] == use[0].shape[:-1]:
                    found[use].append(step)
                else:
                    del found[use]
            if step.name == "dot_general" and len(step.inputs[1].shape) == 2 and {*uses[1][1]} == {None}:
                (_, contracted), (_, batch) = step.params["dimension_numbers"]
                if tuple(contracted) == (0,) and not batch and (step.outputs[0], axes) not in outputs:
                    found[step.outputs[0], axes] = []
        return found


def _constant(value: Value) -> _Operation:
    known = value.constant if value.built_in is None else value.built_in
    constant = known if isinstance(known, (int, float)) else np.asarray(known)
    return _Operation((value.aval, np.asarray(constant).tobytes()), (), lambda _: [constant])


def _by_columns(
    multiply: Callable[..., Any], columns: Sequence[tuple[int, int]], operands: list[Any]
) -> list[Any]:
    """Gives ranges of a product's columns, each by its start and its length.

    An equivariant model cuts the weights of all its paths from one product. Here the long ranges share one
    product and the short ones another, so that a kernel finds whole vectors in the first and in its gradient.
    """
    rows, matrix = operands
    results: dict[int, Any] = {}
    for is_long in (True, False):
        if group := [index for index, (_, length) in enumerate(columns) if (length >= WIDE) == is_long]:
            blocks = [
                lax.slice_in_dim(matrix, columns[each][0], sum(columns[each]), axis=1) for each in group
            ]
            [product] = multiply([rows, lax.concatenate(blocks, 1)])
            parts = lax.split(product, [block.shape[1] for block in blocks], product.ndim - 1)
            results.update(zip(group, parts, strict=True))
    return [results[index] for index in range(len(columns))]


def _product(step: Step, operand_axes: Sequence[Axes], axes: Axes, operands: list[Any]) -> list[Any]:
    """Takes the edge axes out first. XLA would copy the operands of a gradient that contracts them too."""
    gone = [[axis for axis in edge_axes if axis is not None] for edge_axes in operand_axes]
    numbers = tuple(
        tuple(
            tuple(axis - sum(each < axis for each in edge_axes) for axis in listed if axis not in edge_axes)
            for listed, edge_axes in zip(pair, gone, strict=True)
        )
        for pair in step.params["dimension_numbers"]
    )
    [result] = bind(step, list(map(lax.squeeze, operands, gone)), dimension_numbers=numbers)
    return [lax.expand_dims(result, [axis for axis in axes if axis is not None and axes != SUMMED])]


def _detached(step: Step) -> Step:
    """JAX's caches keep a `OneEdge`, which must not keep the whole program and its constants alive."""
    return Step(step.equation, [], [], step.user_info, step.equation)


class _CustomCall:
    """The call of a `custom_jvp` function. Its body and its rule were both traced for all edges."""

    def __init__(self, step: Step, axes: Axes) -> None:
        self._step, self._axes = step, axes
        self._types: list[Any] = [atom.aval for atom in step.equation.invars]
        closed_over = step.params["num_consts"]
        self._moving = [
            index for index, aval in enumerate(self._types) if index >= closed_over and is_float(aval.dtype)
        ]
        self.operand_axes: list[Axes] = []

    def fits(self, *, with_rule: bool) -> bool:
        """A rule usually calls its own function, so the rules inside it are read only when needed."""
        results = [Value(variable.aval) for variable in self._step.equation.outvars]
        if any(unfit(each) or not is_float(each.aval.dtype) for each in results):
            return False
        return self.body is not None and (not with_rule or self.rule is not None)

    @functools.cached_property
    def body(self) -> OneEdge | None:
        return self._rewrite(self._step.params["call_jaxpr"])

    @functools.cached_property
    def rule(self) -> OneEdge | None:
        """Takes the operands and the moving ones' tangents, and gives the results and their tangents."""
        count = len(self._types)

        def rule(*given: Any) -> Any:
            def call(*moved: Any) -> Sequence[Any]:
                operands = dict(enumerate(given[:count])) | dict(zip(self._moving, moved, strict=True))
                return bind(self._step, list(operands.values()))

            return jax.jvp(call, [given[index] for index in self._moving], list(given[count:]))

        try:
            traced = jax.make_jaxpr(rule)(*self._types, *(self._types[index] for index in self._moving))
        except Exception:  # The user's rule may raise anything. It does so again if it is ever needed.
            return None
        return self._rewrite(traced)

    def _rewrite(self, jaxpr: AnyJaxpr) -> OneEdge | None:
        program, follower = flatten(jaxpr), Follower(reads_rules=False)
        outputs = [(value, self._axes) for value in program.outputs]
        read, steps = follower.collect(outputs, lambda *_: True)
        if not self.operand_axes:
            self.operand_axes = [dict(read).get(value, (None,) * len(self._axes)) for value in program.inputs]
        axes = [*self.operand_axes, *(self.operand_axes[index] for index in self._moving)]
        inputs = list(zip(program.inputs, axes, strict=False))
        others = {*read} - {*inputs}
        is_shared_constant = (
            value.constant is not None
            and not isinstance(value.constant, jax.core.Tracer)
            and {*edge_axes} == {None}
            for value, edge_axes in others
        )
        return follower.function(inputs, steps, outputs) if all(is_shared_constant) else None

    def __call__(self, operands: list[Any]) -> Sequence[Any]:
        call = jax.custom_jvp(lambda *given: self.body(*given))  # type: ignore[misc]

        @call.defjvp
        def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            if self.rule is None:
                raise NotImplementedError(
                    f"fuse cannot follow a higher derivative of the custom_jvp function at "
                    f"{self._step.source}. Put fuse around the derivative instead, as in fuse(grad(grad(f)))."
                )
            results = self.rule(*primals, *(tangents[index] for index in self._moving))
            return results[: len(results) // 2], results[len(results) // 2 :]

        with source_info_util.user_context(self._step.source_info.traceback):
            return call(*operands)
