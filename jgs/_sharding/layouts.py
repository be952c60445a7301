"""Names the axes of each operation's operands and result, as the subscripts of an einsum do.

Axes of one name are split alike. A name that the result lacks is summed over.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax import Array

from jgs._sharding.mesh import Axes
from jgs._structure.operands import AttentionInputs, Score

NODES, EDGES = "node axis", "edge axis"
_HEADS, _WIDTH, _OUTPUTS = "head axis", "last axis", "kernel's output axis"

# None is an axis that is never split, since it is broadcast or holds the two ends of an edge.
Names = tuple[str | None, ...]


class Layout(NamedTuple):
    operands: list[Names]  # for each operand that is not None, in the order of `jax.tree.leaves`
    result: Names
    # The options that change, given the mesh axes that each name is split over.
    options: Callable[[Mapping[str | None, Axes]], dict[str, Any]] = lambda split: {}


def _features(array: Array) -> Names:
    return tuple(f"feature axis {axis}" for axis in range(1, array.ndim))


def messages(x: Array, weight: Array | None, **options: Any) -> Layout:
    nodes = (NODES, *_features(x))
    if weight is None:
        return Layout([nodes], nodes)
    aligned = zip(nodes[1:], x.shape[1:], weight.shape[1:], strict=False)
    return Layout([nodes, (EDGES, *(name if own == full else None for name, full, own in aligned))], nodes)


def matmul(x: Array, weight: Array | None, kernel: Array, **options: Any) -> Layout:
    operands, (*kept, contracted), _ = messages(x, weight)
    return Layout([*operands, (contracted, _OUTPUTS)], (*kept, _OUTPUTS))


def edge_dot(a: Array, b: Array, **options: Any) -> Layout:
    return Layout([(NODES, *_features(a))] * 2, (EDGES, *_features(a)[:-1]))


def segment_reduce(data: Array, **options: Any) -> Layout:
    return Layout([(EDGES, *_features(data))], (NODES, *_features(data)))


def segment_softmax(data: Array, **options: Any) -> Layout:
    return Layout([(EDGES, *_features(data))], (EDGES, *_features(data)))


def gather(x: Array, **options: Any) -> Layout:
    return Layout([(NODES, *_features(x))], (EDGES, *_features(x)))


def attention(inputs: AttentionInputs, *, score: Score, **options: Any) -> Layout:
    nodes, edges = (NODES, _HEADS, _WIDTH), (EDGES, _HEADS, _WIDTH)
    names = (nodes, nodes, nodes, nodes[1:], edges, edges, edges)

    def sum_scores(split: Mapping[str | None, Axes]) -> dict[str, Any]:
        # GAT's scores have no width, so only its values are split.
        width_over = () if score.kind == "gat" else split.get(_WIDTH, ())
        return {"score": dataclasses.replace(score, width_over=width_over)}

    operands: list[Names] = [
        own[: array.ndim] for own, array in zip(names, inputs, strict=True) if array is not None
    ]
    return Layout(operands, nodes, sum_scores)
