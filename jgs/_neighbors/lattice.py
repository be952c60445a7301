"""Finds a nearly orthogonal basis of a cell's lattice, in which a search visits few periodic images.

Everything is `[cells, 3, 3]`, with a vector in each row.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._sharding.mesh import vary_alike

# A vector is added if its ideal multiple exceeds this. At 0.5, a hexagonal cell would go back and forth.
_WORTH_A_STEP = 0.55
# Any cell that is not singular in float64 takes far fewer steps.
_MOST_STEPS = 200


def times(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix` for `[..., D]` and `[..., D, D]`, at full precision on every device."""
    first, *rest = (rows[..., axis, None] * matrix[..., axis, :] for axis in range(rows.shape[-1]))
    return sum(rest, first)


def reduce(cell: Array, periodic: Array) -> tuple[Array, Array, Array, Array]:
    """Seysen's reduction: adds multiples of one vector to another while that shortens basis and dual.

    Returns the basis, its dual, the integer `transform` from cell to basis, and which cells are singular.
    """
    # Of the three ways to give the open axes unit vectors, this takes the one with the largest volume.
    units = np.stack([np.roll(np.eye(3, dtype=cell.dtype), turn, 1) for turn in range(3)])
    options = jnp.where(periodic[:, None, :, None], cell[:, None], units)
    best = jnp.abs(_determinant(options)).argmax(1)
    cell = jnp.where(periodic[..., None], cell, jnp.asarray(units)[best])
    rounding = 4 * jnp.finfo(cell.dtype).eps * _determinant(jnp.abs(cell), sign=1)
    is_singular = ~(jnp.abs(_determinant(cell)) > rounding)
    cell = jnp.where(is_singular[:, None, None], units[0], cell)  # as in the padding of a batch
    may_add = periodic[:, None] & periodic[..., None] & ~np.eye(3, dtype=bool)[None]

    def steps(transform: Array) -> tuple[Array, Array]:
        """The best multiple of vector j to add to vector i, and what that gains."""
        basis = times(transform, cell[:, None])
        gram, dual_gram = (times(each, each.mT[:, None]) for each in (basis, _dual(basis)))
        squares = jnp.diagonal(gram, 0, 1, 2)[:, None]
        dual_squares = jnp.diagonal(dual_gram, 0, 1, 2)[..., None]
        ideal = (dual_gram / dual_squares - gram / squares) / 2
        multiple = jnp.where(may_add & (jnp.abs(ideal) > _WORTH_A_STEP), jnp.round(ideal), 0)
        return multiple, squares * dual_squares * multiple * (2 * ideal - multiple)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        multiple, gain = steps(state[0])
        chosen = gain.reshape(-1, 9).argmax(1)[:, None, None] == np.arange(9).reshape(1, 3, 3)
        return state[0] + times(jnp.where(chosen, multiple, 0), state[0][:, None]), state[1] + 1

    start = vary_alike([jnp.broadcast_to(units[0], cell.shape), jnp.int32(0), cell])
    transform, _ = lax.while_loop(
        lambda state: (steps(state[0])[0] != 0).any() & (state[1] < _MOST_STEPS), step, (start[0], start[1])
    )
    basis = times(transform, cell[:, None])
    return basis, _dual(basis), transform, is_singular


def _cofactors(matrix: Array, sign: int = -1) -> Array:
    def rolled(down: int, across: int) -> Array:
        return jnp.roll(matrix, (-down, -across), (-2, -1))

    return rolled(1, 1) * rolled(2, 2) + sign * rolled(1, 2) * rolled(2, 1)


def _determinant(matrix: Array, sign: int = -1) -> Array:
    return (matrix * _cofactors(matrix, sign))[..., 0, :].sum(-1)


def _dual(basis: Array) -> Array:
    return _cofactors(basis) / _determinant(basis)[..., None, None]
