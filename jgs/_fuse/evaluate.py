"""Runs a plan under whatever transforms are active, as `jax.core.eval_jaxpr` runs a jaxpr."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import primitives

from jgs._compiler.exactness import computed_once
from jgs._compiler.program import AnyJaxpr, Step, Value, open_jaxpr
from jgs._fuse.ahead import Sorted, run_step, sort, sort_constants, sort_invariants, split_scan
from jgs._fuse.labels import Item
from jgs._fuse.matching import BODIES, Plan, Settings, changes_inside, plan_body

# A jitted function is compiled again unless it gets the very same jaxpr.
_rewritten: weakref.WeakKeyDictionary[AnyJaxpr, dict[Any, AnyJaxpr]] = weakref.WeakKeyDictionary()


def evaluate(plan: Plan, arguments: Sequence[Any], ahead: Sorted | None = None) -> list[Any]:
    """`ahead` has the edges that were sorted outside."""
    program, backend = plan.program, plan.settings.backend
    values = dict(zip(program.inputs, arguments, strict=True))
    ahead = sort_constants(plan, values, ahead or {})
    sortings = {
        item.sorting: ahead[position]
        for position, item in enumerate(plan.items)
        if position in ahead and not isinstance(item, Step)
    }
    last_use: dict[Value, Item | None] = {value: item for item in plan.items for value in item.inputs}
    last_use.update(dict.fromkeys(program.outputs))

    def read(value: Value) -> Any:
        return values[value] if value.constant is None else value.constant

    for position, item in enumerate(plan.items):
        step, operands = item if isinstance(item, Step) else item.step, list(map(read, item.inputs))
        names = source_info_util.current_name_stack() + step.source_info.name_stack
        context = source_info_util.user_context(step.source_info.traceback, name_stack=names)
        with context, step.equation.ctx.manager:
            if isinstance(item, Step):
                results = _bind(step, operands, plan.settings, ahead.get(position, {}))
            else:
                if item.sorting not in sortings:
                    sortings[item.sorting] = sort(item.sorting, read, backend, prepared=False)
                found = item.compute(sortings[item.sorting], operands, backend=backend)
                results = list(map(_typed_as, found, item.outputs))
        for value, result in zip(item.outputs, results, strict=True):
            # Of a step's several results, a region may have made some already.
            values.setdefault(value, computed_once(result) if value in plan.computed_once else result)
        for value in item.inputs:
            if last_use[value] is item:  # Outside `jit`, this frees the array.
                values.pop(value, None)
    return [read(value) for value in program.outputs]


def _typed_as(result: Array, original: Value) -> Array:
    if jax.typeof(result).weak_type == original.aval.weak_type:
        return result
    return primitives.convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=original.aval.weak_type, sharding=None
    )


def _bind(step: Step, arguments: list[Any], settings: Settings, ahead: Sorted) -> Sequence[Any]:
    params = step.params
    if changes_inside(step, settings):
        if step.name == "shard_map":
            return _shard_map(params, settings)(*arguments)
        ahead, params = sort_invariants(step, arguments, settings, ahead), dict(params)
        if ahead and step.name == "scan":
            return _scan(step, arguments, plan_body(params["jaxpr"], settings), ahead)
        for name in BODIES[step.name]:
            rewrite = functools.partial(
                _rewrite, settings=settings, ahead={} if name == "cond_jaxpr" else ahead
            )
            params[name] = jax.tree.map(rewrite, params[name])
        # The sorted edges are the body's first arguments.
        extra, first = jax.tree.leaves(ahead), params.get("cond_nconsts", 0)
        arguments = [*arguments[:first], *extra, *arguments[first:]]
        if step.name == "while":
            params["body_nconsts"] += len(extra)
        elif isinstance(params.get("prevent_cse"), tuple):
            params["prevent_cse"] = (False,) * len(extra) + params["prevent_cse"]
    return run_step(step, arguments, **params)


def _scan(step: Step, arguments: list[Any], plan: Plan, ahead: Sorted) -> list[Any]:
    """The parameters that count a scan's operands differ between JAX's releases, so it is applied anew."""
    constants, start, sequences = split_scan(step, arguments)

    def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = evaluate(plan, [*constants, *carry, *rows], ahead)
        return results[: len(carry)], results[len(carry) :]

    options = {name: step.params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(body, start, sequences, **options)
    return [*last, *stacked]


def _shard_map(params: dict[str, Any], settings: Settings) -> Callable[..., Sequence[Any]]:
    """The body can be traced only where its axes are bound, so the map is applied anew."""
    return jax.shard_map(
        lambda *arguments: tuple(evaluate(plan_body(params["jaxpr"], settings), arguments)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def _rewrite(body: AnyJaxpr, settings: Settings, ahead: Sorted) -> AnyJaxpr:
    plan = plan_body(body, settings)
    if not plan.changes:
        return body
    known, key = _rewritten.setdefault(body, {}), (settings, jax.tree.structure(ahead))
    if key not in known:

        def fused(ahead: Sorted, *arguments: Any) -> list[Any]:
            return evaluate(plan, arguments, ahead)

        types = [jax.tree.map(jax.typeof, ahead), *(value.aval for value in plan.program.inputs)]
        with source_info_util.reset_name_stack():
            traced = jax.make_jaxpr(fused)(*types)
            if traced.consts:  # Only the body of a `jit` may hold constants.
                traced = jax.make_jaxpr(jax.jit(fused))(*types)
        known[key] = open_jaxpr(traced) if open_jaxpr(body) is body else traced
    return known[key]
