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

# The sum of such a step's result is that step applied to the sums of its operands. So it is done for each
# node, and each part of a concatenation is a sum of its own, which a kernel's registers can hold.
_MOVES = {"concatenate", "stack", "reshape", "squeeze", "transpose"}


class _Input(NamedTuple):
    place: Place
    shape: tuple[int, ...]  # For one edge.
    axes: Axes
    access: Access | None


class _Sum(NamedTuple):
    place: Place
    parts: int  # So many outputs are summed.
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
    stored: tuple[Any, ...]  # The edge axes of each.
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
        end = place_of(nodes_of(rows)) if rows else "destination"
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
    given = [array for array, own in zip(arrays, inputs, strict=True) if own.place == "edge"]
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
        functools.partial(jgs_region, how=recipe),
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


@functools.partial(jax.jit, static_argnames=("how", "backend"))
def jgs_region(edges: Edges, operands: list[Array], *, how: Recipe, backend: str) -> list[Array]:
    """`operands` are the indices of both ends, the message's inputs, and the arrays that sums start from."""
    ends, given = dict(zip(ENDS, how.ends, strict=True)), dict(zip(ENDS, operands, strict=False))
    rest, arrays = iter(operands[2:]), []
    for own in how.inputs:
        rows = _operand(own, next(rest), how, ends.get(own.place), given.get(own.place))
        is_shared = own.place == "shared"
        arrays.append(rows if is_shared else rows.reshape(len(rows), *own.shape))
    arrays += [jnp.ravel(given[place]) < 0 for place in ENDS]
    arrays = mesh.vary_alike([edges.destinations, *arrays])[1:]

    places: list[Place] = [*(own.place for own in how.inputs), "edge", "edge"]
    result_places: list[Any] = [own.place for own in how.sums for _ in range(own.parts)]
    result_places += ["edge"] * len(how.stored)
    result_places += ["shared"] * how.totals
    result_places += ["destination"] * bool(how.softmax)
    function = functools.partial(_on_one_edge, how)
    message = Message.trace(function, row_types(arrays, places), places, result_places)
    found = iter(_run(how, edges, message, arrays, backend))

    results = []
    for total in how.sums:
        [rows] = jax.vmap(total.join)(*itertools.islice(found, total.parts))
        if isinstance(total.target, Target):
            start = None if total.target.starts_empty else next(rest)
            results.append(total.target.finish(rows, ends[total.place], start))
        else:
            node_axis: Any = total.axes[0]
            results.append(jnp.moveaxis(rows.squeeze(1 + node_axis), 0, node_axis).sum(total.target))
    for axes in how.stored:
        rows = next(found).squeeze([1 + axis for axis in axes])
        results.append(edges_back(rows, axes, how.edge_shape))
    return [*results, *found]


def _run(how: Recipe, edges: Edges, message: Message, arrays: list[Array], backend: str) -> Sequence[Array]:
    """The message's results."""
    if [*message.outputs.values()] == ["source"]:
        edges, message = edges.T, message.reversed
    degrees: dict[Place, Array] = {"source": edges.T.in_degree, "destination": edges.in_degree}
    [reduce] = {each.target.reduce for each in how.sums if isinstance(each.target, Target)} or {"sum"}
    if how.softmax:
        message, arrays = hoist(message, arrays, degrees)
        total, means = attention(Passes(edges, [*message.inputs.values()], arrays, backend), message)
        is_nan = (total == 0) & jnp.where(per_node(edges.in_degree, total) > 0, *how.softmax[::-1])
        mean = jnp.where(per_node(is_nan, means[0]), np.nan, means[0]) if any(how.softmax) else means[0]
        return [mean.astype(message.program.outputs[1].aval.dtype).reshape(len(mean), *how.sums[0].shape)]
    is_single = [*message.outputs.values()] == ["destination"]
    if reduce != "sum" or (is_single and capture.weighted_source(message, 0, arrays)):
        empty = identity(reduce, message.program.outputs[0].aval.dtype).item()
        options = {"empty_value": empty, "backend": backend}
        return reduce_fused(message, Graph(edges), arrays, [reduce] * len(message.outputs), options)
    run = functools.partial(packed, functools.partial(propagate, edges, backend=backend))
    return sink(run, *hoist(message, arrays, degrees), degrees)


def _on_one_edge(how: Recipe, *rows: Array) -> list[Array]:
    """The message. Its last two inputs say whether the edge's indices were negative.

    Those matter where `x[i]` wraps a negative index, and `segment_sum` or `take` with the same `i` does not.
    """
    is_negative = dict(zip(ENDS, rows[-2:], strict=True))

    def unless_negative(row: Array, place: Place, access: Access | None, fill: Any) -> Array:
        differs = access and how.ends[ENDS.index(place)].wraps and not access.wraps
        return jnp.where(is_negative[place], fill, row) if differs else row

    inputs = []
    for row, own in zip(rows, how.inputs, strict=False):
        if own.access and own.access.fill:
            row = unless_negative(row, own.place, own.access, np.frombuffer(own.access.fill, row.dtype)[0])
        inputs.append(row)
    outputs = map(jnp.asarray, how.function(*inputs))
    results = []
    for total in how.sums:
        access = total.target.access if isinstance(total.target, Target) else None
        results += [unless_negative(next(outputs), total.place, access, 0) for _ in range(total.parts)]
    if how.softmax:
        score = next(outputs).ravel()
        return [score, results[0].reshape(len(score), -1)]
    return [*results, *outputs]


def _operand(own: _Input, array: Array, how: Recipe, end: End | None, ids: Any) -> Array:
    """The array with a row for each node or edge, if it is not shared."""
    if own.access and end and end.outside == "spare":
        return with_spare_rows(array, own.access, any_outside(ids, end))
    if own.access:
        return own.access.rows_of(array)
    if own.place == "shared":
        return array
    rows = edges_first(array, [axis for axis in own.axes if axis is not None])
    if own.place == "destination" or None not in own.axes:
        return rows
    lengths = [1 if axis is None else size for axis, size in zip(own.axes, how.edge_shape, strict=True)]
    whole = jnp.broadcast_to(rows.reshape(*lengths, *rows.shape[1:]), (*how.edge_shape, *rows.shape[1:]))
    return edges_first(whole, range(len(lengths)))
