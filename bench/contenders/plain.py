"""Plain JAX in its best forms, and its sparse matrices.

Each op runs twice: with `.at[].add`, and with `segment_sum` where XLA is told that destinations are sorted,
in gathers too, whose gradients are scatters. Indices are promised to be in bounds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import sparse

from bench.base import Contender
from bench.cases import Case
from bench.operations import Matrix, Sorted, in_jax
from bench.reference import NEGATIVE_SLOPE

_IN_BOUNDS = "promise_in_bounds"
_SEGMENT = {"sum": jax.ops.segment_sum, "max": jax.ops.segment_max, "min": jax.ops.segment_min}
_SCATTER = {"sum": ("add", 0.0), "max": ("max", -jnp.inf), "min": ("min", jnp.inf)}


@dataclasses.dataclass(frozen=True)
class Edges:
    sources: Array
    destinations: Array
    num_nodes: int
    sorted: bool
    row_start: Array | None = None

    def at_source(self, x: Array) -> Array:
        return x.at[self.sources].get(mode=_IN_BOUNDS, wrap_negative_indices=False)

    def at_destination(self, x: Array) -> Array:
        return x.at[self.destinations].get(
            mode=_IN_BOUNDS, indices_are_sorted=self.sorted, wrap_negative_indices=False
        )

    def reduce(self, messages: Array, reduce: str = "sum") -> Array:
        """An empty row's max and min stay infinite, which saves a pass."""
        if reduce == "mean":
            ones = jnp.ones_like(self.destinations, messages.dtype)
            degree = self.reduce(ones) if self.row_start is None else jnp.diff(self.row_start)
            return self.reduce(messages) / jnp.maximum(degree, 1).astype(messages.dtype)[:, None]
        if self.sorted:
            return _SEGMENT[reduce](messages, self.destinations, self.num_nodes, True, mode=_IN_BOUNDS)
        method, identity = _SCATTER[reduce]
        out = jnp.full((self.num_nodes, *messages.shape[1:]), identity, messages.dtype)
        return getattr(out.at[self.destinations], method)(messages, mode=_IN_BOUNDS)

    def exponentials(self, scores: Array) -> Array:
        return jnp.exp(scores - self.at_destination(self.reduce(jax.lax.stop_gradient(scores), "max")))

    def attend(self, scores: Array, messages: Array) -> Array:
        """Sums first and divides the rows afterwards, which beats dividing each edge."""
        share = self.exponentials(scores)
        total = self.reduce(share)
        axes = range(scores.ndim, messages.ndim)
        return self.reduce(jnp.expand_dims(share, axes) * messages) / jnp.expand_dims(
            jnp.where(total > 0, total, 1), axes
        )


def _leaky(x: Array) -> Array:
    return jnp.where(x > 0, x, NEGATIVE_SLOPE * x)


def _reduce(case: Case, edges: Edges, x: Array) -> Array:
    return edges.reduce(edges.at_source(x), case.reduce)


def _softmax(case: Case, edges: Edges, scores: Array) -> Array:
    share = edges.exponentials(scores)
    return share / edges.at_destination(edges.reduce(share))


def _gat(case: Case, edges: Edges, source: Array, destination: Array, values: Array) -> Array:
    scores = _leaky(edges.at_source(source) + edges.at_destination(destination))
    return edges.attend(scores, edges.at_source(values))


def _gatv2(case: Case, edges: Edges, source: Array, destination: Array, att: Array) -> Array:
    messages = edges.at_source(source)
    return edges.attend((att * _leaky(messages + edges.at_destination(destination))).sum(-1), messages)


def _accumulating(function: Callable[..., Array], sorted: bool) -> Callable[..., Array]:
    """Widens half types to float32, and rounds once."""

    def widened(case: Case, edges: Any, *operands: Array) -> Array:
        if isinstance(edges, Sorted):
            edges = Edges(edges.sources, edges.destinations, edges.num_nodes, sorted, edges.row_start)
        else:
            edges = Edges(edges[0], edges[1], len(operands[0]), sorted)
        wide = jnp.promote_types(case.dtype, jnp.float32)
        return function(case, edges, *(operand.astype(wide) for operand in operands)).astype(case.dtype)

    return widened


def _both(op: str, function: Callable[..., Array], copies: float = 0) -> list[Contender]:
    return [
        in_jax(name, "jax", (op,), _accumulating(function, sorted), "sorted", copies=copies)
        for name, sorted in (("jax-sorted", True), ("jax-scatter", False))
    ]


def _bcsr(case: Case, matrix: Matrix, x: Array) -> Array:
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    return sparse.BCSR((matrix.values, matrix.sources, matrix.row_start), shape=(len(x), len(x))) @ x


def _bcsr_applies(case: Case, platform: str) -> bool:
    """Its gradient and its other types are the scatter again."""
    return (case.reduce, case.dtype, case.backward) == ("sum", "float32", False)


CONTENDERS = (
    *_both("reduce", _reduce),
    *_both("segment_sum", lambda case, edges, data: edges.reduce(data)),
    *_both("segment_softmax", _softmax),
    *_both("gat", _gat),
    *_both("gatv2", _gatv2, copies=2.4),
    *_both("matmul", lambda case, edges, x, kernel: _reduce(case, edges, x) @ kernel[0]),
    in_jax("jax-sorted", "jax", ("sorted",), _accumulating(_reduce, True), "sorted"),
    in_jax("jax-scatter", "jax", ("raw", "gather_scatter"), _accumulating(_reduce, False), "shuffled"),
    in_jax("bcsr", "bcsr", ("reduce",), _bcsr, "matrix", applies=_bcsr_applies),
)
