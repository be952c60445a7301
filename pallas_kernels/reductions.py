"""Each reduction, described once: a state, its identity, and how several states merge into one.

`merge` is written against a `Fold`, so the same lines join the edges of one step, the pieces of a cut row,
and the lanes of a tile.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = tuple[Array, ...]
Extreme = Literal["max", "min"]


class Fold(NamedTuple):
    sum: Callable[[Sequence[Array]], Array]
    extreme: Callable[[Sequence[Array], Extreme], Array]  # NaN wins, which Triton's own max does not promise


def _is_float(values: Array | np.ndarray) -> bool:
    return bool(jnp.issubdtype(values.dtype, jnp.floating))


def _extreme_of_parts(interpret: bool, parts: Sequence[Array], which: Extreme) -> Array:
    def pick(held: Array, new: Array) -> Array:
        if interpret or not _is_float(new):
            return getattr(lax, which)(held, new)
        if new.dtype != jnp.float32:
            return jnp.where((new > held if which == "max" else new < held) | (new != new), new, held)
        [best] = plt.elementwise_inline_asm(
            f"{which}.NaN.f32 $0, $1, $2;",
            args=[held, new],
            constraints="=f,f,f",
            pack=1,
            result_shape_dtypes=[jax.ShapeDtypeStruct(new.shape, new.dtype)],
        )
        return best

    return functools.reduce(pick, parts)


def _extreme_of_lanes(parts: Sequence[Array], which: Extreme) -> Array:
    [values] = parts
    best = getattr(values, which)(0, keepdims=True)
    if not _is_float(values):
        return best
    return jnp.where((values != values).astype(jnp.int32).max(0, keepdims=True) > 0, jnp.nan, best)


def elementwise(interpret: bool) -> Fold:
    return Fold(functools.partial(functools.reduce, lax.add), functools.partial(_extreme_of_parts, interpret))


def across_lanes() -> Fold:
    return Fold(lambda parts: parts[0].sum(0, keepdims=True, dtype=parts[0].dtype), _extreme_of_lanes)


class Reduction(Protocol):
    def identity(self, dtype: np.dtype) -> Sequence[float]:
        """One value for each array of the state."""

    def merge(self, parts: Sequence[State], fold: Fold) -> State: ...


@dataclasses.dataclass(frozen=True)
class Sum:
    """Of `count` arrays side by side."""

    count: int = 1

    def identity(self, dtype: np.dtype) -> Sequence[float]:
        return (0,) * self.count

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        return tuple(fold.sum(terms) for terms in zip(*parts, strict=True))


@dataclasses.dataclass(frozen=True)
class Extremum:
    """The best value and, with `count_ties`, how many terms have it."""

    which: Extreme
    count_ties: bool

    def identity(self, dtype: np.dtype) -> Sequence[float]:
        lowest, highest = (
            (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        return (lowest if self.which == "max" else highest, 0)[: 1 + self.count_ties]

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        best = fold.extreme([part[0] for part in parts], self.which)
        if not self.count_ties:
            return (best,)
        return best, fold.sum([jnp.where(value == best, ties, 0) for value, ties in parts])


@dataclasses.dataclass(frozen=True)
class SoftmaxSum:
    """An online softmax: the top score, then `count` sums whose terms are weighted by `exp(score - top)`."""

    count: int

    def identity(self, dtype: np.dtype) -> Sequence[float]:
        return -np.inf, *(0,) * self.count

    def merge(self, parts: Sequence[State], fold: Fold) -> State:
        tops, *sums = zip(*parts, strict=True)
        top = fold.extreme(tops, "max")
        shift = jnp.where(top == -np.inf, 0, top)
        factors = [jnp.exp(own - shift) for own in tops]
        return top, *(
            fold.sum([term * factor for term, factor in zip(terms, factors, strict=True)]) for terms in sums
        )
