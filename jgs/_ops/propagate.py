"""Message passing with a message that the user writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jgs import _backends
from jgs._compiler import modules
from jgs._compiler.message import Place
from jgs._compiler.replay import can_replay, replay
from jgs._graph import EdgeIndex, Graph, Partitioned, read_edges
from jgs._graph.build import build
from jgs._ops import arguments
from jgs._ops.one_device import PLACES, on_one_device, trace_message
from jgs._sharding import explicit, mesh
from jgs._structure import Edges

_build = jax.jit(build)


def propagate(
    message: Callable[[Any, Any, Any], Any],
    edge_index: EdgeIndex,
    reduce: Any = "sum",
    *,
    source: Any = None,
    destination: Any = None,
    edge: Any = None,
    num_segments: int | None = None,
    sorted: bool = False,
    empty_value: float = 0,
    backend: str = "auto",
) -> Any:
    """Computes a message for each edge and reduces them by destination, without storing the messages.

    The result is that of gathering, applying `jax.vmap(message)` and reducing. Arrays that `message` closes
    over are differentiable, like the operands. Padding reaches no result and no gradient, even where its
    inputs or its message are NaN. `fusion_report` lists the steps that stay outside the kernels.

    Derivatives work to any order and in both modes. Each computes the message again instead of saving it,
    apart from products with a matrix whose sides both exceed 64. `jax.checkpoint` around such a product
    computes it again too. The derivative of a max or a min has to round each term as the result did, so it
    also saves the sums over channels and the products of 8 terms or more that lead to it.

    Half types are computed in float32, alike on every back end. A value is rounded to its type only in the
    result, by a cast that you write, where it enters a product with a matrix of 1,024 elements or more,
    around a product that is grouped by kind, and where it is saved for a derivative.

    Under `vmap`, a batch is one launch, with one exception. If the graphs are batched, or an operand has more
    than two rows for each edge, jgs loops over the batch in these cases: arrays that `message` closes over
    are batched or get a gradient for each member, or only some of the arrays at one end are batched.

    Args:
        message: `message(source, destination, edge)`, written for one edge. It gets a row of each operand, or
            None for one that is left out, and returns a pytree of arrays.
        edge_index: as for `gather_segment_reduce`.
        reduce: "sum" (or "add"), "mean", "max", "min", or "none", which keeps a row for each edge, in the
            caller's order and with 0 for padding. With "softmax" the message returns a pair
            `(score, value)`, and the result sums the values, weighted by the softmax of the scores over each
            node's edges. The score's shape begins that of each array in `value`, and -inf masks an edge. A
            pytree prefix of the outputs gives each its own reduction.
        source: a pytree of `[sources, ...]` arrays.
        destination: a pytree of `[destinations, ...]` arrays.
        edge: a pytree of `[E, ...]` arrays.
        num_segments: the number of destinations; by default the `Graph`'s, else the length of `destination`,
            else that of `source`. The number of sources is the `Graph`'s, else the length of `source`, else
            the number of destinations.
        sorted: promises that destinations never decrease, which saves the sort.
        empty_value: the max or min of a node without edges. Its other results are 0.
        backend: "auto", or one of `available_backends()`.

    Returns:
        The pytree that `message` returns, with `[num_segments, ...]` arrays, or `[E, ...]` ones for "none".

    >>> x, edge_index = jnp.array([1.0, 2.0, 4.0]), jnp.array([[0, 1, 2], [1, 0, 0]])
    >>> jgs.propagate(lambda s, d, e: (s - d) ** 2, edge_index, source=x, destination=x).tolist()
    [10.0, 1.0, 0.0]
    """
    if not callable(message):
        raise TypeError(
            f"message must be a function of (source, destination, edge), got {type(message).__name__}."
        )
    _backends.check_name(backend)
    reduce = jax.tree.map(
        lambda name: name if name in ("none", "softmax") else arguments.as_reduce(name, "softmax", "none"),
        reduce,
        is_leaf=lambda name: name is None,
    )
    operands = tuple(map(_as_arrays, PLACES, (source, destination, edge)))
    options: dict[str, Any] = {"empty_value": empty_value, "backend": backend}
    if isinstance(edge_index, Partitioned):
        shared, with_shared = _for_shards(message, operands)

        def on_shard(edges: Edges, local: Any, shared: Any) -> Any:
            return on_one_device(with_shared(shared), reduce, edges, local, **options)

        return edge_index._propagate(on_shard, reduce, operands, shared, num_segments, backend)

    counts = _count_nodes(edge_index, operands, num_segments)
    edges = read_edges(edge_index, *counts, sorted=sorted, backend=backend)
    for place, operand, count in zip(PLACES, operands, (*counts, edges.num_edges), strict=True):
        _check_lengths(place, operand, count)
    if not explicit.is_split(edges, operands):
        return on_one_device(
            message, reduce, edges if isinstance(edges, Edges) else _build(edges), operands, **options
        )
    return _on_mesh(message, reduce, edges, operands, **options)


def _as_arrays(place: Place, operand: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(arguments.as_data(leaf, place + jax.tree_util.keystr(path))), operand
    )


def _count_nodes(edge_index: EdgeIndex, operands: Sequence[Any], num_segments: int | None) -> tuple[int, int]:
    if isinstance(edge_index, Graph):
        return edge_index.num_sources, edge_index.num_destinations if num_segments is None else num_segments
    sources, destinations = (
        next((leaf.shape[0] for leaf in jax.tree.leaves(each)), None) for each in operands[:2]
    )
    destinations = next((count for count in (num_segments, destinations, sources) if count is not None), None)
    if destinations is None:
        raise TypeError(
            "propagate cannot count the nodes. Pass source, destination, num_segments or a Graph."
        )
    return destinations if sources is None else sources, destinations


def _check_lengths(place: Place, operand: Any, count: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(operand):
        if leaf.shape[0] != count:
            name = place + jax.tree_util.keystr(path)
            raise ValueError(f"{name} has {leaf.shape[0]} rows, but there are {count} {place}s.")


def _as_function(outputs: Any, run: Callable[..., Any], shared: Sequence[Any]) -> Callable[..., Any]:
    return lambda *rows: jax.tree.unflatten(jax.tree.structure(outputs), run(*jax.tree.leaves(rows), *shared))


def _for_shards(function: Callable[..., Any], operands: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays to pass to each shard of a partitioned graph, and what makes the message of them there."""
    outer = jax.sharding.get_abstract_mesh()
    if not outer.explicit_axes or modules.creates_parameters():
        return [], lambda _: function
    message, shared, outputs = trace_message(function, operands)
    if message.jaxpr.effects or not can_replay(message.program):
        return [], lambda _: function
    whole = [jax.reshard(each, jax.P()) for each in shared]
    return whole, functools.partial(_as_function, outputs, functools.partial(replay, message.program, outer))


def _on_mesh(
    function: Callable[..., Any], reduce: Any, edges: Any, operands: tuple[Any, ...], **options: Any
) -> Any:
    """Each device takes its own edges. The message may read all of a row, so rows must be whole."""
    axes = explicit.edge_axes(edges) or max(
        (mesh.split_axes(leaf)[0] for leaf in jax.tree.leaves(operands[2])), key=len, default=()
    )
    leaves, tree = jax.tree.flatten(operands)
    specs = jax.tree.leaves(jax.tree.broadcast((jax.P(), jax.P(), jax.P(axes)), operands))
    if any(mesh.split_axes(leaf)[0] for leaf in jax.tree.leaves(operands[:2])):
        raise ValueError(
            "source or destination is split on its node axis, but an edge may need any node. Use "
            "jgs.distributed.partition to split the nodes, or jax.reshard to give each device all of them."
        )

    def unfused(function: Callable[..., Any]) -> Any:
        built = explicit.on_each_device(_build, edges)
        return on_one_device(function, reduce, built, operands, fuses=False, **options)

    if modules.creates_parameters() or any(any(mesh.split_axes(leaf)[1:]) for leaf in leaves):
        return unfused(function)
    # This is the only call of `function`. A second one would make new Linen or Haiku modules.
    message, shared, outputs = trace_message(function, operands)
    as_function = functools.partial(_as_function, outputs)
    if message.jaxpr.effects or mesh.is_split(shared) or not can_replay(message.program):
        return unfused(as_function(jaxpr_as_fun(message.jaxpr), shared))
    replayed = functools.partial(replay, message.program, jax.sharding.get_abstract_mesh())

    def on_shard(local_edges: Any, *local: Any) -> Any:
        local_function, local_operands = as_function(replayed, local[len(leaves) :]), local[: len(leaves)]
        return on_one_device(
            local_function, reduce, build(local_edges), jax.tree.unflatten(tree, local_operands), **options
        )

    out_specs = jax.tree.map(lambda name: jax.P(axes) if name == "none" else jax.P(), reduce)
    return explicit.per_shard(
        on_shard, edges, axes, leaves + shared, specs + [jax.P()] * len(shared), out_specs
    )
