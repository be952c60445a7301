"""Each reduction, described once: a state, its identity, and how several states merge into one.

`merge` is written against a `Fold`, so the same lines join the edges of one step, the pieces of a cut row,
and the lanes of a tile.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.routes.base import Extreme, Route

State = tuple[Array, ...]


class Fold(NamedTuple):
    sum: Callable[[Sequence[Array]], Array]
    extreme: Callable[[Sequence[Array], Extreme], Array]  # NaN wins, which Triton's own max does not promise


def elementwise(route: Route) -> Fold:
    def extreme(parts: Sequence[Array], which: Extreme) -> Array:
        return functools.reduce(functools.partial(route.extreme, which=which), parts)

    return Fold(functools.partial(functools.reduce, lax.add), extreme)


def across(axis: int) -> Fold:
    """Folds one axis of a single state."""

    def extreme(parts: Sequence[Array], which: Extreme) -> Array:
        [values] = parts
        best = getattr(values, which)(axis, keepdims=True)
        if values.dtype.kind != "f":
            return best
        return jnp.where((values != values).astype(jnp.int32).max(axis, keepdims=True) > 0, jnp.nan, best)

    return Fold(lambda parts: parts[0].sum(axis, keepdims=True, dtype=parts[0].dtype), extreme)


class Reduction(Protocol):
    def identity(self) -> Sequence[float]:
        """One value for each array of the state."""

    def merge(self, parts: Sequence[State], fold: Fold) -> State: ...


@dataclasses.dataclass(frozen=True)
class Sum:
    """Sums `count` arrays side by side."""

    count: int = 1

    def identity(self) -> Sequence[float]:
        return (0,) * self.count

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        return tuple(fold.sum(terms) for terms in zip(*parts, strict=True))


@dataclasses.dataclass(frozen=True)
class Extremum:
    """The best value and, with `count_ties`, how many terms have it."""

    which: Extreme
    worst: float  # The value that never wins.
    count_ties: bool

    def identity(self) -> Sequence[float]:
        return (self.worst, 0)[: 1 + self.count_ties]

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        best = fold.extreme([part[0] for part in parts], self.which)
        if not self.count_ties:
            return (best,)
        return best, fold.sum([jnp.where(value == best, ties, 0) for value, ties in parts])


@dataclasses.dataclass(frozen=True)
class SoftmaxSum:
    """An online softmax: the top score, the total of the weights `exp(score - top)`, and a weighted sum.

    The weighted sum is there only `with_messages`. It is kept divided by the total, rounded up to a power of
    two. That rounds nothing, and keeps it from overflowing where the mean does not.
    """

    with_messages: bool

    def identity(self) -> Sequence[float]:
        return (-np.inf, 0, 0)[: 2 + self.with_messages]

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        top = fold.extreme([part[0] for part in parts], "max")
        shift = jnp.where(top == -np.inf, 0, top)
        weighted = [(jnp.exp(own - shift), *rest) for own, *rest in parts]
        total = fold.sum([own * weight for weight, own, *_ in weighted])
        if not self.with_messages:
            return top, total
        inverse = _invert_power_of_two(_ceil_power_of_two(total))
        terms = [message * (weight * _ceil_power_of_two(own) * inverse) for weight, own, message in weighted]
        return top, total, fold.sum(terms)

    @staticmethod
    def mean(total: Array, weighted_sum: Array) -> Array:
        """The weighted mean of a state's messages; 0 if it has no weight."""
        return weighted_sum / jnp.where(
            total == 0, 1, total * _invert_power_of_two(_ceil_power_of_two(total))
        )


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, np.dtype(f"i{values.dtype.itemsize}"))


def _ceil_power_of_two(values: Array) -> Array:
    """The least power of two that is not below a positive value, and 0 for 0."""
    fraction = (1 << np.finfo(values.dtype).nmant) - 1
    return lax.bitcast_convert_type((_bits(values) + fraction) & ~fraction, values.dtype)


def _invert_power_of_two(powers: Array) -> Array:
    """Negates the exponent, which takes no division and is finite for 0."""
    one = _bits(jnp.ones_like(powers))
    return lax.bitcast_convert_type(one + one - _bits(powers), powers.dtype)
