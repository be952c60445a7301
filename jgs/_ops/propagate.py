"""Message passing with a message that the user writes."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs import _backends
from jgs._dtypes import accumulator
from jgs._graph import EdgeIndex, Graph, Partitioned, read_edges
from jgs._graph.build import build
from jgs._message import capture
from jgs._message.hoisting import hoist, on_rows_in_use
from jgs._message.message import Message, Place
from jgs._ops import arguments
from jgs._ops.message_passing import gather_segment_reduce
from jgs._ops.segments import gather, segment_reduce
from jgs._primitives import propagate as primitive
from jgs._reductions import finish
from jgs._sharding import combine, explicit, mesh
from jgs._structure import Edges

SCOPE = "jgs_propagate"
_PLACES: tuple[Place, ...] = ("source", "destination", "edge")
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

    The result is that of gathering, applying `jax.vmap(message)` and reducing. Arrays that `message` closes over
    are differentiable, like the operands. Padding reaches no result and no gradient, even where its inputs or
    its message are NaN. `fusion_report` lists the steps that stay outside the GPU kernels.

    Args:
        message: `message(source, destination, edge)`, written for one edge. It gets a row of each operand, or
            None for one that is left out, and returns a pytree of arrays.
        edge_index: as for `gather_segment_reduce`.
        reduce: "sum" (or "add"), "mean", "max", "min", or "none", which keeps a row for each edge, in the
            caller's order and with 0 for padding. A pytree prefix of the outputs gives each its own.
        source: a pytree of `[sources, ...]` arrays.
        destination: a pytree of `[destinations, ...]` arrays.
        edge: a pytree of `[E, ...]` arrays.
        num_segments: the number of destinations; by default the `Graph`'s, else the length of `destination`,
            else that of `source`.
        sorted: promises that destinations never decrease, which saves the sort.
        empty_value: the max or min of a node without edges. Its sum and mean are 0.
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
        lambda name: name if name == "none" else arguments.as_reduce(name),
        reduce,
        is_leaf=lambda name: name is None,
    )
    operands = tuple(map(_as_arrays, _PLACES, (source, destination, edge)))
    run = functools.partial(_on_one_device, message, reduce, empty_value, backend)
    if isinstance(edge_index, Partitioned):
        return edge_index._propagate(run, reduce, operands, num_segments, backend)

    counts = _count_nodes(edge_index, operands, num_segments)
    edges = read_edges(edge_index, *counts, sorted=sorted, backend=backend)
    for place, operand, count in zip(_PLACES, operands, (*counts, edges.num_edges), strict=True):
        check_lengths(place, operand, count)
    if not explicit.is_split(edges, operands):
        return run(edges if isinstance(edges, Edges) else _build(edges), operands)
    return _on_mesh(run, reduce, edges, operands)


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


def check_lengths(place: Place, operand: Any, count: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(operand):
        if leaf.shape[0] != count:
            raise ValueError(
                f"{place}{jax.tree_util.keystr(path)} has {leaf.shape[0]} rows, but there are {count} {place}s."
            )


def _on_mesh(run: Callable[..., Any], reduce: Any, edges: Any, operands: tuple[Any, ...]) -> Any:
    """Each device takes its own edges. The message may read all of a row, so rows must be whole."""
    axes = explicit.edge_axes(edges) or max(
        (mesh.split_axes(leaf)[0] for leaf in jax.tree.leaves(operands[2])), key=len, default=()
    )
    leaves, tree = jax.tree.flatten(operands)
    specs = jax.tree.leaves(
        [
            jax.tree.map(lambda _, own=own: own, operand)
            for own, operand in zip((jax.P(), jax.P(), jax.P(axes)), operands, strict=True)
        ]
    )
    if any(mesh.split_axes(leaf)[0] for leaf in jax.tree.leaves(operands[:2])):
        raise ValueError(
            "source or destination is split on its node axis, but an edge may need any node. Use "
            "jgs.distributed.partition to split the nodes, or jax.reshard to give each device all of them."
        )
    if any(any(mesh.split_axes(leaf)[1:]) for leaf in leaves):
        return run(explicit.on_each_device(_build, edges), operands, fuses=False)
    out_specs = jax.tree.map(lambda name: jax.P(axes) if name == "none" else jax.P(), reduce)
    return explicit.per_shard(
        lambda own, *local: run(build(own), tree.unflatten(local)), edges, axes, leaves, specs, out_specs
    )


def _on_one_device(
    function: Callable[..., Any],
    reduce: Any,
    empty_value: float,
    backend: str,
    edges: Edges,
    operands: Any,
    fuses: bool = True,
) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    places = [
        place for place, operand in zip(_PLACES, operands, strict=True) for _ in jax.tree.leaves(operand)
    ]
    graph, options = Graph(edges), {"empty_value": empty_value, "backend": backend}

    def of_rows(*rows: Array) -> Any:
        return jax.tree.map(jnp.asarray, function(*tree.unflatten(rows)))

    if not fuses or _creates_parameters():
        outputs = _unfused(lambda rows, _: of_rows(*rows), graph, leaves, places, (), backend)
        pairs = zip(jax.tree.leaves(outputs), _names(reduce, outputs), strict=True)
        return jax.tree.structure(outputs).unflatten(
            [_reduce(each, graph, name, **options) for each, name in pairs]
        )

    leaves = mesh.vary_alike([edges.destinations, *leaves])[1:]
    message, closed_over, shapes = capture.trace(of_rows, primitive.row_types(leaves, places), places)
    names = _names(reduce, shapes)
    with jax.named_scope(SCOPE):
        if message.jaxpr.effects:
            per_edge = _unfused(
                lambda rows, shared: jax.core.eval_jaxpr(
                    message.jaxpr.jaxpr, message.jaxpr.consts, *rows, *shared
                ),
                graph,
                leaves,
                places,
                closed_over,
                backend,
            )
            results = [
                _reduce(each, graph, name, **options) for each, name in zip(per_edge, names, strict=True)
            ]
        else:
            results = _fused(message, graph, [*leaves, *closed_over], names, **options)
    return jax.tree.structure(shapes).unflatten(results)


def _creates_parameters() -> bool:
    """Whether Linen or Haiku is initialising a model. A parameter made while tracing a message would leak."""
    linen, haiku = sys.modules.get("flax.linen.module"), sys.modules.get("haiku")
    if (
        linen
        and (module := linen._context.module_stack[-1]) is not None
        and module.scope is not None
        and module.is_initializing()
    ):
        return True
    try:
        return bool(haiku and haiku.running_init())
    except ValueError:  # This is outside `haiku.transform`.
        return False


def _names(reduce: Any, outputs: Any) -> list[str]:
    """The reduction of each output."""
    try:
        names = jax.tree.leaves(jax.tree.broadcast(reduce, outputs))
    except ValueError:
        raise ValueError(
            f"reduce is {reduce!r}, but message returns {jax.tree.structure(outputs)}. Pass one name, or a "
            "pytree of names with the same containers."
        ) from None
    for (path, output), name in zip(jax.tree.leaves_with_path(outputs), names, strict=True):
        if name != "none" and not (name in ("sum", "mean") and jnp.iscomplexobj(output)):
            arguments.common_type(**{f"The message's result{jax.tree_util.keystr(path)}": output})
    return names


def _unfused(
    function: Callable[[Any, Any], Any],
    graph: Graph,
    leaves: Sequence[Array],
    places: Sequence[Place],
    shared: Any,
    backend: str,
) -> Any:
    """The messages of all edges, by `vmap`."""

    def at_edges(array: Array, place: Place) -> Array:
        own = graph.T if place == "source" else graph
        if place == "edge":
            return array
        return (
            gather(array, own, backend=backend)
            if jnp.issubdtype(array.dtype, jnp.floating)
            else array.at[own.receivers].get(
                mode="clip",
                out_sharding=jax.typeof(own.receivers).sharding if mesh.is_split(own.receivers) else None,
            )
        )

    return on_rows_in_use(function, graph.receivers >= 0, list(map(at_edges, leaves, places)), shared)


def _reduce(per_edge: Array, graph: Graph, name: str, **options: Any) -> Array:
    if name == "none":
        return jnp.where(
            lax.expand_dims(graph.receivers >= 0, range(1, per_edge.ndim)),
            per_edge,
            jnp.zeros((), per_edge.dtype),
        )
    if jnp.iscomplexobj(per_edge):
        return lax.complex(
            *(_reduce(part, graph, name, **options) for part in (per_edge.real, per_edge.imag))
        )
    return segment_reduce(per_edge, graph, reduce=name, **options)


def _fused(
    message: Message, graph: Graph, arrays: list[Array], names: list[str], *, empty_value: float, backend: str
) -> list[Array]:
    edges = graph._edges
    degrees: dict[Place, Array] = {"source": edges.T.in_degree, "destination": edges.in_degree}
    message, arrays = hoist(
        message, arrays, {end: each for end, each in degrees.items() if 0 < len(each) <= edges.num_edges}
    )
    results: dict[int, Array] = {}
    for index, name in enumerate(names):
        if name != "none" and (factors := capture.weighted_source(message, index, arrays)):
            x, weight = factors
            results[index] = gather_segment_reduce(
                x, graph, name, edge_weight=weight, empty_value=empty_value, backend=backend
            )
    rest = [index for index in range(len(names)) if index not in results]

    # A max or a min is found among stored messages. Its derivative compares them with the result, and two
    # kernels that each computed the message could round it differently.
    places: list[Place] = ["destination" if names[index] in ("sum", "mean") else "edge" for index in rest]
    types = [message.program.outputs[index].aval.dtype for index in rest]
    types = [
        dtype if names[index] != "mean" or jnp.issubdtype(dtype, jnp.inexact) else arguments.floating(dtype)
        for index, dtype in zip(rest, types, strict=True)
    ]
    has_size = [array.size > 0 for array in arrays]

    def finished(*rows: Array) -> list[Array]:
        given = iter(rows)
        outputs = message(
            *(
                next(given) if has else jnp.zeros(value.shape, value.aval.dtype)
                for has, value in zip(has_size, message.program.inputs, strict=True)
            )
        )
        widens = [
            place == "destination" and (names[index] == "mean" or bool(edges.split_over))
            for index, place in zip(rest, places, strict=True)
        ]
        return [
            jnp.asarray(outputs[index], accumulator(dtype) if wide else dtype)
            for index, dtype, wide in zip(rest, types, widens, strict=True)
        ]

    arrays = [array for array in arrays if array.size]
    inputs = [place for place, has in zip(message.inputs.values(), has_size, strict=True) if has]
    whole = Message.trace(finished, primitive.row_types(arrays, inputs), inputs, places)
    found = primitive.propagate(combine.local(edges), whole, arrays, backend=backend)
    for index, dtype, result in zip(rest, types, found, strict=True):
        if names[index] in ("max", "min"):
            result = _reduce(result, graph, names[index], empty_value=empty_value, backend=backend)
        elif names[index] != "none":
            result = lax.psum(result, edges.split_over)
            if names[index] == "mean":
                degree = lax.expand_dims(graph.in_degree, range(1, result.ndim))
                result = jnp.where(degree < 0, jnp.nan, finish("mean", result, degree, 0))
        results[index] = result.astype(dtype)
    return [results[index] for index in range(len(names))]
