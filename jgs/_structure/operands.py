"""The operands that primitives and back ends pass to each other.

Every operand lives on the source nodes, the destination nodes or the edges, and has a head axis second.
Node operands are `[nodes, H, D]` and edge weights `[E, H]`: one weight for each edge has H = 1, and one
for each feature has D = 1. Edge operands are always in the caller's edge order.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from jgs._structure import static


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

    @property
    def has_edge_operands(self) -> bool:
        return any(operand is not None for operand in (self.features, self.bias, self.scale))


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
