"""Sorts edges early: constant ones while tracing, and those that a loop or a checkpoint gets before it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jgs._compiler.program import Program, Step, Value, evaluate
from jgs._fuse.graphs import Sorting, jgs_sort
from jgs._fuse.indexing import is_index_arithmetic
from jgs._fuse.matching import Plan, Settings, changes_inside, plan_body
from jgs._graph.indices import is_concrete
from jgs._structure import Edges

# By the position in a plan: the `Edges` of a replacement, or another such dictionary for a step's body.
Sorted = dict[int, Any]

# The steps whose body runs more than once, a checkpoint's again in the gradient, and that body's parameter.
_REPEATED = {"scan": "jaxpr", "while": "body_jaxpr", "remat2": "jaxpr"}


def sort(sorting: Sorting, read: Callable[[Value], Any], backend: str, *, prepared: bool) -> Edges:
    ids = sorting.source_ids and read(sorting.source_ids), read(sorting.destination_ids)
    return jgs_sort(*ids, *sorting[2:], backend=backend, prepared=prepared)


def sort_constants(plan: Plan, arguments: dict[Value, Any], done: Sorted) -> Sorted:
    """Under `jit`, sorts the edges with concrete indices now, and adds them to `done`."""
    concrete = {value: array for value, array in arguments.items() if is_concrete(array)}
    if not plan.changes or len(concrete) == len(arguments) or not jax.sharding.get_abstract_mesh().empty:
        return done
    with jax.core.eval_context():
        return _sort_known(plan, concrete, done, is_concrete)


def sort_invariants(step: Step, arguments: Sequence[Any], settings: Settings, done: Sorted) -> Sorted:
    """Sorts the edges that are the same each time that the step's body runs, and adds them to `done`."""
    if step.name not in _REPEATED:
        return done
    plan = plan_body(step.params[_REPEATED[step.name]], settings)
    known = dict(zip(plan.program.inputs, _invariant(step, arguments), strict=False))
    # A checkpoint runs once, so its edges do not repay the further work that `prepare` does.
    return _sort_known(plan, known, done, lambda _: True, prepared=step.name != "remat2")


def split_scan(step: Step, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry and the scanned operands."""
    if "num_consts" in step.params:
        constants, carried = step.params["num_consts"], step.params["num_carry"]
    else:
        constants, carried, _ = map(len, step.params["ft_in"].unpack())
    return [*operands[:constants]], [*operands[constants:][:carried]], [*operands[constants + carried :]]


def _invariant(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """The operands that are the body's first arguments, and never change."""
    if step.name == "while":
        return operands[step.params["cond_nconsts"] :][: step.params["body_nconsts"]]
    return split_scan(step, operands)[0] if step.name == "scan" else operands


def _sort_known(
    plan: Plan, known: dict[Value, Any], done: Sorted, is_usable: Callable[[Any], bool], prepared: bool = True
) -> Sorted:
    """Adds to `done` the edges that follow from the `known` values and from the usable constants."""
    found, reached, seen = dict(done), set(known), set[Sorting]()
    arithmetic = Program([], [], [])

    def is_known(value: Value) -> bool:
        return value in reached or (value.constant is not None and is_usable(value.constant))

    def read(value: Value) -> Any:
        return evaluate(arithmetic, [value], known, run_step)[0]

    for position, item in enumerate(plan.items):
        if not isinstance(item, Step):
            sorting = item.sorting
            if sorting not in seen and position not in found and all(map(is_known, sorting.ids)):
                found[position] = sort(sorting, read, plan.settings.backend, prepared=prepared)
            seen.add(sorting)
        elif item.name in _REPEATED and changes_inside(item, plan.settings):
            body = plan_body(item.params[_REPEATED[item.name]], plan.settings)
            pairs = zip(body.program.inputs, _invariant(item, item.inputs), strict=False)
            given = {inner: read(outer) for inner, outer in pairs if is_known(outer)}
            if inside := _sort_known(body, given, found.get(position, {}), is_usable, prepared):
                found[position] = inside
        elif all(map(is_known, item.inputs)) and item.name != "axis_index" and is_index_arithmetic(item):
            arithmetic.steps.append(item)
            reached.update(item.outputs)
    return found


def run_step(step: Step, operands: list[Any], **changes: Any) -> Sequence[Any]:
    primitive = step.equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(step.params | changes))
    return results if primitive.multiple_results else [results]
