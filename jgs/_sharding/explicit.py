"""Calls `shard_map` for operands whose types say that they are split. All of this happens while tracing.

Each device sorts its own edges. Outside `shard_map`, every array of the resulting `Edges` is the
concatenation of the devices' arrays. That holds for the node-sized arrays too, such as the degrees.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._sharding import combine, mesh
from jgs._sharding.layouts import EDGES, NODES, Layout, Names
from jgs._sharding.mesh import Axes
from jgs._structure import Edges, RawEdges
from jgs._structure.dtypes import accumulator, is_float

AnyEdges = RawEdges | Edges

SPLIT_AFTER_SORTING = (
    "The Graph was split between devices after it was sorted, so it is not split as it was then. "
    "Split edge_index instead and call jgs.prepare on that, with axis_name inside shard_map."
)


def is_split(edges: AnyEdges, arrays: Sequence[Any]) -> bool:
    return bool(edge_axes(edges)) or mesh.is_split(arrays)


def call(
    function: Callable[..., Array],
    layout: Callable[..., Layout],
    edges: AnyEdges,
    arrays: Sequence[Any],
    options: dict[str, Any],
) -> Array:
    """Calls `function(edges, *arrays, **options)` on each device's part of the operands."""
    names, result, adjust = layout(*arrays, **options)
    leaves, tree = jax.tree.flatten(arrays)
    by_edge = edge_axes(edges)
    split = _unify(zip(leaves, names, strict=True), {EDGES: by_edge} if by_edge else {})
    options = options | adjust(split)
    summed = tuple(axis for name, axes in split.items() if name not in (EDGES, *result) for axis in axes)
    dtype = None
    if summed and is_float(options["dtype"]):  # partial sums must not be rounded
        dtype = jnp.result_type(options["dtype"], *(leaf for leaf in leaves if is_float(leaf.dtype)))
        # Nor must the partial gradients of an operand that devices share. A node array keeps its type,
        # unless it is shared across the split of some axis other than the edges.
        leaves = [
            leaf if NODES in leaf_names and set(split) <= {EDGES, *leaf_names} else combine.widen(leaf)
            for leaf, leaf_names in zip(leaves, names, strict=True)
        ]
        options["dtype"] = accumulator(options["dtype"])

    def run(edges: AnyEdges, *local: Array) -> Array:
        out = lax.psum(function(edges, *jax.tree.unflatten(tree, local), **options), summed)
        return out if dtype is None else out.astype(dtype)

    *specs, out_spec = (mesh.spec(split.get(name, ()) for name in each) for each in (*names, result))
    return per_shard(run, edges, split.get(EDGES, ()), leaves, specs, out_spec)


def on_each_device(function: Callable[[Any], Edges], edges: AnyEdges) -> Edges:
    """Applies `function` to the edges of each device, and leaves the results split as they were."""
    axes = edge_axes(edges)
    return per_shard(function, edges, axes, [], [], jax.P(axes)) if axes else function(edges)


def append_rows(edges: Edges, old: Array, new: Array, padding: int) -> Array:
    """Appends rows for new self-loops to a per-edge array. Devices other than the first append `padding`."""

    def append(old: Array, new: Array) -> Array:
        if edges.split_over:
            new = jnp.where(lax.axis_index(edges.split_over) == 0, new, padding)
        return jnp.concatenate([old, new])

    if not (axes := edge_axes(edges)):
        return append(old, new)
    return mesh.per_shard(append, (old, new), (jax.P(axes), jax.P()), jax.P(axes))


def split_as(edges: Edges, origin: Edges) -> Edges:
    """Marks `edges`, which each device has made from its part of `origin`, as split in the same way."""
    return dataclasses.replace(edges, split_over=origin.split_over)


def positions(edges: Edges) -> Array:
    """`[E]`, the index of each edge among those of all devices."""
    mapped = tuple(filter(mesh.is_mapped, edges.split_over))
    local = lax.iota(jnp.int32, edges.num_edges)
    return local + lax.axis_index(mapped) * edges.num_edges if mapped else local


def per_shard(
    function: Callable[..., Any],
    edges: AnyEdges,
    axes: Axes,
    arrays: Sequence[Any],
    in_specs: Sequence[Any],
    out_specs: Any,
) -> Any:
    """Maps `function(edges, *arrays)` over the mesh, with the edges split over `axes`."""
    if isinstance(edges, RawEdges):
        edges = dataclasses.replace(edges, split_over=axes)
    elif axes and not edge_axes(edges):
        # Only other operands are split by edge, and an ordering of all edges is of no use for a part.
        ends, counts = (edges.sources, edges.destinations), (edges.num_sources, edges.num_destinations)
        edges = RawEdges(ends, *counts, False, edges.ordering is not None, split_over=edges.split_over + axes)
    specs = jax.tree.map(lambda leaf: mesh.spec([()] * (leaf.ndim - 1) + [axes]), edges)
    return mesh.per_shard(function, (edges, *arrays), (specs, *in_specs), out_specs)


def edge_axes(edges: AnyEdges) -> Axes:
    """The mesh axes that the edges are split over, apart from those of an enclosing `shard_map`."""
    if isinstance(edges, RawEdges):
        ends = jax.tree.leaves(edges)
        return _unify([(end, (None, EDGES)[-end.ndim :]) for end in ends], {}).get(EDGES, ())
    if not edges.split_over and mesh.is_split(edges):
        raise ValueError(SPLIT_AFTER_SORTING)
    return tuple(axis for axis in edges.split_over if not mesh.is_mapped(axis))


def _unify(named: Iterable[tuple[Array, Names]], split: dict[str | None, Axes]) -> dict[str | None, Axes]:
    """Adds to `split` the mesh axes that each named axis is split over, and refuses unsupported splits."""
    for array, names in named:
        for position, (name, axes) in enumerate(zip(names, mesh.split_axes(array), strict=True)):
            if not axes or split.get(name) == axes:
                continue
            found = f"An operand of type {jax.typeof(array)} is split on"
            if name == NODES:
                raise ValueError(
                    f"{found} its node axis, but an edge may need any node. Use jgs.distributed.partition to "
                    "split the nodes, or jax.reshard to give each device all of them."
                )
            if name is None:
                raise ValueError(f"{found} axis {position}, which must be whole. Use jax.reshard.")
            for other, taken in split.items():
                if other == name or set(taken) & set(axes):
                    raise ValueError(
                        f"{found} its {name}, over {axes}, and another on its {other}, over {taken}. Use "
                        "jax.reshard to split matching axes alike, and others over other mesh axes."
                    )
            split[name] = axes
    return split
