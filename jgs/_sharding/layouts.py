"""Names the axes of each operation's operands and result, as the subscripts of an einsum do.

Axes of one name are split alike. A name that the result lacks is summed over.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from jgs._sharding.mesh import Axes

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
    return Layout([nodes, (EDGES, *(name if size == full else None for name, full, size in aligned))], nodes)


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


def attention(operands: dict[str, Any], **options: Any) -> Layout:
    """`operands` is keyed by place, such as "source". Its arrays are `[rows, H]` or `[rows, H, D]`."""
    rows = {"source": (NODES,), "destination": (NODES,), "edge": (EDGES,), "shared": ()}
    names: list[Names] = [
        (*rows[path[0].key], _HEADS, _WIDTH)[: array.ndim]
        for path, array in jax.tree.leaves_with_path(operands)
    ]
    return Layout(names, (NODES, _HEADS, _WIDTH), lambda split: {"width_over": split.get(_WIDTH, ())})
