"""`propagate` on the edges of one device: traces the message, and chooses how to reduce each output."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler import capture, invariants, modules
from jgs._compiler.hoisting import hoist, on_rows_in_use
from jgs._compiler.message import Message, Place
from jgs._compiler.program import Program, bind, evaluate, flatten
from jgs._graph import Graph
from jgs._ops import arguments
from jgs._ops.message_passing import gather_segment_reduce
from jgs._ops.segments import gather, segment_reduce
from jgs._primitives.propagate import propagate, row_types
from jgs._sharding import combine, mesh
from jgs._structure import Edges, exceeds
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import finish

# `fusion_report` knows the steps of a call by this name.
SCOPE = "jgs_propagate"
# The places of `source`, `destination` and `edge`.
PLACES: tuple[Place, ...] = ("source", "destination", "edge")


def trace_message(function: Callable[..., Any], operands: Any) -> tuple[Message, list[Array], Any]:
    """As `capture.trace`. It refuses a message that needs more than one edge."""
    leaves, tree = jax.tree.flatten(operands)
    with modules.tracing_message():
        traced = capture.trace(
            functools.partial(_of_rows, function, tree), list(map(_row_type, leaves)), _places(operands)
        )
    invariants.refuse_shared_draws(traced[0])
    invariants.refuse_writes(traced[0])
    return traced


def on_one_device(
    function: Callable[..., Any],
    reduce: Any,
    edges: Edges,
    operands: Any,
    *,
    fuses: bool = True,
    **options: Any,
) -> Any:
    """`options` are `empty_value` and `backend`."""
    leaves, tree = jax.tree.flatten(operands)
    places, graph = _places(operands), Graph(edges)
    with jax.named_scope(SCOPE):
        if modules.creates_parameters():
            of_rows = functools.partial(_of_rows, function, tree)
            with modules.creating_parameters():
                outputs = _by_vmap(of_rows, graph, leaves, places, [], options["backend"])
        else:
            leaves = mesh.vary_alike([edges.destinations, *leaves])[1:]
            message, shared, outputs = trace_message(function, jax.tree.unflatten(tree, leaves))
            if fuses and any(
                {*axes} & {*edges.split_over} for each in shared for axes in mesh.split_axes(each)
            ):
                raise ValueError(
                    "The message closes over an array that is split over the same mesh axis as the edges. "
                    "Use jax.reshard to give each device all of it."
                )
            results = jax.tree.structure(outputs)
            if fuses and not mesh.is_split(shared) and not invariants.needs_vmap(message):
                return jax.tree.unflatten(
                    results, _fused(message, graph, leaves + shared, _names(reduce, outputs), options)
                )
            whole = functools.partial(_as_written, flatten(message.jaxpr))
            found = _by_vmap(whole, graph, leaves, places, shared, options["backend"])
            if jax.sharding.get_abstract_mesh().manual_axes:
                # To reduce split features would take a `shard_map` inside this one, which XLA refuses.
                found = [jax.reshard(each, jax.P()) if mesh.is_split(each) else each for each in found]
            outputs = jax.tree.unflatten(results, found)
        pairs = zip(jax.tree.leaves(outputs), _names(reduce, outputs), strict=True)
        return jax.tree.unflatten(
            jax.tree.structure(outputs), [_reduce(*pair, graph, options) for pair in pairs]
        )


def _places(operands: Any) -> list[Place]:
    return [place for place, operand in zip(PLACES, operands, strict=True) for _ in jax.tree.leaves(operand)]


def _of_rows(function: Callable[..., Any], tree: Any, rows: Sequence[Array], shared: Any = None) -> Any:
    return jax.tree.map(jnp.asarray, function(*jax.tree.unflatten(tree, rows)))


def _row_type(array: Array) -> Any:
    """Its features are split between devices as the array's are."""
    own, split = jax.typeof(array), mesh.split_axes(array)[1:]
    return own.update(shape=own.shape[1:], sharding=own.sharding.update(spec=mesh.spec(split)))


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
            arguments.common_type(**{f"the message's result{jax.tree_util.keystr(path)}": output})
    return names


def _by_vmap(
    function: Callable[[Any, Any], Any],
    graph: Graph,
    leaves: Sequence[Array],
    places: Sequence[Place],
    shared: Sequence[Any],
    backend: str,
) -> Any:
    """The messages of all edges, with nothing fused."""

    def at_edges(array: Array, place: Place) -> Array:
        own = graph.T if place == "source" else graph
        if place == "edge":
            return array
        if is_float(array.dtype):
            return gather(array, own, backend=backend)
        sharding = jax.typeof(own.receivers).sharding if mesh.is_split(own.receivers) else None
        return array.at[own.receivers].get(mode="clip", out_sharding=sharding)

    return on_rows_in_use(function, graph.receivers >= 0, list(map(at_edges, leaves, places)), shared)


def _as_written(program: Program, rows: list[Array], shared: list[Any]) -> list[Any]:
    """Runs every step, with its side effects and its sharding.

    Under `shard_map` the shared arrays already vary between devices, unlike in the trace.
    """
    known = dict(zip(program.inputs, rows + shared, strict=True))
    for step in program.steps:
        operands = [known[value] if value.constant is None else value.constant for value in step.inputs]
        if step.name == "pvary":
            missing = {*step.params["axes"]} - jax.typeof(operands[0]).manual_axis_type.varying
            known[step.outputs[0]] = lax.pcast(operands[0], tuple(sorted(missing, key=str)), to="varying")
        elif step.name == "reshard":
            known[step.outputs[0]] = step.equation.primitive.bind(*operands, **step.params)
        else:
            known.update(zip(step.outputs, bind(step, operands, **step.params), strict=True))
    return evaluate(program, program.outputs, known)


def _reduce(per_edge: Array, name: str, graph: Graph, options: dict[str, Any]) -> Array:
    if name == "none":
        return graph._edges.without_padding(per_edge)
    if jnp.iscomplexobj(per_edge):
        return lax.complex(*(_reduce(part, name, graph, options) for part in (per_edge.real, per_edge.imag)))
    return segment_reduce(per_edge, graph, reduce=name, **options)


def _fused(
    message: Message, graph: Graph, arrays: list[Array], names: list[str], options: dict[str, Any]
) -> list[Array]:
    edges = graph._edges
    ends: dict[Place, Edges] = {"source": edges.T, "destination": edges}
    degrees = {
        end: own.in_degree
        for end, own in ends.items()
        if own.num_destinations != 0 and not exceeds(own.num_destinations, edges.num_edges)
    }
    message, arrays = hoist(message, arrays, degrees)
    results = {}
    for index, name in enumerate(names):
        if name != "none" and (factors := capture.weighted_source(message, index, arrays)):
            results[index] = gather_segment_reduce(factors[0], graph, name, edge_weight=factors[1], **options)
    rest = [index not in results for index in range(len(names))]
    message, used = message.only(rest)
    others = iter(
        _through_primitive(
            message, graph, [*itertools.compress(arrays, used)], [*itertools.compress(names, rest)], options
        )
    )
    return [next(others) if is_other else results[index] for index, is_other in enumerate(rest)]


def _through_primitive(
    message: Message, graph: Graph, arrays: list[Array], names: list[str], options: dict[str, Any]
) -> list[Array]:
    """The primitive only sums. A max or a min is found among stored messages.

    Its derivative compares each message with the result, and two kernels that each computed the message could
    round it differently.
    """
    edges, inputs, outputs = graph._edges, message.program.inputs, message.program.outputs
    places: list[Place] = ["destination" if name in ("sum", "mean") else "edge" for name in names]
    types = [
        arguments.floating(value.aval.dtype)
        if name == "mean" and not jnp.iscomplexobj(value.aval)
        else value.aval.dtype
        for value, name in zip(outputs, names, strict=True)
    ]
    # A sum that is still to be divided, or to be added to those of other devices, must not be rounded yet.
    unrounded = [
        accumulator(dtype) if name == "mean" or (name == "sum" and edges.split_over) else dtype
        for dtype, name in zip(types, names, strict=True)
    ]
    # The primitive takes an empty operand or result to mean that there is nothing to compute.
    has_size = [value.aval.size != 0 for value in inputs]
    wanted = [value.aval.size != 0 for value in outputs]

    def function(*rows: Array) -> list[Array]:
        given = iter(rows)
        every = [
            next(given) if has else jnp.zeros(value.shape, value.aval.dtype)
            for has, value in zip(has_size, inputs, strict=True)
        ]
        return list(map(jnp.asarray, message(*every), unrounded))

    arrays = mesh.vary_alike([edges.destinations, *itertools.compress(arrays, has_size)])[1:]
    read_at = [*itertools.compress(message.inputs.values(), has_size)]
    whole = Message.trace(function, row_types(arrays, read_at), read_at, places)
    found = propagate(combine.local(edges), whole, arrays, wanted, backend=options["backend"])

    def finished(result: Array | None, like: tuple[Any, Any], name: str, dtype: Any) -> Array:
        result = jnp.zeros(*like) if result is None else result
        if name in ("max", "min"):
            return _reduce(result, name, graph, options)
        if name != "none":
            result = lax.psum(result, edges.split_over)
        if name == "mean":
            degree = lax.expand_dims(graph.in_degree, range(1, result.ndim))
            result = finish("mean", result, degree, 0)
            result = jnp.where(degree < 0, jnp.nan, result) if edges.promised else result
        return result.astype(dtype)

    return list(map(finished, found, whole.result_shapes(edges), names, types))
