"""`propagate` on the edges of one device: traces the message, and fuses it if it can."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler import capture, invariants, modules
from jgs._compiler.hoisting import on_rows_in_use
from jgs._compiler.message import Message, Place
from jgs._compiler.program import Program, bind, evaluate, flatten
from jgs._graph import Graph
from jgs._ops.outputs import name_outputs, reduce_fused, reduce_stored
from jgs._ops.segments import gather
from jgs._sharding import mesh
from jgs._structure import Edges
from jgs._structure.dtypes import is_float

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
                names, results = name_outputs(reduce, outputs)
                return jax.tree.unflatten(
                    results, reduce_fused(message, graph, leaves + shared, names, options)
                )
            whole = functools.partial(_as_written, flatten(message.jaxpr))
            found = _by_vmap(whole, graph, leaves, places, shared, options["backend"])
            if jax.sharding.get_abstract_mesh().manual_axes:
                # To reduce split features would take a `shard_map` inside this one, which XLA refuses.
                found = [jax.reshard(each, jax.P()) if mesh.is_split(each) else each for each in found]
            outputs = jax.tree.unflatten(results, found)
        names, results = name_outputs(reduce, outputs)
        return jax.tree.unflatten(results, reduce_stored(jax.tree.leaves(outputs), names, graph, options))


def _places(operands: Any) -> list[Place]:
    return [place for place, operand in zip(PLACES, operands, strict=True) for _ in jax.tree.leaves(operand)]


def _of_rows(function: Callable[..., Any], tree: Any, rows: Sequence[Array], shared: Any = None) -> Any:
    return jax.tree.map(jnp.asarray, function(*jax.tree.unflatten(tree, rows)))


def _row_type(array: Array) -> Any:
    """Its features are split between devices as the array's are."""
    whole, split = jax.typeof(array), mesh.split_axes(array)[1:]
    return whole.update(shape=whole.shape[1:], sharding=whole.sharding.update(spec=mesh.spec(split)))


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
        by_end = graph.T if place == "source" else graph
        if place == "edge":
            return array
        if is_float(array.dtype):
            return gather(array, by_end, backend=backend)
        sharding = jax.typeof(by_end.receivers).sharding if mesh.is_split(by_end.receivers) else None
        return array.at[by_end.receivers].get(mode="clip", out_sharding=sharding)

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
