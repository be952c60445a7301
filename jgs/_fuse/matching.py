"""Decides which steps of a program are replaced, and drops those that are then unused."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jgs import _backends
from jgs._fuse import replacements, tuned
from jgs._fuse.indexing import REDUCTIONS, NoMatch, Rows, is_index_arithmetic, merge_equal_indices, read_rows
from jgs._fuse.messages import as_message
from jgs._fuse.products import move_products
from jgs._fuse.regions import Finder, Item, Region
from jgs._fuse.replacements import Replacement
from jgs._graph.indices import is_concrete
from jgs._program import AnyJaxpr, Program, Step, Value, flatten, is_from_jgs

# The primitives whose bodies are rewritten, and the parameters that hold them. A custom derivative rule is
# another parameter, and stays as it is.
BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}

# On a GPU, sorting takes as long as XLA needs to gather and scatter this many elements for each edge, and its
# launches as long as it needs for that many in all. Both come from a sum with its gradient on an H100.
_GPU_SORT_WIDTH, _GPU_SORT_ELEMENTS = 48, 20_000_000


class Settings(NamedTuple):
    backend: str
    too_small: frozenset[int] = frozenset()  # The lengths of the edge lists that do not repay a sort.

    @property
    def chosen(self) -> str:
        """The back end that "auto" will take, if the program runs on JAX's default platform."""
        if self.backend != "auto":
            return self.backend
        preferred = _backends.preferred(_backends.default_platform())
        return next(name for name in _backends.names() if _backends.load(name) is preferred)


@dataclasses.dataclass
class Plan:
    program: Program
    settings: Settings
    items: list[Item]  # What is still needed, in the order in which it runs.
    reasons: dict[Step, str]  # Why each remaining gather or scatter is left.
    moved: list[Step]  # The matrix products that now run for each node.
    changes: bool  # Whether anything is replaced, here or in a body.

    @property
    def replacements(self) -> list[Replacement]:
        return [item for item in self.items if isinstance(item, Replacement)]


_plans: weakref.WeakKeyDictionary[AnyJaxpr, dict[Settings, Plan]] = weakref.WeakKeyDictionary()


def plan_body(jaxpr: AnyJaxpr, settings: Settings) -> Plan:
    """The plan for a jaxpr that is compiled as a whole."""
    plans = _plans.setdefault(jaxpr, {})
    if settings not in plans:
        plans[settings] = _plan(flatten(jaxpr), settings)
    return plans[settings]


def plan_function(jaxpr: AnyJaxpr, backend: str) -> Plan:
    """The plan for the user's function, which may run outside `jit`, one step at a time.

    Its `jit` calls therefore stay calls, unless a replacement crosses their boundary or has constant edges.
    """
    whole = _plan(flatten(jaxpr), Settings(backend))
    crossed, constant = set[int](), _constant_indices(whole.program)
    for own in whole.replacements:
        origins = {id(step.origin) for step in own.steps}
        crossed |= origins if len(origins) > 1 or _has_constant_edges(own, constant) else set()
    crossed |= {id(step.origin) for step in whole.moved if not _is_indexing(step.origin)}
    is_judged = backend == "auto" and _backends.default_platform() == "cuda"
    settings = Settings(backend, _too_small(whole) if is_judged else frozenset())
    if len(jaxpr.eqns) == 1:
        crossed = set()
    elif settings == whole.settings and all(
        id(each) in crossed or not _is_costly_call(each) for each in jaxpr.eqns
    ):
        return whole
    return _plan(flatten(jaxpr, only=crossed), settings)


def _is_costly_call(equation: JaxprEqn) -> bool:
    """A call of a few steps, as `jnp.where` makes, is as fast when it is inlined."""
    if equation.primitive.name != "jit":
        return False
    inner = equation.params["jaxpr"].eqns
    return len(inner) > 4 or any(_is_indexing(each) or _is_costly_call(each) for each in inner)


def bodies(step: Step) -> Iterator[AnyJaxpr]:
    for name in () if is_from_jgs(step.equation) else BODIES.get(step.name, ()):
        held = step.params[name]
        yield from held if isinstance(held, tuple) else [held]


def changes_inside(step: Step, settings: Settings) -> bool:
    return step.name in BODIES and any(plan_body(body, settings).changes for body in bodies(step))


def _plan(program: Program, settings: Settings) -> Plan:
    if not any(_is_indexing(step.equation) for step in program.steps):
        return Plan(program, settings, _needed(program.steps, program.outputs), {}, [], changes=False)
    merge_equal_indices(program)
    gathers, moved = move_products(program)
    chosen, reasons = settings.chosen, dict[Step, str]()
    options = {"has_orderings": chosen != "xla"}

    def attempt(item: Item, names: Container[str], replace: Callable[[Rows], Replacement | None]) -> Item:
        if isinstance(item, Replacement) or item.name not in names or item in reasons:
            return item
        try:
            rows = read_rows(item)
            found = replace(rows)
            if found and rows.num_edges in settings.too_small:
                raise NoMatch("on a GPU, there is too little work on these edges to repay a sort")
        except NoMatch as reason:
            reasons[item] = str(reason)
            return item
        return found or item

    def dot_product(step: Step) -> Item:
        found = tuned.dot_product(step) if step.name == "reduce_sum" else None
        return found if found and step.inputs[0].shape[0] not in settings.too_small else step

    weighted = functools.partial(tuned.weighted_reduction, learned=_learned(program), chosen=chosen)
    narrow, wide = (functools.partial(weighted, takes_wide=each) for each in (False, True))
    items = _needed(
        [attempt(dot_product(step), REDUCTIONS, narrow) for step in program.steps], program.outputs
    )
    if chosen != "xla":
        finder = Finder(items, program.outputs, gathers)
        items = [
            as_message(each, finder) if isinstance(each, Region) else each
            for each in finder.schedule()
            if not (isinstance(each, Region) and math.prod(each.edge_shape) in settings.too_small)
        ]
        made = {value for item in items if isinstance(item, Replacement) for value in item.outputs}
        items = _needed(items, program.outputs, made)
    items = [attempt(item, REDUCTIONS, wide) for item in items]
    items = [
        attempt(item, REDUCTIONS, functools.partial(replacements.lone_scatter, **options)) for item in items
    ]
    items = [
        attempt(item, ["gather"], functools.partial(replacements.lone_gather, **options)) for item in items
    ]
    items = _needed(items, program.outputs)

    steps = [item for item in items if isinstance(item, Step)]
    for step in steps:
        if step.name.startswith("scatter") and step.name not in REDUCTIONS:
            reasons[step] = "only scatters that add or take a max or a min have a kernel"
        elif step.name not in BODIES and _holds_indexing(step.equation):
            reasons[step] = f"fuse does not look inside {step.name}"
    changes = bool(moved) or len(steps) < len(items) or any(changes_inside(step, settings) for step in steps)
    return Plan(program, settings, items, reasons, moved, changes)


def _needed(items: Sequence[Item], outputs: Iterable[Value], replaced: Container[Value] = ()) -> list[Item]:
    """Drops unused items. A step is not needed for the values that a replacement makes in its place."""
    needed, kept = set(outputs), []
    for item in reversed(items):
        is_step = isinstance(item, Step)
        is_read = any(value in needed and not (is_step and value in replaced) for value in item.outputs)
        if is_read or (isinstance(item, Step) and item.equation.effects):
            needed.update(item.inputs)
            kept.append(item)
    return kept[::-1]


def _learned(program: Program) -> set[Value]:
    """The values that can have a gradient: the floats that are computed from traced floats."""
    constants = (value for step in program.steps for value in step.inputs if value.constant is not None)
    traced = [*program.inputs, *(value for value in constants if isinstance(value.constant, jax.core.Tracer))]

    def floats(values: list[Value]) -> Iterator[Value]:
        return (
            value for value in values if getattr(getattr(value.aval, "dtype", None), "kind", "f") not in "iub"
        )

    found = set(floats(traced))
    for step in program.steps:
        if step.equation.effects or not found.isdisjoint(step.inputs):
            found.update(floats(step.outputs))
    return found


def _constant_indices(program: Program) -> set[Value]:
    found = {value for step in program.steps for value in step.inputs if is_host_constant(value)}
    for step in program.steps:
        if found.issuperset(step.inputs) and is_index_arithmetic(step):
            found.update(step.outputs)
    return found


def is_host_constant(value: Value) -> bool:
    return value.constant is not None and is_concrete(value.constant)


def _has_constant_edges(own: Replacement, constant: Container[Value]) -> bool:
    return all(ids in constant for ids in own.sorting.ids)


def _too_small(plan: Plan) -> frozenset[int]:
    """Layers share their sorts, so all the work on edge lists of one length counts together."""
    saved = collections.Counter[int]()

    def count(plan: Plan, repeats: int) -> None:
        constant = _constant_indices(plan.program)
        for item in plan.items:
            if isinstance(item, Step):
                for body in bodies(item):
                    count(plan_body(body, plan.settings), repeats * item.params.get("length", 1))
            elif not _has_constant_edges(item, constant):
                saved[item.sorting.destination_ids.aval.size] += repeats * item.saved

    count(plan, 1)
    return frozenset(
        size for size, width in saved.items() if size * (width - _GPU_SORT_WIDTH) < _GPU_SORT_ELEMENTS
    )


def _is_indexing(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("gather", "scatter")) or _holds_indexing(equation)


def _holds_indexing(equation: JaxprEqn) -> bool:
    return any(_is_indexing(each) for body in jaxprs_in_params(equation.params) for each in body.eqns)
