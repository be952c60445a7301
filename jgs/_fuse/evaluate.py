"""Runs a plan under whatever transforms are active, as `jax.core.eval_jaxpr` runs a jaxpr."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import primitives

from jgs._fuse.matching import BODIES, Plan, changes_inside, plan_body
from jgs._program import AnyJaxpr, Step, Value, open_jaxpr

# Each body by back end. A jitted function is compiled again unless it gets the very same jaxpr.
_rewritten: weakref.WeakKeyDictionary[AnyJaxpr, dict[str, AnyJaxpr]] = weakref.WeakKeyDictionary()


def evaluate(plan: Plan, arguments: Sequence[Any], backend: str) -> list[Any]:
    program = plan.program
    values = dict(zip(program.inputs, arguments, strict=True))
    last_use: dict[Value, Step | None] = {
        value: step for step in program.steps for value in plan.inputs(step)
    }
    last_use.update(dict.fromkeys(program.outputs))

    def read(value: Value) -> Any:
        return values[value] if value.constant is None else value.constant

    results: Sequence[Any]
    for step in program.steps:
        names = source_info_util.current_name_stack() + step.source_info.name_stack
        context = source_info_util.user_context(step.source_info.traceback, name_stack=names)
        with context, step.equation.ctx.manager:
            if step in plan.replaced:
                results = [_typed_as(plan.replaced[step].compute(read, backend), step.outputs[0])]
            else:
                results = _bind(step, [read(value) for value in step.inputs], backend)
        values.update(zip(step.outputs, results, strict=True))
        for value in plan.inputs(step):
            if last_use[value] is step:  # outside `jit`, this frees the array
                values.pop(value, None)
    return [read(value) for value in program.outputs]


def _typed_as(result: Array, original: Value) -> Array:
    if jax.typeof(result).weak_type == original.aval.weak_type:
        return result
    return primitives.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=original.aval.weak_type, sharding=None
    )


def _bind(step: Step, arguments: list[Any], backend: str) -> Sequence[Any]:
    primitive, params = step.equation.primitive, dict(step.params)
    if changes_inside(step):
        if step.name == "shard_map":
            return _shard_map(params, backend)(*arguments)
        for name in BODIES[step.name]:
            params[name] = jax.tree.map(lambda body: _rewrite(body, backend), params[name])
    results = primitive.bind(*arguments, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _shard_map(params: dict[str, Any], backend: str) -> Callable[..., Sequence[Any]]:
    """The body can be traced only where its axes are bound, so the map is applied anew."""
    return jax.shard_map(
        lambda *arguments: tuple(evaluate(plan_body(params["jaxpr"]), arguments, backend)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def _rewrite(body: AnyJaxpr, backend: str) -> AnyJaxpr:
    plan = plan_body(body)
    if not plan.changes:
        return body
    by_backend = _rewritten.setdefault(body, {})
    if backend not in by_backend:

        def fused(*arguments: Any) -> list[Any]:
            return evaluate(plan, arguments, backend)

        types = [value.aval for value in plan.program.inputs]
        with source_info_util.reset_name_stack():
            traced = jax.make_jaxpr(fused)(*types)
            if traced.consts:  # only the body of a `jit` may hold constants
                traced = jax.make_jaxpr(jax.jit(fused))(*types)
        by_backend[backend] = open_jaxpr(traced) if open_jaxpr(body) is body else traced
    return by_backend[backend]
