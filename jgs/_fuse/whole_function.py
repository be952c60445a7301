"""The two decisions that need a view of the whole function: which sorts pay, and which calls are inlined."""

import collections
from collections.abc import Container

from jax.extend.core import JaxprEqn

from jgs import _backends
from jgs._compiler.program import AnyJaxpr, Program, Step, Value, ancestors, flatten
from jgs._fuse.costs import COSTS, Costs
from jgs._fuse.indexing import is_index_arithmetic
from jgs._fuse.matching import Plan, Settings, bodies, is_indexing, make_plan, plan_body
from jgs._fuse.replacements import Replacement
from jgs._graph.indices import is_concrete


def plan_function(jaxpr: AnyJaxpr, backend: str, *, is_eager: bool = False) -> Plan:
    """The plan for the user's function. With `is_eager`, it will run outside `jit`, one step at a time.

    A `jit` call is inlined if a replacement crosses its boundary or has constant edges. Others stay calls if
    they hold gathers or scatters, so that equal layers are rewritten once, or if they would run eagerly.
    """
    costs = COSTS.get(_backends.default_platform(), Costs()) if backend == "auto" else Costs()
    inlined = make_plan(flatten(jaxpr), Settings(backend, costs))
    settings = inlined.settings._replace(too_small=_too_small(inlined))
    crossed = _crossed_calls(inlined) if len(jaxpr.eqns) > 1 else set()
    calls = (each for each in jaxpr.eqns if each.primitive.name == "jit" and id(each) not in crossed)
    keeps_call = any(is_indexing(each) or (is_eager and _is_long_call(each)) for each in calls)
    if settings == inlined.settings and not keeps_call and len(jaxpr.eqns) > 1:
        return inlined
    return make_plan(flatten(jaxpr, only=crossed), settings)


def _too_small(plan: Plan) -> frozenset[int]:
    """Layers share their sorts, so all the work on edge lists of one length counts together."""
    saved, costs = collections.Counter[int](), plan.settings.costs

    def count(plan: Plan, repeats: int) -> None:
        constant = _constant_indices(plan.program)
        for item in plan.items:
            if isinstance(item, Step):
                for body in bodies(item):
                    count(plan_body(body, plan.settings), repeats * item.params.get("length", 1))
            elif not _has_constant_edges(item, constant):
                saved[item.sorting.destination_ids.aval.size] += repeats * max(
                    item.saved - costs.of_kernel, 0
                )

    count(plan, 1)
    return frozenset(edges for edges, width in saved.items() if not costs.repays_sort(edges, width))


def _crossed_calls(plan: Plan) -> set[int]:
    """The ids of the outermost equations that must be inlined for this plan."""
    # A gradient's call gets its built-in indices from the forward pass's, and must still know them.
    readers = [step for step in plan.program.steps if any(each.built_in is not None for each in step.inputs)]
    built_in = (value for step in readers for value in step.inputs if value.built_in is not None)
    crossed = {id(step.origin) for step in (*readers, *ancestors(plan.program, built_in))}
    constant = _constant_indices(plan.program)
    for replacement in plan.replacements:
        origins = {id(step.origin) for step in replacement.steps}
        if len(origins) > 1 or _has_constant_edges(replacement, constant):
            crossed |= origins
    return crossed


def _is_long_call(equation: JaxprEqn) -> bool:
    """A call of a few steps, as `jnp.where` makes, is as fast when it is inlined."""
    if equation.primitive.name != "jit":
        return False
    inner = equation.params["jaxpr"].eqns
    return len(inner) > 4 or any(map(_is_long_call, inner))


def _constant_indices(program: Program) -> set[Value]:
    read = (value for step in program.steps for value in step.inputs)
    found = {value for value in read if value.constant is not None and is_concrete(value.constant)}
    for step in program.steps:
        if found.issuperset(step.inputs) and is_index_arithmetic(step):
            found.update(step.outputs)
    return found


def _has_constant_edges(replacement: Replacement, constant: Container[Value]) -> bool:
    return all(ids in constant for ids in replacement.sorting.ids)
