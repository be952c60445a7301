"""Hands a region to the primitive behind `jgs.propagate`, as one message.

`as_message` writes down a `Recipe`, and `jgs_region` follows it. That function prepares a table for each
gather, runs the message, and puts each result into the shape that the original program has.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._compiler import capture
from jgs._compiler.hoisting import hoist
from jgs._compiler.message import ENDS, Message, Place
from jgs._compiler.packing import packed
from jgs._compiler.program import Step, Value
from jgs._compiler.sinking import sink
from jgs._compiler.softmax import per_node
from jgs._fuse.axes import SUMMED, Axes, for_one_edge
from jgs._fuse.graphs import End, Sorting
from jgs._fuse.indexing import Access
from jgs._fuse.labels import Labels
from jgs._fuse.one_edge import WIDE, OneEdge, Use
from jgs._fuse.regions import Nodes, Region, nodes_of
from jgs._fuse.replacements import Replacement, Target, edges_back, edges_first, is_sorted
from jgs._fuse.spare_rows import any_outside, with_spare_rows
from jgs._graph import Graph
from jgs._ops.outputs import reduce_fused
from jgs._ops.reducers import Passes, attention
from jgs._primitives.propagate import propagate, row_types
from jgs._sharding import mesh
from jgs._structure import Edges
from jgs._structure.reductions import identity

# Summing commutes with these steps, so they move behind the sum and run for each node. Each part of a
# concatenation is then a separate sum, which a kernel's registers can hold.
_MOVES = {"concatenate", "stack", "reshape", "squeeze", "transpose"}


class _Input(NamedTuple):
    place: Place
    shape: tuple[int, ...]  # For one edge.
    axes: Axes
    access: Access | None


class _Sum(NamedTuple):
    place: Place
    parts: int  # How many of the message's outputs make up this sum.
    join: OneEdge  # It makes a row of the result from the sums of the parts.
    axes: Axes
    # A scatter's target, or the axes that a dense neighbour list's `reduce_sum` removes.
    target: Target | tuple[int, ...]
    shape: tuple[int, ...]  # That of one edge's term.


class Recipe(NamedTuple):
    """All that is static about a region. Equal layers have equal recipes, so JAX traces only the first."""

    function: OneEdge
    edge_shape: tuple[int, ...]
    ends: tuple[End, End]
    inputs: tuple[_Input, ...]
    sums: tuple[_Sum, ...]
    stored: tuple[Any, ...]  # The edge axes of each result that is kept for the edges.
    totals: int
    softmax: tuple[bool, bool] | None  # `Softmax.is_nan`. The function's last result is then the score.


def as_message(region: Region, labels: Labels, learned: set[Value] | None = None) -> Replacement:
    """`learned` has the values that can have a gradient, if the edges will have orderings."""

    def place_of(nodes: Nodes) -> Place:
        return "destination" if nodes == region.destination else "source"

    outputs, sums, starts = list[Use](), list[_Sum](), list[Value]()
    for step, rows in region.sums.items():
        [use] = [(step.inputs[-1], rows.access.edge_axes)] if rows else labels.uses(step)
        parts, moves = labels.follower.collect([use], functools.partial(_is_move, region))
        target = Target.of(rows) if rows else tuple(step.params["axes"])
        join = labels.follower.function(parts, moves, [use])
        end: Place = place_of(nodes_of(rows)) if rows else "destination"
        sums.append(_Sum(end, len(parts), join, use[1], target, for_one_edge(use[0].shape, use[1])))
        outputs += parts
        starts += [step.inputs[0]] if isinstance(target, Target) and not target.starts_empty else []
    outputs += [*region.stored, *((step.outputs[0], SUMMED) for step in region.totals)]
    outputs += [(region.softmax.score, (0,))] if region.softmax else []

    uses, steps = region.collect(labels, outputs)
    inputs, arrays = list[_Input](), list[Value]()
    for value, axes in uses:
        rows = region.gathers.get(value.step) if value.step else None
        rows = rows if rows and rows.access.edge_axes == axes else None
        place: Place = place_of(nodes_of(rows)) if rows else "shared" if {*axes} == {None} else "edge"
        if place == "edge" and axes[-1] is None and region.destination[0] is None:
            place = "destination"
        inputs.append(_Input(place, for_one_edge(value.shape, axes), axes, rows.access if rows else None))
        arrays.append(rows.table if rows else value)

    source, destination = _end(region, region.source), _end(region, region.destination)
    if learned is not None and _only_sums_sources(region, source, learned.intersection(arrays)):
        source = source._replace(outside="clip reads")
    source_ids = region.source[0]
    assert source_ids is not None
    ids = source_ids, region.destination[0] or source_ids
    scatters = [rows for rows in region.sums.values() if rows and nodes_of(rows) == region.destination]
    ascends = any(is_sorted(rows) and rows.access.wraps == destination.wraps for rows in scatters)
    function = labels.follower.function(uses, steps, outputs)
    stored = tuple(axes for _, axes in region.stored)
    recipe = Recipe(
        function,
        region.edge_shape,
        (source, destination),
        tuple(inputs),
        tuple(sums),
        stored,
        len(region.totals),
        region.softmax.is_nan if region.softmax else None,
    )
    kept = [value for value, _ in region.stored]
    results = [
        *(step.outputs[0] for step in region.sums),
        *kept,
        *(step.outputs[0] for step in region.totals),
    ]
    given = [array for array, spec in zip(arrays, inputs, strict=True) if spec.place == "edge"]
    num_edges = region.num_edges
    computed = sum(step.outputs[0].aval.size for step, _ in steps if step.name in ("mul", "dot_general"))
    return Replacement(
        "propagate",
        next(iter(region.sums), None) or results[-1].step,  # type: ignore[arg-type]
        [
            *region.gathers,
            *(step for step, _ in steps),
            *region.sums,
            *(region.softmax.replaced if region.softmax else ()),
        ],
        [*ids, *arrays, *starts],
        results,
        Sorting(*ids, source, destination, ascends or destination.neighbors > 0),
        functools.partial(jgs_region, recipe=recipe),
        stored=[value for value in given + kept if value.aval.size >= WIDE * num_edges],
        saved=max(sum(rows.width for rows in region.gathers.values()), computed // num_edges),
        moved=region.moved,
    )


def _is_move(region: Region, step: Step, axes: Axes) -> bool:
    has_constant = any(value.constant is not None for value in step.inputs)
    return step.name in _MOVES and region.steps.get(step) == axes and not (has_constant or region.softmax)


def _only_sums_sources(region: Region, source: End, learned: set[Value]) -> bool:
    """Whether the region is `x[s]` times fixed factors, so that only the gradient of `x` walks by source.

    That walk lacks the edges whose index was clipped. A CPU sums narrow rows faster without any ordering.
    """
    if (len(region.gathers), len(region.sums)) != (1, 1) or region.stored or region.totals or region.softmax:
        return False
    [rows], [total] = region.gathers.values(), region.sums.values()
    is_plain_sum = total and total.reduce == "sum" and nodes_of(total) == region.destination != nodes_of(rows)
    is_product = all(Labels.is_view(step) or step.name in ("mul", "div") for step in region.steps)
    is_promised = (source.outside, rows.access.mode) == ("spare", "promise_in_bounds")
    return (
        bool(is_plain_sum and is_product and is_promised) and rows.width >= WIDE and learned <= {rows.table}
    )


def _end(region: Region, nodes: Nodes) -> End:
    if nodes[0] is None:
        return End(nodes[1], False, "drop", neighbors=region.edge_shape[1])
    scatters = [rows.access for rows in region.sums.values() if rows and nodes_of(rows) == nodes]
    gathers = [rows.access for rows in region.gathers.values() if nodes_of(rows) == nodes]
    # Where every result drops an edge, it is padding.
    if not (region.stored or region.totals) and scatters and len(scatters) == len(region.sums):
        ways = {(access.mode, access.wraps) for access in scatters}
        if ways in ({("fill", False)}, {("fill", True)}):
            return End(nodes[1], scatters[0].wraps, "drop")
    clips = all(access.mode == "clip" for access in scatters + gathers)
    return End(nodes[1], any(access.wraps for access in scatters + gathers), "clip" if clips else "spare")


@functools.partial(jax.jit, static_argnames=("recipe", "backend"))
def jgs_region(edges: Edges, operands: list[Array], *, recipe: Recipe, backend: str) -> list[Array]:
    """`operands` are the indices of both ends, the message's inputs, and the arrays that sums start from."""
    ends, given = dict(zip(ENDS, recipe.ends, strict=True)), dict(zip(ENDS, operands, strict=False))
    rest, arrays = iter(operands[2:]), []
    for spec in recipe.inputs:
        rows = _operand(spec, next(rest), recipe, ends.get(spec.place), given.get(spec.place))
        is_shared = spec.place == "shared"
        arrays.append(rows if is_shared else rows.reshape(len(rows), *spec.shape))
    arrays += [jnp.ravel(given[place]) < 0 for place in ENDS]
    arrays = mesh.vary_alike([edges.destinations, *arrays])[1:]

    places: list[Place] = [*(spec.place for spec in recipe.inputs), "edge", "edge"]
    result_places: list[Any] = [total.place for total in recipe.sums for _ in range(total.parts)]
    result_places += ["edge"] * len(recipe.stored)
    result_places += ["shared"] * recipe.totals
    result_places += ["destination"] * bool(recipe.softmax)
    function = functools.partial(_on_one_edge, recipe)
    message = Message.trace(function, row_types(arrays, places), places, result_places)
    found = iter(_run(recipe, edges, message, arrays, backend))

    results = []
    for total in recipe.sums:
        [rows] = jax.vmap(total.join)(*itertools.islice(found, total.parts))
        if isinstance(total.target, Target):
            start = None if total.target.starts_empty else next(rest)
            results.append(total.target.finish(rows, ends[total.place], start))
        else:
            node_axis: Any = total.axes[0]
            results.append(jnp.moveaxis(rows.squeeze(1 + node_axis), 0, node_axis).sum(total.target))
    for axes in recipe.stored:
        rows = next(found).squeeze([1 + axis for axis in axes])
        results.append(edges_back(rows, axes, recipe.edge_shape))
    return [*results, *found]


def _run(
    recipe: Recipe, edges: Edges, message: Message, arrays: list[Array], backend: str
) -> Sequence[Array]:
    """The message's results."""
    if [*message.outputs.values()] == ["source"]:
        edges, message = edges.T, message.reversed
    degrees: dict[Place, Array] = {"source": edges.T.in_degree, "destination": edges.in_degree}
    [reduce] = {each.target.reduce for each in recipe.sums if isinstance(each.target, Target)} or {"sum"}
    if recipe.softmax:
        message, arrays = hoist(message, arrays, degrees)
        total, means = attention(Passes(edges, [*message.inputs.values()], arrays, backend), message)
        is_nan = (total == 0) & jnp.where(per_node(edges.in_degree, total) > 0, *recipe.softmax[::-1])
        mean = jnp.where(per_node(is_nan, means[0]), np.nan, means[0]) if any(recipe.softmax) else means[0]
        return [mean.astype(message.program.outputs[1].aval.dtype).reshape(len(mean), *recipe.sums[0].shape)]
    is_single = [*message.outputs.values()] == ["destination"]
    if reduce != "sum" or (is_single and capture.weighted_source(message, 0, arrays)):
        empty = identity(reduce, message.program.outputs[0].aval.dtype).item()
        options = {"empty_value": empty, "backend": backend}
        return reduce_fused(message, Graph(edges), arrays, [reduce] * len(message.outputs), options)
    run = functools.partial(packed, functools.partial(propagate, edges, backend=backend))
    return sink(run, *hoist(message, arrays, degrees), degrees)


def _on_one_edge(recipe: Recipe, *rows: Array) -> list[Array]:
    """The message. Its last two inputs say whether the edge's indices were negative.

    Those matter where `x[i]` wraps a negative index, and `segment_sum` or `take` with the same `i` does not.
    """
    is_negative = dict(zip(ENDS, rows[-2:], strict=True))

    def unless_negative(row: Array, place: Place, access: Access | None, fill: Any) -> Array:
        differs = access and recipe.ends[ENDS.index(place)].wraps and not access.wraps
        return jnp.where(is_negative[place], fill, row) if differs else row

    inputs = []
    for row, spec in zip(rows, recipe.inputs, strict=False):
        if spec.access and spec.access.fill:
            row = unless_negative(row, spec.place, spec.access, np.frombuffer(spec.access.fill, row.dtype)[0])
        inputs.append(row)
    outputs = map(jnp.asarray, recipe.function(*inputs))
    results = []
    for total in recipe.sums:
        access = total.target.access if isinstance(total.target, Target) else None
        results += [unless_negative(next(outputs), total.place, access, 0) for _ in range(total.parts)]
    if recipe.softmax:
        score = next(outputs).ravel()
        return [score, results[0].reshape(len(score), -1)]
    return [*results, *outputs]


def _operand(spec: _Input, array: Array, recipe: Recipe, end: End | None, ids: Any) -> Array:
    """The array with a row for each node or edge, if it is not shared."""
    if spec.access and end and end.outside == "spare":
        return with_spare_rows(array, spec.access, any_outside(ids, end))
    if spec.access:
        return spec.access.rows_of(array)
    if spec.place == "shared":
        return array
    rows = edges_first(array, [axis for axis in spec.axes if axis is not None])
    if spec.place == "destination" or None not in spec.axes:
        return rows
    lengths = [1 if axis is None else size for axis, size in zip(spec.axes, recipe.edge_shape, strict=True)]
    whole = jnp.broadcast_to(rows.reshape(*lengths, *rows.shape[1:]), (*recipe.edge_shape, *rows.shape[1:]))
    return edges_first(whole, range(len(lengths)))
