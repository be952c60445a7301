"""Decides which steps of a program are replaced, and drops those that are then unused."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jgs import _backends
from jgs._compiler.parameters import UnknownStep, rename_unknown
from jgs._compiler.products import Scope
from jgs._compiler.program import AnyJaxpr, Program, Step, Value, flatten, is_from_jgs
from jgs._fuse.costs import Costs
from jgs._fuse.feature_indices import mark_built_in
from jgs._fuse.finder import Finder
from jgs._fuse.indexing import REDUCTIONS, NoMatch, Rows, compared, dtype_kind, merge_equal_values, read_rows
from jgs._fuse.labels import Item, Labels
from jgs._fuse.merging import is_message, merge_messages
from jgs._fuse.messages import as_message
from jgs._fuse.on_nodes import regions_on_nodes
from jgs._fuse.parts import cut_into_parts
from jgs._fuse.reductions import region_of
from jgs._fuse.regions import Region
from jgs._fuse.replacements import Replacement, lone_gather, lone_scatter
from jgs._fuse.softmaxes import find_softmax
from jgs._structure.dtypes import is_float, is_half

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
_Matcher = Callable[[Rows], Replacement | None]


class Settings(NamedTuple):
    backend: str
    costs: Costs = Costs()
    too_small: frozenset[int] = frozenset()  # The lengths of the edge lists that do not repay a sort.

    @property
    def chosen(self) -> str:
        """The back end that "auto" will take, if the program runs on JAX's default platform."""
        if self.backend != "auto":
            return self.backend
        preferred = _backends.preferred(_backends.default_platform())
        return next(name for name in _backends.names() if _backends.load(name) is preferred)

    def repays(self, num_edges: int, width: int) -> bool:
        return num_edges not in self.too_small and num_edges * width >= self.costs.of_launches


@dataclasses.dataclass
class Plan:
    program: Program
    settings: Settings
    items: list[Item]  # What is still needed, in the order in which it runs.
    reasons: dict[Step, str]  # Why each remaining gather or scatter is left.
    changes: bool  # Whether anything is replaced, here or in a body.

    @functools.cached_property
    def computed_once(self) -> set[Value]:
        """The floats of which XLA takes a max or a min that is compared with them, as its derivative does.

        XLA may compute such a value again in each of its fusions, and round it otherwise there. A kernel next
        to it changes those fusions, so the comparison could miss where the original program's does not.
        """
        steps = [item for item in self.items if isinstance(item, Step)] if self.changes else []
        live = set(self.program.outputs)  # What reaches a result other than through `stop_gradient`.
        for item in reversed(self.items):
            if not (isinstance(item, Step) and item.name == "stop_gradient"):
                live.update(item.inputs if not live.isdisjoint(item.outputs) else ())
        terms = (step.inputs[-1] for step in steps if step.name in _EXTREMES and step.outputs[0] in live)
        return {value for value in terms if value.step and is_float(value.aval.dtype)}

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
    if not any(is_indexing(step.equation) or is_message(step) for step in program.steps):
        return Plan(program, settings, _needed(program.steps, program.outputs), {}, changes=False)
    rename_unknown(program)
    merge_equal_values(program)
    mark_built_in(program)
    chosen, reasons = settings.chosen, dict[Step, str]()
    has_merged = chosen != "xla" and merge_messages(program, for_gpu=chosen != "cpu")
    program.steps = cut_into_parts(program, settings.too_small)

    def replace(items: list[Item], names: Container[str], match: _Matcher) -> list[Item]:
        """Tries `match` on each step of these names, unless an earlier one has refused it with a reason."""

        def attempt(item: Item) -> Item:
            if not isinstance(item, Step) or item.name not in names or item in reasons:
                return item
            try:
                rows = read_rows(item)
                found = match(rows)
                if found and not settings.repays(rows.num_edges, rows.width):
                    raise NoMatch("there is too little work on these edges to repay a sort")
            except NoMatch as reason:
                reasons[item] = str(reason)
                return item
            return found or item

        return _needed(list(map(attempt, items)), program.outputs)

    learned = _learned(program) if chosen != "xla" else None
    items: list[Item] = [*program.steps]
    if chosen != "xla":
        items = _with_softmaxes(items, program, settings)
        items = replace(items, {"scatter-max", "scatter-min"}, _reducing(items, program, learned))
    items = _with_messages(items, program, settings, learned)
    reducing = _reducing(items, program, learned)

    def summing(rows: Rows) -> Replacement | None:
        """Without kernels, a message only spares a half type the rounding of each term."""
        return reducing(rows) if chosen != "xla" or is_half(rows.table.aval.dtype) else None

    items = replace(items, {"scatter-add", "scatter-sub"}, summing)
    items = replace(items, REDUCTIONS, lambda rows: lone_scatter(rows, chosen, settings.costs))
    items = replace(items, {"gather"}, lambda rows: lone_gather(rows, chosen, settings.costs))

    steps = [item for item in items if isinstance(item, Step)]
    for step in steps:
        if isinstance(step, UnknownStep):
            reasons[step] = "jgs does not know that parameter"
        elif step.name.startswith("scatter") and step.name not in REDUCTIONS:
            reasons[step] = "only scatters that add or take a max or a min have a kernel"
        elif step.name not in BODIES and _holds_indexing(step.equation):
            reasons[step] = f"fuse does not look inside {step.name}"
    changes = has_merged or len(steps) < len(items) or any(changes_inside(step, settings) for step in steps)
    return Plan(program, settings, items, reasons, changes)


def _reducing(items: list[Item], program: Program, learned: set[Value] | None) -> _Matcher:
    """Makes a message of one scatter and the steps behind it."""
    labels = Labels(items, spreads=False)

    def match(rows: Rows) -> Replacement | None:
        region = region_of(rows, labels, _read_besides(items, {rows.step}, program.outputs))
        return as_message(region, labels, learned) if region else None

    return match


def _with_softmaxes(items: list[Item], program: Program, settings: Settings) -> list[Item]:
    """A softmax whose weights are read elsewhere too stays as it is written."""
    found = {
        item: softmax
        for item in items
        if isinstance(item, Step) and item.name in ("scatter-add", "div") and (softmax := find_softmax(item))
    }
    labels = Labels(items, spreads=False)
    while found:
        steps: dict[Item, list[Step]] = {item: softmax.steps for item, softmax in found.items()}
        rewritten = [each for item in items for each in steps.get(item, [item])]
        live, regions = _needed(rewritten, program.outputs), dict[Item, Region]()
        for item, softmax in found.items():
            users = _read_besides(live, {*steps[item]}, program.outputs)
            is_read_elsewhere = softmax.replaced[0] in live
            with contextlib.suppress(NoMatch):
                region = None if is_read_elsewhere else region_of(softmax.rows, labels, users, softmax)
                if region and settings.repays(region.num_edges, region.width):
                    regions[item] = region
        if len(regions) == len(found):
            return _needed(
                [as_message(regions[each], labels) if each in regions else each for each in items],
                program.outputs,
            )
        found = {item: softmax for item, softmax in found.items() if item in regions}
    return items


def _read_besides(items: list[Item], steps: set[Step], outputs: list[Value]) -> dict[Value, set[Item | None]]:
    """Who reads each value, apart from these steps. None stands for the caller."""
    users = collections.defaultdict[Value, set[Item | None]](set, {value: {None} for value in outputs})
    for item in (each for each in items if each not in steps):
        for value in item.inputs:
            users[value].add(item)
    return users


def _with_messages(
    items: list[Item], program: Program, settings: Settings, learned: set[Value] | None
) -> list[Item]:
    """Without kernels, a message gains only from the products that move to the nodes."""
    has_kernels, found = settings.chosen != "xla", list[Item]()
    scope = Scope(for_gpu=settings.chosen != "cpu") if has_kernels else None

    def accepts(region: Region) -> bool:
        return settings.repays(region.num_edges, region.width) and (has_kernels or bool(region.moved))

    # No step may be put off past a call that donates its operands' buffers.
    stops = [
        position
        for position, item in enumerate(items)
        if isinstance(item, Step) and any(item.params.get("donated_invars", ()))
    ]
    for start, stop in itertools.pairwise([0, *stops, len(items)]):
        part, read = items[start:stop], [value for item in items[stop:] for value in item.inputs]
        labels = Labels(part)
        order = Finder(part, read + program.outputs, labels, compared(program), accepts, scope).schedule()
        found += [as_message(each, labels, learned) if isinstance(each, Region) else each for each in order]
    items = _needed(found, program.outputs)
    if has_kernels:
        labels = Labels(items)
        regions = regions_on_nodes(items, labels, settings.costs.of_launches)
        items = [as_message(regions[item], labels) if item in regions else item for item in items]
    return _needed(items, program.outputs)


def _needed(items: Sequence[Item], outputs: Iterable[Value]) -> list[Item]:
    """Drops unused items."""
    needed, kept = set(outputs), []
    for item in reversed(items):
        if not needed.isdisjoint(item.outputs) or (isinstance(item, Step) and item.equation.effects):
            needed.update(item.inputs)
            kept.append(item)
    return kept[::-1]


def _learned(program: Program) -> set[Value]:
    """The values that can have a gradient: the floats that are computed from traced floats."""
    constants = (value for step in program.steps for value in step.inputs if value.constant is not None)
    traced = [*program.inputs, *(value for value in constants if isinstance(value.constant, jax.core.Tracer))]

    def floats(values: list[Value]) -> Iterator[Value]:
        return (value for value in values if dtype_kind(value) not in ("i", "u", "b"))

    found = set(floats(traced))
    for step in program.steps:
        if step.equation.effects or not found.isdisjoint(step.inputs):
            found.update(floats(step.outputs))
    return found


def is_indexing(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(("gather", "scatter")) or _holds_indexing(equation)


def _holds_indexing(equation: JaxprEqn) -> bool:
    return any(is_indexing(each) for body in jaxprs_in_params(equation.params) for each in body.eqns)
