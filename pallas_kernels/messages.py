"""The message of an edge, `x[source] * weight[edge]`, and the test of whether it won a max or a min.

The derivatives of a max or a min count only the edges that won. A kernel that takes `winners` gets None, or
jgs's record of that name: `x`, `weight` and `best` as `[rows, H, D or 1]` arrays, and the flag `flipped`.
"""

import functools
import operator
from typing import Any

import numpy as np
from jax import Array

from pallas_kernels.tile import Index, Tile


def product(dtype: np.dtype, *factors: Array | None) -> Array:
    """Multiplies the factors that are not None."""
    return functools.reduce(operator.mul, (factor.astype(dtype) for factor in factors if factor is not None))


def has_won(dtype: np.dtype, x: Array | None, weight: Array | None, best: Array) -> Array:
    return product(dtype, x, weight) == best.astype(dtype)


def load_rivals(tile: Tile, winners: Any, source: Index, row: Index) -> tuple[Array | None, Array]:
    """The tiles of `x` and of `best` for some edges."""
    x_at, best_at = (row, source) if winners.flipped else (source, row)
    return tile.load(winners.x, x_at), tile.load(winners.best, best_at)
