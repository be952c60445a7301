"""The message of an edge, `x[node] * weight[edge]`, and the test of whether it won a max or a min."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Winners(NamedTuple):
    """Keeps a term only where `x * weight == best`. All are `[rows, H, D]`, or broadcast to it.

    `x` is read at the edge's column and `best` at its row, or the other way round if the kernel is told so.
    """

    x: Any = None
    weight: Any = None
    best: Any = None


def product(dtype: np.dtype, *factors: Array | None) -> Array:
    """Of the factors that are there."""
    return functools.reduce(operator.mul, (factor.astype(dtype) for factor in factors if factor is not None))


def keep_winners(term: Array, loaded: Winners) -> Array:
    if loaded.best is None:
        return term
    return jnp.where(product(term.dtype, loaded.x, loaded.weight) == loaded.best.astype(term.dtype), term, 0)
