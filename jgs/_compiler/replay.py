"""Runs a program that was traced on a mesh with explicit axes again, inside a `shard_map` over them.

A message cannot be traced there. JAX refuses the arrays of the outer mesh that it closes over, such as a
model's parameters, and only a trace can find those arrays to pass them in.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AbstractMesh

from jgs._compiler.program import Program, Step, bind, evaluate, flatten
from jgs._sharding.mesh import vary_alike


def can_replay(program: Program) -> bool:
    """The body of any other step, such as a loop, has the outer mesh in its types."""
    return all(
        can_replay(flatten(step.params["call_jaxpr"]))
        if step.name == "custom_jvp_call"
        else not step.equation.effects and (not step.has_body or step.name.startswith("scatter"))
        for step in program.steps
    )


def replay(program: Program, traced_on: AbstractMesh, *arguments: Any) -> list[Any]:
    def run(step: Step, operands: list[Any]) -> Sequence[Any]:
        operands = vary_alike(list(map(_without_mesh, operands)))
        if step.name == "custom_jvp_call":
            return _with_rule(step, traced_on, operands)
        return bind(step, operands)

    known = dict(zip(program.inputs, arguments, strict=True))
    return list(map(_without_mesh, evaluate(program, program.outputs, known, run)))


def _without_mesh(value: Any) -> Any:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if is_concrete and jax.typeof(value).sharding.mesh.explicit_axes else value


def _with_rule(step: Step, traced_on: AbstractMesh, operands: list[Any]) -> list[Any]:
    """Applies a `custom_jvp` function. Its rule too is traced on the outer mesh, and replayed."""
    types = [value.aval for value in step.inputs]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def differentiated(primals: list[Any], moving: dict[int, Any]) -> Any:
            def call(moved: dict[int, Any]) -> Sequence[Any]:
                return bind(step, [moved.get(index, each) for index, each in enumerate(primals)])

            return jax.jvp(call, [{index: primals[index] for index in moving}], [moving])

        with jax.sharding.use_abstract_mesh(traced_on):
            jaxpr = jax.make_jaxpr(differentiated)(types, {index: types[index] for index in moving})
        found = replay(flatten(jaxpr), traced_on, *primals, *moving.values())
        return found[: len(step.outputs)], found[len(step.outputs) :]

    body = flatten(step.params["call_jaxpr"])
    function = jax.custom_jvp(lambda *given: replay(body, traced_on, *given))
    function.defjvp(rule, symbolic_zeros=True)
    return function(*operands)
