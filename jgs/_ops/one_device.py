"""`propagate` on the edges of one device: traces the message, and chooses how to reduce each output."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._compiler import capture, invariants, modules
from jgs._compiler.hoisting import hoist, on_rows_in_use
from jgs._compiler.message import Message, Place
from jgs._compiler.program import Program, bind, evaluate, flatten
from jgs._graph import Graph
from jgs._ops import arguments
from jgs._ops.message_passing import gather_segment_reduce
from jgs._ops.reducers import Passes, extremes, per_node, weight_of
from jgs._ops.segments import gather, segment_reduce, segment_softmax
from jgs._sharding import mesh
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
                names, results = _names(reduce, outputs)
                return jax.tree.unflatten(results, _fused(message, graph, leaves + shared, names, options))
            whole = functools.partial(_as_written, flatten(message.jaxpr))
            found = _by_vmap(whole, graph, leaves, places, shared, options["backend"])
            if jax.sharding.get_abstract_mesh().manual_axes:
                # To reduce split features would take a `shard_map` inside this one, which XLA refuses.
                found = [jax.reshard(each, jax.P()) if mesh.is_split(each) else each for each in found]
            outputs = jax.tree.unflatten(results, found)
        names, results = _names(reduce, outputs)
        return jax.tree.unflatten(results, _reduce_stored(jax.tree.leaves(outputs), names, graph, options))


def _places(operands: Any) -> list[Place]:
    return [place for place, operand in zip(PLACES, operands, strict=True) for _ in jax.tree.leaves(operand)]


def _of_rows(function: Callable[..., Any], tree: Any, rows: Sequence[Array], shared: Any = None) -> Any:
    return jax.tree.map(jnp.asarray, function(*jax.tree.unflatten(tree, rows)))


def _row_type(array: Array) -> Any:
    """Its features are split between devices as the array's are."""
    own, split = jax.typeof(array), mesh.split_axes(array)[1:]
    return own.update(shape=own.shape[1:], sharding=own.sharding.update(spec=mesh.spec(split)))


def _names(reduce: Any, outputs: Any) -> tuple[list[str], Any]:
    """The reduction of each output, and the results' tree. A softmax has a "score" before its values."""
    try:
        jax.tree.broadcast(reduce, outputs)
    except ValueError:
        raise ValueError(
            f"reduce is {reduce!r}, but message returns {jax.tree.structure(outputs)}. Pass one name, or a "
            "pytree of names with the same containers."
        ) from None
    names = jax.tree.leaves(jax.tree.map_with_path(_name_leaves, reduce, outputs))
    for (path, output), name in zip(jax.tree.leaves_with_path(outputs), names, strict=True):
        if name != "none" and not (name in ("sum", "mean") and jnp.iscomplexobj(output)):
            arguments.common_type(**{f"the message's result{jax.tree_util.keystr(path)}": output})
    results = jax.tree.map(lambda name, own: own[1] if name == "softmax" else own, reduce, outputs)
    return names, jax.tree.structure(results)


def _name_leaves(path: Any, name: str, outputs: Any) -> list[str]:
    if name != "softmax":
        return [name] * len(jax.tree.leaves(outputs))
    what = f"the message's result{jax.tree_util.keystr(path)}"
    if not (isinstance(outputs, (tuple, list)) and len(outputs) == 2 and hasattr(outputs[0], "shape")):
        raise ValueError(
            f'For "softmax", {what} must be a pair (score, value), got {jax.tree.structure(outputs)}.'
        )
    score, values = outputs[0], jax.tree.leaves(outputs[1])
    if wrong := [each.shape for each in values if each.shape[: score.ndim] != score.shape]:
        raise ValueError(
            f"In {what}, the score has the shape {score.shape} and a value {wrong[0]}. Each value's shape must "
            "begin with the score's, as [H, D] does with [H]."
        )
    return ["score", *["softmax"] * len(values)]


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


def _reduce_stored(
    outputs: list[Array], names: list[str], graph: Graph, options: dict[str, Any]
) -> list[Array]:
    results = []
    for output, name in zip(outputs, names, strict=True):
        if name == "score":
            score = output
            weights = segment_softmax(_as_float(score), graph, backend=options["backend"])
        elif name == "softmax":
            terms = per_node(weights, output) * _as_float(output)
            results.append(_reduce(terms, "sum", graph, options).astype(_softmax_type(score, output)))
        else:
            results.append(_reduce(output, name, graph, options))
    return results


def _as_float(array: Array) -> Array:
    return array.astype(accumulator(arguments.floating(array.dtype)))


def _softmax_type(score: Any, value: Any) -> np.dtype:
    return arguments.floating(jnp.promote_types(score.dtype, value.dtype))


def _reduce(per_edge: Array, name: str, graph: Graph, options: dict[str, Any]) -> Array:
    if name == "none":
        return graph._edges.without_padding(per_edge)
    if jnp.iscomplexobj(per_edge):
        return lax.complex(*(_reduce(part, name, graph, options) for part in (per_edge.real, per_edge.imag)))
    return segment_reduce(per_edge, graph, reduce=name, **options)


def _fused(
    message: Message, graph: Graph, arrays: list[Array], names: list[str], options: dict[str, Any]
) -> list[Array]:
    edges, backend = graph._edges, options["backend"]
    ends: dict[Place, Edges] = {"source": edges.T, "destination": edges}
    degrees = {
        end: own.in_degree
        for end, own in ends.items()
        if own.num_destinations != 0 and not exceeds(own.num_destinations, edges.num_edges)
    }
    message, arrays = hoist(message, arrays, degrees)
    results = {}
    for index, name in enumerate(names):
        if name not in ("none", "score", "softmax") and (
            factors := capture.weighted_source(message, index, arrays)
        ):
            results[index] = gather_segment_reduce(factors[0], graph, name, edge_weight=factors[1], **options)

    # Without kernels the terms are in memory anyway, and one pass finds their max.
    has_kernels = _backends.has_kernels(backend)
    extreme = [index for index, name in enumerate(names) if name in ("max", "min") and has_kernels]
    for indices, run in ((extreme, _extremes), (range(len(names)), _sums)):
        if own := [index for index in indices if index not in results]:
            part, used = message.only([index in own for index in range(len(names))])
            passes = Passes(edges, [*part.inputs.values()], [*itertools.compress(arrays, used)], backend)
            results.update(zip(own, run(passes, part, [names[index] for index in own], options), strict=True))
    return [results[index] for index, name in enumerate(names) if name != "score"]


def _extremes(passes: Passes, message: Message, names: list[str], options: dict[str, Any]) -> list[Array]:
    degree, results = Graph(passes.edges).in_degree, []
    for best, name, value in zip(
        extremes(passes, message, names), names, message.program.outputs, strict=True
    ):
        empty = arguments.as_empty_value(options["empty_value"], name, value.aval.dtype)  # type: ignore[arg-type]
        results.append(
            finish(
                name,
                best.astype(value.aval.dtype),
                per_node(degree, best),
                np.asarray(empty, value.aval.dtype),
            )
        )  # type: ignore[arg-type]
    return results


def _sums(passes: Passes, message: Message, names: list[str], options: dict[str, Any]) -> list[Array]:
    """All outputs in one pass, after another for the scores of any softmax."""
    edges, graph, outputs = (
        passes.edges,
        Graph(passes.edges),
        [value.aval for value in message.program.outputs],
    )
    count, scores = len(passes.arrays), [index for index, name in enumerate(names) if name == "score"]
    if scores:
        tops = passes.greatest(
            lambda *rows: [
                _as_float(jnp.asarray(each)) for index, each in enumerate(message(*rows)) if index in scores
            ],
            len(scores),
        )
        passes = passes.reading("destination", tops)
    types = [
        arguments.floating(each.dtype) if name == "mean" and not jnp.iscomplexobj(each) else each.dtype
        for each, name in zip(outputs, names, strict=True)
    ]

    def function(*rows: Array) -> Iterator[Array]:
        tops = iter(rows[count:])
        for term, name, dtype in zip(map(jnp.asarray, message(*rows[:count])), names, types, strict=True):
            if name == "score":
                yield (weight := weight_of(_as_float(term), next(tops)))
            elif name == "softmax":
                yield per_node(weight, term) * _as_float(term)
            else:
                # A sum that is still to be divided, or added to those of other devices, must not be rounded yet.
                yield term.astype(
                    accumulator(dtype) if name == "mean" or (name == "sum" and edges.split_over) else dtype
                )

    places: list[Place] = ["edge" if name in ("none", "max", "min") else "destination" for name in names]
    results = []
    for result, place, name, dtype, output in zip(
        passes.run(lambda *rows: list(function(*rows)), places), places, names, types, outputs, strict=True
    ):
        result = result if place == "edge" else lax.psum(result, edges.split_over)
        if name in ("max", "min"):
            result = _reduce(result, name, graph, options)
        elif name == "mean":
            degree = per_node(graph.in_degree, result)
            result = finish("mean", result, degree, 0)
            result = jnp.where(degree < 0, jnp.nan, result) if edges.promised else result
        elif name == "score":
            score, total = output, jnp.where(result == 0, 1, result)
        elif name == "softmax":
            result, dtype = result / per_node(total, result), _softmax_type(score, output)
        results.append(result.astype(dtype))
    return results
