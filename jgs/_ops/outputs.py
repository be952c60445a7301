"""Chooses how each output of a message is reduced: by a tuned kernel, a printed one, or from memory."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._compiler import capture
from jgs._compiler.hoisting import hoist
from jgs._compiler.message import Message, Place
from jgs._compiler.softmax import per_node
from jgs._graph import Graph
from jgs._ops import arguments
from jgs._ops.grouped import take_products
from jgs._ops.matrix_lookups import mark_products
from jgs._ops.message_passing import gather_segment_reduce
from jgs._ops.reducers import Passes, attention, extremes, with_common_rules_stored
from jgs._ops.segments import segment_reduce, segment_softmax
from jgs._structure import Edges, exceeds
from jgs._structure.dtypes import accumulator
from jgs._structure.reductions import finish


def name_outputs(reduce: Any, outputs: Any) -> tuple[list[str], Any]:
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
    results = jax.tree.map(lambda name, part: part[1] if name == "softmax" else part, reduce, outputs)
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
            f"In {what}, the score has the shape {score.shape} and a value {wrong[0]}. Each value's "
            "shape must begin with the score's, as [H, D] does with [H]."
        )
    return ["score", *["softmax"] * len(values)]


def reduce_stored(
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
    return jnp.asarray(array).astype(accumulator(arguments.floating(jnp.result_type(array))))


def _softmax_type(score: Any, value: Any) -> np.dtype:
    return arguments.floating(jnp.promote_types(score.dtype, value.dtype))


def _reduce(per_edge: Array, name: str, graph: Graph, options: dict[str, Any]) -> Array:
    if name == "none":
        return graph._edges.without_padding(per_edge)
    if jnp.iscomplexobj(per_edge):
        return lax.complex(*(_reduce(part, name, graph, options) for part in (per_edge.real, per_edge.imag)))
    return segment_reduce(per_edge, graph, reduce=name, **options)


def reduce_fused(
    message: Message, graph: Graph, arrays: list[Array], names: list[str], options: dict[str, Any]
) -> list[Array]:
    edges, backend = graph._edges, options["backend"]
    ends: dict[Place, Edges] = {"source": edges.T, "destination": edges}
    degrees = {
        end: by_end.in_degree
        for end, by_end in ends.items()
        if by_end.num_destinations != 0 and not exceeds(by_end.num_destinations, edges.num_edges)
    }
    message, arrays = hoist(mark_products(message, backend), arrays, degrees)
    message, arrays, results = take_products(message, arrays, edges, names, backend)
    for index, name in enumerate(names):
        if name not in ("none", "score", "softmax") and (
            factors := capture.weighted_source(message, index, arrays)
        ):
            results[index] = gather_segment_reduce(factors[0], graph, name, edge_weight=factors[1], **options)

    # Without kernels the terms are in memory anyway, and one pass finds their max.
    has_kernels = _backends.has_kernels(backend)
    extreme = [index for index, name in enumerate(names) if name in ("max", "min") and has_kernels]
    softmaxes = [
        (_with_values(names, index), _softmax) for index, name in enumerate(names) if name == "score"
    ]
    groups, taken = [], set(results)
    for indices, run in (*softmaxes, (extreme, _extremes), (range(len(names)), _sums)):
        if group := [index for index in indices if index not in taken]:
            groups.append((group, run))
            taken.update(group)
    whole = Passes(edges, [*message.inputs.values()], arrays, backend)
    message, arrays = with_common_rules_stored(whole, message, [group for group, _ in groups])
    for group, run in groups:
        part, used = message.only([index in group for index in range(len(names))])
        passes = Passes(edges, [*part.inputs.values()], [*itertools.compress(arrays, used)], backend)
        results.update(zip(group, run(passes, part, [names[index] for index in group], options), strict=True))
    found = [results[index] for index, name in enumerate(names) if name != "score"]
    return list(map(edges.voided, found)) if edges.num_edges == 0 else found


def _with_values(names: list[str], score: int) -> range:
    """The indices of a score and of its values, which follow it."""
    return range(score, score + 1 + len([*itertools.takewhile("softmax".__eq__, names[score + 1 :])]))


def _extremes(passes: Passes, message: Message, names: list[Any], options: dict[str, Any]) -> list[Array]:
    degree, results = Graph(passes.edges).in_degree, []
    types = [value.aval.dtype for value in message.program.outputs]
    for best, name, dtype in zip(extremes(passes, message, names), names, types, strict=True):
        empty = np.asarray(arguments.as_empty_value(options["empty_value"], name, dtype), dtype)
        results.append(finish(name, best.astype(dtype), per_node(degree, best), empty))
    return results


def _softmax(passes: Passes, message: Message, names: list[str], options: dict[str, Any]) -> list[Any]:
    """The score has no result."""
    score, *values = (value.aval for value in message.program.outputs)
    means = zip(attention(passes, message)[1], values, strict=True)
    return [None, *(mean.astype(_softmax_type(score, value)) for mean, value in means)]


def _sums(passes: Passes, message: Message, names: list[str], options: dict[str, Any]) -> list[Array]:
    """All other outputs, in one pass."""
    edges, graph = passes.edges, Graph(passes.edges)
    types = [
        arguments.floating(each.dtype) if name == "mean" and not jnp.iscomplexobj(each) else each.dtype
        for each, name in zip((value.aval for value in message.program.outputs), names, strict=True)
    ]

    def terms(*rows: Array) -> Iterable[Array]:
        for term, name, dtype in zip(map(jnp.asarray, message(*rows)), names, types, strict=True):
            # A sum must not be rounded before it is divided, or added to those of other devices.
            is_unfinished = name == "mean" or (name == "sum" and edges.split_over)
            yield term.astype(accumulator(dtype) if is_unfinished else dtype)

    places: list[Place] = ["edge" if name in ("none", "max", "min") else "destination" for name in names]
    results = []
    for result, name, dtype in zip(passes.run(terms, places), names, types, strict=True):
        if name in ("max", "min"):
            result = _reduce(result, name, graph, options)
        elif name != "none":
            result = lax.psum(result, edges.split_over)
        if name == "mean":
            degree = per_node(graph.in_degree, result)
            result = finish("mean", result, degree, 0)
            result = jnp.where(degree < 0, jnp.nan, result) if edges.promised else result
        results.append(result.astype(dtype))
    return results
