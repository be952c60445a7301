"""A jaxpr with its nested `jit` calls inlined, so that a pattern can be followed across them."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

# A `Jaxpr` or a `ClosedJaxpr`. Newer JAX releases have one class for both.
AnyJaxpr = Any


@dataclasses.dataclass(eq=False)
class Value:
    """An argument, a constant, or a result of `step`."""

    aval: Any
    step: Step | None = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    def made_by(self, *primitives: str) -> Step | None:
        return self.step if self.step is not None and self.step.name in primitives else None


@dataclasses.dataclass(eq=False)
class Step:
    equation: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    source_info: Any
    origin: JaxprEqn  # the equation of the outermost jaxpr that this one is, or was inlined from

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def source(self) -> str:
        return source_info_util.summarize(self.source_info)


@dataclasses.dataclass
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


def open_jaxpr(jaxpr: AnyJaxpr) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_from_jgs(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"].startswith("jgs_")


def flatten(jaxpr: AnyJaxpr, only: Container[int] | None = None) -> Program:
    """Inlines every plain `jit`. `only` limits that, among the outermost ones, to equations of these ids."""
    steps: list[Step] = []

    def visit(closed: AnyJaxpr, arguments: Sequence[Value], call: Step | None) -> list[Value]:
        body = open_jaxpr(closed)
        values = dict(zip(body.invars, arguments, strict=True))
        for variable, constant in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = Value(variable.aval, constant=constant)

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in body.eqns:
            inputs = [read(atom) for atom in equation.invars]
            step = Step(equation, inputs, [], _source_info(equation, call), call.origin if call else equation)
            allowed = call is not None or only is None or id(equation) in only or _is_take(equation)
            if allowed and _is_plain_jit(equation):
                step.outputs = visit(equation.params["jaxpr"], inputs, step)
            else:
                step.outputs = [Value(variable.aval, step) for variable in equation.outvars]
                steps.append(step)
            values.update(zip(equation.outvars, step.outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    inputs = [Value(variable.aval) for variable in open_jaxpr(jaxpr).invars]
    outputs = visit(jaxpr, inputs, None)
    return Program(inputs, steps, outputs)


def _is_take(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "_take"


def _source_info(equation: JaxprEqn, call: Step | None) -> Any:
    own = equation.source_info
    if call is None:
        return own
    # `jnp.take` is traced once for all its callers, so only the call knows the user's line.
    traceback = call.source_info.traceback if _is_take(call.equation) else own.traceback
    return own.replace(traceback=traceback, name_stack=call.source_info.name_stack + own.name_stack)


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
