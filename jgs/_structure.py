"""The arrays that primitives and back ends pass to each other.

Every operand lives on the source nodes, the destination nodes or the edges, and has a head axis second.
Node operands are `[nodes, H, D]` and edge weights `[E, H]`: one weight for each edge has H = 1, and one
for each feature has D = 1. Edge operands are always in the caller's edge order.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

Reduce = Literal["sum", "mean", "max", "min"]

# Nodes and edges are numbered in int32.
MAX_COUNT = 2**31 - 1


def static(**options: Any) -> Any:
    """Marks a dataclass field as part of the pytree's structure rather than a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


class Schedule(NamedTuple):
    """An ordering's rows as runs of bounded length, for the GPU. `pallas_kernels.runs` gives the meanings."""

    first: Array
    count: Array  # type: ignore[assignment]
    target: Array
    slot_row: Array | None
    cut_slot: Array | None
    pieces: Array | None


class Ordering(NamedTuple):
    """The edges grouped by one of their ends, the row, in a stable order. All arrays are int32.

    Row `r` owns the positions `start[r] <= k < stop[r]`. `start` never decreases and rows do not overlap,
    but positions between rows may belong to none. `stop[r] < start[r]` marks a false `sorted=True`: such a
    row's floating-point results are NaN.
    """

    start: Array  # [rows]
    stop: Array  # [rows]
    row: Array  # [E] the row that owns each position; out of range where none does
    # [E] the edge's other end. Out of range means that the edge is padding, even inside a row.
    # None where edges have one end only, as segment ids do.
    column: Array | None
    edge: Array | None  # [E] each position's place in the caller's order; None where that is the same
    schedule: Schedule | None = None  # sorted by length, which only `prepare` pays for


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edges:
    """An edge list with its orderings, if it has any. Without them, back ends scatter atomically."""

    senders: Array | None  # [E] int32, -1 for padding; None for segment ids
    receivers: Array  # [E] int32, -1 for padding
    in_degree: Array  # [destinations] int32, -1 after a false `sorted=True`
    out_degree: Array | None
    by_destination: Ordering | None
    by_source: Ordering | None
    num_sources: int = static()
    num_destinations: int = static()
    # Whether the orderings are already paid for. If not, they are computed only when a kernel reads them,
    # so a kernel that can do without should.
    prepared: bool = static()
    promised: bool = static(default=False)  # whether an ordering rests on `sorted=True`
    # The mesh axes over which other devices hold more edges of this graph. The arrays above ignore those.
    split_over: tuple[Any, ...] = static(default=())

    @property
    def num_edges(self) -> int:
        return self.receivers.shape[-1]

    @property
    def exists(self) -> Array:
        """`[E]`, False for padding."""
        return self.receivers >= 0

    @property
    def T(self) -> Edges:
        assert self.senders is not None and self.out_degree is not None
        return Edges(
            senders=self.receivers,
            receivers=self.senders,
            in_degree=self.out_degree,
            out_degree=self.in_degree,
            by_destination=self.by_source,
            by_source=self.by_destination,
            num_sources=self.num_destinations,
            num_destinations=self.num_sources,
            prepared=self.prepared,
            promised=self.promised,
            split_over=self.split_over,
        )

    @property
    def ascends(self) -> bool:
        """Whether `walk` goes by ascending destination, which it does if that costs no sort."""
        return self.by_destination is not None and (self.prepared or self.by_destination.edge is None)

    def walk(self) -> tuple[Array | None, Array, Array | None]:
        """Sources, destinations and caller's places in the cheapest order for a kernel with no rows.

        An edge is padding if either end is out of range. Places are None where nothing is reordered.
        """
        if self.by_destination is not None and self.ascends:
            return self.by_destination.column, self.by_destination.row, self.by_destination.edge
        return self.senders, self.receivers, None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Winners:
    """Limits a sum to the terms that won a max or a min, which gives the derivatives of both.

    The term of edge `e`, head `h` and feature `d` counts where `x[source, h, d] * weight[e, h]`, computed
    in the accumulator's type, equals `best[destination, h, d]`. The others are left out, not multiplied
    by zero. With `flipped`, `x` is read at the destination and `best` at the source.
    """

    x: Array | None
    weight: Array | None
    best: Array
    flipped: bool = static(default=False)

    @property
    def T(self) -> Winners:
        return dataclasses.replace(self, flipped=not self.flipped)


class AttentionInputs(NamedTuple):
    """The operands of attention, or their gradients. Each has rank 3, `[place, H, D or 1]`.

    ========  ===============================================================  ===================
    score     before `bias`                                                    message
    ========  ===============================================================  ===================
    gat       leaky_relu(key + query + features), each of width 1              value
    gatv2     sum(att * leaky_relu(key + query + features))                    key
    dot       constant * sum(query * (key + features))                         value + features
    ========  ===============================================================  ===================

    The result is the sum over a destination's edges of `softmax(score + bias) * scale * message`.
    """

    key: Array  # [sources, H, D or 1]
    value: Array | None  # [sources, H, D]; None for gatv2
    query: Array  # [destinations, H, D or 1]
    att: Array | None  # [1, H, D], for gatv2
    features: Array | None  # [E, H, D or 1]
    bias: Array | None  # [E, H, 1]
    scale: Array | None  # [E, H, 1]

    @property
    def messages(self) -> Array:
        """The source operand that is summed, which has the result's H and D."""
        return self.key if self.value is None else self.value


class LogSumExp(NamedTuple):
    """Of a destination's scores, `[destinations, H, 1]`, in two terms: their sum could round `rest` away."""

    top: Array  # the largest score; +inf where there is none above -inf, so that probabilities are 0
    rest: Array


@dataclasses.dataclass(frozen=True)
class Score:
    """Which row of the table in `AttentionInputs` applies, and its one constant."""

    kind: Literal["gat", "gatv2", "dot"]
    constant: float  # the LeakyReLU's negative slope, or the dot product's scale
    width_over: tuple[Any, ...] = ()  # the mesh axes that D is split over, and scores summed over

    def __call__(self, at_edge: AttentionInputs) -> tuple[Array, Array]:
        """Scores `[..., H, 1]` and messages `[..., H, D]` from operands that are gathered to the edges."""
        key, value, query, att, features, bias, _ = at_edge
        shifted = key if features is None else key + features
        if self.kind == "dot":
            assert value is not None
            score = (query * shifted).sum(-1, keepdims=True) * self.constant
            message = value if features is None else value + features
        else:
            mixed = shifted + query
            score = jax.numpy.where(mixed > 0, mixed, mixed * self.constant)
            if att is not None:
                score = (att * score).sum(-1, keepdims=True)
            message = key if value is None else value
        if self.width_over:
            score = jax.lax.psum(score, self.width_over)
        return (score if bias is None else score + bias), message
