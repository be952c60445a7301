"""A jaxpr with its nested calls inlined, so that it can be followed across them and run in parts."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jgs._sharding.mesh import vary_alike

# The source line of a step is then the user's, and never one of jgs.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

# A `Jaxpr` or a `ClosedJaxpr`. Newer JAX releases have one class for both.
AnyJaxpr = Any
# The calls that only say how a function is differentiated, with the parameter that holds the function.
_CALLS_WITH_RULES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
}


@dataclasses.dataclass(eq=False)
class Value:
    """An argument, a constant, or a result of `step`."""

    aval: Any
    step: Step | None = None
    constant: Any = None
    built_in: Any = None  # Its elements, if `fuse` wants them printed into a kernel as constants.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    def made_by(self, *primitives: str) -> Step | None:
        return self.step if self.step is not None and self.step.name in primitives else None

    def unshaped(self) -> Value:
        """The value before it was reshaped, which has the same bytes in memory."""
        step = self.made_by("reshape", "squeeze", "broadcast_in_dim", "copy")
        if step is None or step.inputs[0].aval.size != self.aval.size or not keeps_order(step):
            return self
        return step.inputs[0].unshaped()


@dataclasses.dataclass(eq=False)
class Step:
    """One equation of a jaxpr, linked to the values that it reads and makes."""

    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    source_info: Any
    origin: JaxprEqn  # the equation of the outermost jaxpr that this one is, or was inlined from
    caller: Step | None = None  # The call that it was inlined from.

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_body(self) -> bool:
        """Whether the step holds a jaxpr, as a loop does."""
        return any(True for _ in jaxprs_in_params(self.params))

    @property
    def user_info(self) -> Any:
        """A step of one of JAX's jitted functions has no line of the user's, but its call has."""
        if self.caller and not source_info_util.summarize(self.source_info):
            return self.caller.user_info
        return self.source_info

    @property
    def source(self) -> str:
        return source_info_util.summarize(self.user_info)


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


def keeps_order(step: Step) -> bool:
    """False for the rare reshape or broadcast that also transposes."""
    axes = list(step.params.get("broadcast_dimensions", ()))
    return axes == sorted(axes) and not (step.name == "reshape" and step.params["dimensions"])


def open_jaxpr(jaxpr: AnyJaxpr) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_from_jgs(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith("jgs_")


def flatten(jaxpr: AnyJaxpr, only: Container[int] | None = None, *, opens_rules: bool = False) -> Program:
    """Inlines every plain `jit`. `only` limits that, among the outermost ones, to equations of these ids.

    `opens_rules` also inlines the calls that say how a function is differentiated.
    """
    steps: list[Step] = []

    def visit(closed: AnyJaxpr, arguments: Sequence[Value], call: Step | None) -> list[Value]:
        body = open_jaxpr(closed)
        values = dict(zip(body.invars, arguments, strict=True))
        for variable, constant in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = Value(variable.aval, constant=constant)

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, constant=_without_mesh(atom)) if isinstance(atom, Literal) else values[atom]
            )

        for equation in body.eqns:
            inputs = [read(atom) for atom in equation.invars]
            step = Step(
                equation, inputs, [], _source_info(equation, call), call.origin if call else equation, call
            )
            allowed = call is not None or only is None or id(equation) in only or _is_take(equation)
            if allowed and _is_plain_jit(equation):
                step.outputs = visit(equation.params["jaxpr"], inputs, step)
            elif opens_rules and step.name in _CALLS_WITH_RULES:
                step.outputs = visit(equation.params[_CALLS_WITH_RULES[step.name]], inputs, step)
            else:
                step.outputs = [Value(variable.aval, step) for variable in equation.outvars]
                steps.append(step)
            values.update(zip(equation.outvars, step.outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    inputs = [Value(variable.aval) for variable in open_jaxpr(jaxpr).invars]
    outputs = visit(jaxpr, inputs, None)
    return Program(inputs, steps, outputs)


def spliced(
    function: Callable[..., Sequence[Any]], operands: Any, results: list[Value], old: Step
) -> list[Step]:
    """The steps of `function(*operands)`, which from now on make the `results`, at the source of `old`."""
    part = flatten(jax.make_jaxpr(function)(*jax.tree.map(lambda value: value.aval, operands)))
    outer = dict(zip([*part.inputs, *part.outputs], [*jax.tree.leaves(operands), *results], strict=True))
    for step in part.steps:
        step.inputs = [outer.get(value, value) for value in step.inputs]
        step.outputs = [outer.get(value, value) for value in step.outputs]
        step.source_info, step.origin, step.caller = old.source_info, old.origin, old.caller
        for value in step.outputs:
            value.step = step
    return part.steps


def ancestors(program: Program, values: Iterable[Value], known: Container[Value] = ()) -> list[Step]:
    """The steps that compute `values` from the inputs and the `known` values, in order."""
    needed, steps = {value for value in values if value not in known}, []
    for step in reversed(program.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(value for value in step.inputs if value not in known)
            steps.append(step)
    return steps[::-1]


def reads(program: Program, values: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """The operands of those steps, and then the `values` themselves, each once."""
    operands = [value for step in ancestors(program, values, known) for value in step.inputs]
    return list(dict.fromkeys([*operands, *values]))


def bind(step: Step, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Applies the step's primitive, also on another mesh than the one that it was traced on."""
    if step.name in ("pvary", "reshard"):
        return operands
    primitive = step.equation.primitive
    params = (
        step.params | {name: None for name in ("sharding", "out_sharding") if name in step.params} | changes
    )
    alike = vary_alike(operands) if not step.has_body else _varying_as_traced(step, operands)
    with source_info_util.user_context(step.user_info.traceback):
        results = primitive.bind(*alike, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def evaluate(
    program: Program,
    values: Sequence[Value],
    known: dict[Value, Any],
    run: Callable[[Step, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Computes `values` by the steps that they need, and adds every result to `known`."""

    def read(value: Value) -> Any:
        return known[value] if value.constant is None else value.constant

    for step in ancestors(program, values, known):
        known.update(zip(step.outputs, run(step, list(map(read, step.inputs))), strict=True))
    return list(map(read, values))


def _varying_as_traced(step: Step, operands: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, an operand of a body must vary between devices if it did when it was traced."""
    indices = [index for index, value in enumerate(step.inputs) if value.aval.manual_axis_type.varying]
    varying = dict(zip(indices, vary_alike([operands[index] for index in indices]), strict=True))
    return [varying.get(index, operand) for index, operand in enumerate(operands)]


def _without_mesh(literal: Any) -> Any:
    """The value of a literal. JAX's own holds the mesh that it was traced on, and is refused on any other."""
    value = np.array(literal.val)
    return value.item() if literal.aval.weak_type and not value.ndim else value


def _is_take(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "_take"


def _source_info(equation: JaxprEqn, call: Step | None) -> Any:
    info = equation.source_info
    if call is None:
        return info
    # `jnp.take` is traced once for all its callers, so only the call knows the user's line.
    traceback = call.source_info.traceback if _is_take(call.equation) else info.traceback
    return info.replace(traceback=traceback, name_stack=call.source_info.name_stack + info.name_stack)


def _is_plain_jit(equation: JaxprEqn) -> bool:
    """Whether this is a `jit` call that carries no instruction which inlining would lose."""
    if equation.primitive.name != "jit" or is_from_jgs(equation):
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not any(params["donated_invars"])
        and not params["compiler_options_kvs"]
        and not getattr(equation.ctx, "compute_type", None)
        and not getattr(equation.ctx, "xla_metadata", None)
    )
