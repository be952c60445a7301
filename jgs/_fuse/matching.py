"""Decides which steps of a program are replaced, and drops those that are then unused."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jgs import _backends
from jgs._compiler.parameters import UnknownStep, rename_unknown
from jgs._compiler.program import AnyJaxpr, Program, Step, Value, flatten, is_from_jgs
from jgs._fuse import replacements, tuned
from jgs._fuse.indexing import REDUCTIONS, NoMatch, Rows, compared, merge_equal_values, read_rows
from jgs._fuse.messages import as_message
from jgs._fuse.one_edge import Follower
from jgs._fuse.products import move_products
from jgs._fuse.regions import Finder, Item, Nodes, Region
from jgs._fuse.replacements import Replacement
from jgs._fuse.tables import has_table, mark_tables
from jgs._structure.dtypes import is_float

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
_EXTREMES = "reduce_max", "reduce_min", "scatter-max", "scatter-min"


class Settings(NamedTuple):
    backend: str
    too_small: frozenset[int] = frozenset()  # The lengths of the edge lists that do not repay a sort.
    least_moved: int = 0  # A matrix product moves in front of a gather of at least this many elements.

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

    @functools.cached_property
    def computed_once(self) -> set[Value]:
        """The floats of which XLA takes a max or a min that is compared with them, as its derivative does.

        XLA may compute such a value again in each of its fusions, and round it otherwise there. A kernel next
        to it changes those fusions, so the comparison could miss where the original program's does not.
        """
        steps = [item for item in self.items if isinstance(item, Step)] if self.changes else []
        live, found = set(self.program.outputs), set()
        for item in reversed(self.items):
            if not (isinstance(item, Step) and item.name == "stop_gradient"):
                live.update(item.inputs if not live.isdisjoint(item.outputs) else ())
        for step in (each for each in steps if each.name in _EXTREMES and each.outputs[0] in live):
            found.add(step.inputs[-1])
        return {value for value in found if value.step and is_float(value.aval.dtype)}

    @property
    def replacements(self) -> list[Replacement]:
        return [item for item in self.items if isinstance(item, Replacement)]


_plans: weakref.WeakKeyDictionary[AnyJaxpr, dict[Settings, Plan]] = weakref.WeakKeyDictionary()


def plan_body(jaxpr: AnyJaxpr, settings: Settings) -> Plan:
    """The plan for a jaxpr that is compiled as a whole."""
    plans = _plans.setdefault(jaxpr, {})
    if settings not in plans:
        program = flatten(jaxpr)
        with on_mesh_of(program.inputs):
            plans[settings] = make_plan(program, settings)
    return plans[settings]


def on_mesh_of(values: Iterable[Value]) -> contextlib.AbstractContextManager[Any]:
    """JAX traces a step on the values of a `shard_map`'s body only on that body's mesh."""
    meshes = (each.aval.sharding.mesh for each in values if hasattr(each.aval, "sharding"))
    inner = next((each for each in meshes if each.manual_axes), None)
    return jax.sharding.use_abstract_mesh(inner) if inner else contextlib.nullcontext()


def bodies(step: Step) -> Iterator[AnyJaxpr]:
    for name in () if is_from_jgs(step.equation) else BODIES.get(step.name, ()):
        held = step.params[name]
        yield from held if isinstance(held, tuple) else [held]


def changes_inside(step: Step, settings: Settings) -> bool:
    return step.name in BODIES and any(plan_body(body, settings).changes for body in bodies(step))


def make_plan(program: Program, settings: Settings) -> Plan:
    """Each kind of replacement takes what the earlier ones have left."""
    if not any(is_indexing(step.equation) for step in program.steps):
        return Plan(program, settings, _needed(program.steps, program.outputs), {}, [], changes=False)
    rename_unknown(program)
    merge_equal_values(program)
    mark_tables(program)
    gathers, moved = move_products(program, settings.least_moved)
    if moved:
        merge_equal_values(program)
    chosen, reasons = settings.chosen, dict[Step, str]()

    def attempt(item: Item, match: Callable[[Rows], Replacement | None]) -> Item:
        assert isinstance(item, Step)
        try:
            rows = read_rows(item)
            found = match(rows)
            if found and rows.num_edges in settings.too_small:
                raise NoMatch("there is too little work on these edges to repay a sort")
        except NoMatch as reason:
            reasons[item] = str(reason)
            return item
        return found or item

    def replace(
        items: list[Item], names: Container[str], match: Callable[..., Any], **options: Any
    ) -> list[Item]:
        steps = {item for item in items if isinstance(item, Step) and item.name in names} - reasons.keys()
        match = functools.partial(match, **options)
        return _needed([attempt(item, match) if item in steps else item for item in items], program.outputs)

    weighted = functools.partial(
        tuned.weighted_reduction, learned=_learned(program), compared=compared(program), chosen=chosen
    )
    items = [_as_dot_product(step, settings) for step in program.steps]
    items = replace(items, REDUCTIONS, weighted, takes_wide=False)
    if chosen != "xla":
        items = _with_messages(items, program.outputs, gathers, settings)
        items = _with_row_messages(items, program.outputs)
    items = replace(items, REDUCTIONS, weighted, takes_wide=True)
    items = replace(items, REDUCTIONS, replacements.lone_scatter, chosen=chosen)
    items = replace(items, ["gather"], replacements.lone_gather, chosen=chosen)

    steps = [item for item in items if isinstance(item, Step)]
    for step in steps:
        if isinstance(step, UnknownStep):
            reasons[step] = "jgs does not know that parameter"
        elif step.name.startswith("scatter") and step.name not in REDUCTIONS:
            reasons[step] = "only scatters that add or take a max or a min have a kernel"
        elif step.name not in BODIES and _holds_indexing(step.equation):
            reasons[step] = f"fuse does not look inside {step.name}"
    changes = bool(moved) or len(steps) < len(items) or any(changes_inside(step, settings) for step in steps)
    return Plan(program, settings, items, reasons, moved, changes)


def _as_dot_product(step: Step, settings: Settings) -> Item:
    found = tuned.dot_product(step) if step.name == "reduce_sum" else None
    return found if found and step.inputs[0].shape[0] not in settings.too_small else step


def _with_messages(
    items: list[Item], outputs: list[Value], gathers: dict[Step, Rows], settings: Settings
) -> list[Item]:
    """A CPU runs matrix products on tiles of edges, so there a first search lets regions hold whole MLPs."""
    follower = Follower()
    for takes_mlps in (True, False) if settings.chosen == "cpu" else (False,):
        finder = Finder(items, outputs, gathers, follower, takes_mlps=takes_mlps)
        items = [
            as_message(each, finder) if isinstance(each, Region) else each
            for each in finder.schedule()
            if not (isinstance(each, Region) and math.prod(each.edge_shape) in settings.too_small)
        ]
        made = {value for item in items if isinstance(item, Replacement) for value in item.outputs}
        items = _needed(items, outputs, made)
    return items


def _with_row_messages(items: list[Item], outputs: list[Value]) -> list[Item]:
    """A tensor product on nodes is a message on the graph in which each node has one loop."""
    scatters = {
        item for item in items if isinstance(item, Step) and item.name == "scatter-add" and has_table(item)
    }
    if not scatters:
        return items
    finder = Finder([], outputs, {}, Follower(), takes_mlps=False)

    @functools.cache
    def loops(count: int) -> Nodes:
        return Value(
            jax.core.ShapedArray((count,), np.int32), constant=np.arange(count, dtype=np.int32)
        ), count

    regions = {step: finder.on_rows(step, loops(step.outputs[0].shape[0])) for step in scatters}
    found = {step: as_message(region, finder) for step, region in regions.items() if region}
    return _needed([found.get(item, item) for item in items], outputs)  # type: ignore[arg-type]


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


def is_indexing(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("gather", "scatter")) or _holds_indexing(equation)


def _holds_indexing(equation: JaxprEqn) -> bool:
    return any(is_indexing(each) for body in jaxprs_in_params(equation.params) for each in body.eqns)
