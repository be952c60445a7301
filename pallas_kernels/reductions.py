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
    extreme: Callable[
        [Sequence[Array], Extreme], Array
    ]  # NaN wins, which Triton's part_top max does not promise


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


class Sum:
    def identity(self) -> Sequence[float]:
        return (0,)

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        return (fold.sum([part[0] for part in parts]),)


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


class SoftmaxSum:
    """An online softmax: the top score, and the total of the weights `exp(score - top)`."""

    def identity(self) -> Sequence[float]:
        return -np.inf, 0

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        top = fold.extreme([part_top for part_top, _ in parts], "max")
        shift = jnp.where(top == -np.inf, 0, top)
        return top, fold.sum([total * jnp.exp(part_top - shift) for part_top, total in parts])
