"""Multiplies each edge's row by the matrix of its kind, with batched products of XLA's.

The edges are sorted by kind and cut into *tiles* of equal length, each of one kind. With tiles of 2:

    kinds  [1, 0, 1, -1, 1]      tiles  [1, -] [0, 2] [4, -]      their kinds  0, 1, 1

Only a kind's last tile has gaps, so the shapes bound the number of tiles, and the kinds may be traced. A
loop takes a few tiles at a time: it gathers their rows and one matrix for each, and multiplies them. The
matrices' gradient is a product for each tile too, and each kind's are added up in a fixed order.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends.base import Backend
from jgs._compiler.message import ENDS, Place
from jgs._structure import Edges, is_symbolic, nan_where
from jgs._structure.dtypes import accumulator

# With few kinds, this bound keeps a tile far smaller than a round.
_LONGEST_TILE = 1024
# One round of the loop gathers and makes about this many elements. On a GPU, a layer of FB15k-237's size
# took twice as long with an eighth of it.
_CPU_ROUND, _GPU_ROUND = 1 << 21, 1 << 27


class Factors(NamedTuple):
    """Those of `sum(x[e] * matrices[kinds[e]] * y[e] * scale[e])`, over all edges and features."""

    x: Any
    matrices: Any
    y: Any
    scale: Any


class Form(NamedTuple):
    """The derivative of that sum in the factor `result`. The one in `y` is `scale * (x @ matrices[kind])`."""

    result: str
    shape: tuple[int, ...]
    dtype: np.dtype
    labels: Factors  # As for `einsum`, a number from 2 up for each axis after the first.
    precision: Any
    places: tuple[Place, Place] = ("edge", "edge")  # Where `x` and `y` have their rows.


class _Tiles(NamedTuple):
    kind: Array  # `[tiles]`, and -1 for a tile without edges.
    edges: Array  # `[tiles, length]`, and negative for a gap.


def multiply(
    backend: Backend, edges: Edges | None, kinds: Array, inside: Array | None, factors: Factors, form: Form
) -> Array:
    """`kinds` is -1 for padding. An edge that is not `inside` adds nothing to the matrices' gradient."""
    shapes = Factors(*(getattr(each, "shape", ()) for each in factors))._replace(**{form.result: form.shape})
    places = {"x": form.places[0], "y": form.places[1], "scale": "edge"}
    labels = {name: [0, *[1] * (name in places), *axes] for name, axes in form.labels._asdict().items()}
    wide, is_sum = accumulator(form.dtype), places.get(form.result) != "edge"
    # A GPU's scatter adds in a new order on each run. A sorted sum passes over the result in each round.
    sorts = is_sum and backend.target in ("cuda", "host")
    at_once = _CPU_ROUND if backend.target == "cpu" else max(_GPU_ROUND, sorts and 2 * math.prod(form.shape))

    def ids_of(name: str, tiles: _Tiles) -> Array:
        if edges is None or places.get(name) not in ENDS:
            return tiles.kind if name == "matrices" else tiles.edges
        end = edges.T if places[name] == "source" else edges
        return jnp.where(tiles.edges >= 0, _take(end.destinations, tiles.edges), -1)

    def product(tiles: _Tiles) -> Array:
        def rows(name: str) -> Array:
            return _take(getattr(factors, name), ids_of(name, tiles))

        def scaled(array: Array) -> Array:
            return array if factors.scale is None else array * _like(rows("scale"), array).astype(array.dtype)

        def einsum(result: str, given: dict[str, Array]) -> Array:
            pairs = [each for name, array in given.items() for each in (array, labels[name])]
            return jnp.einsum(*pairs, labels[result], precision=form.precision, preferred_element_type=wide)

        if form.result == "matrices":
            counts = (tiles.edges >= 0) & (inside is None or _take(inside, tiles.edges))
            x, y = (jnp.where(_like(counts, each), each, 0) for each in (rows("x"), scaled(rows("y"))))
            return einsum("matrices", {"x": x, "y": y})
        given, made = ("y", "x") if form.result == "x" else ("x", "y")
        found = einsum(made, {name: rows(name) for name in (given, "matrices")})
        if form.result == "scale":
            return (found * rows("y").astype(wide)).sum(range(2, found.ndim))
        return scaled(found)

    def add(total: Array, tiles: _Tiles) -> tuple[Array, None]:
        ids = ids_of(form.result, tiles).ravel()
        terms = product(tiles).reshape(ids.shape[0], -1).astype(total.dtype)
        if sorts:
            return total + backend.sum_by_ids(terms, ids, total.shape[0]), None
        change = total.at[ids].add if is_sum else total.at[ids].set
        return change(terms, mode="drop", wrap_negative_indices=False, unique_indices=not is_sum), None

    start = jnp.zeros((form.shape[0], math.prod(form.shape[1:])), wide if is_sum else form.dtype)
    total, _ = lax.scan(add, start, _tiles(backend, kinds, shapes, at_once))
    if edges and edges.promised:
        total *= nan_where((edges.in_degree < 0).any(), total.dtype)
    return total.reshape(form.shape).astype(form.dtype)


def _tiles(backend: Backend, kinds: Array, shapes: Factors, at_once: int) -> _Tiles:
    """They have a leading axis for the rounds, each of which takes about `at_once` elements."""
    [num_edges], num_kinds = kinds.shape, shapes.matrices[0]
    row, matrix = math.prod(shapes.x[1:]) + math.prod(shapes.y[1:]), math.prod(shapes.matrices[1:])
    if is_symbolic(num_edges, num_kinds, row, matrix):
        length, rounds, count = 128, 1, num_edges // 128 + num_kinds
    else:
        # Short tiles copy many matrices, and long ones have many gaps. This length makes the two equal.
        best = math.sqrt(num_edges * matrix / (num_kinds * row))
        length = min(1 << max(round(math.log2(best)), 0), _LONGEST_TILE, num_edges)
        count = (num_edges + min(num_kinds, num_edges) * (length - 1)) // length
        rounds = min(-(-count * (length * row + matrix) // at_once), count)
        count = -(-count // rounds) * rounds
    start, stop, _, _, edge, *_ = backend.order(kinds, None, num_kinds)
    assert edge is not None
    needed = (stop - start + length - 1) // length
    after = jnp.cumsum(needed, dtype=np.int32)
    _, kind = backend.row_bounds(after, count)  # How many kinds end before each tile.
    first = _take(start - (after - needed) * length, kind) + lax.iota(np.int32, count) * length
    positions = first[:, None] + lax.iota(np.int32, length)[None]
    exists = (positions < _take(stop, kind)[:, None]) & (kind < num_kinds)[:, None]
    gaps = ~lax.iota(np.int32, count * length).reshape(count, length)  # A scatter wants them all different.
    tiles = jnp.where(exists, _take(edge, positions), gaps)
    return _Tiles(
        jnp.where(kind < num_kinds, kind, -1).reshape(rounds, -1), tiles.reshape(rounds, -1, length)
    )


def _take(array: Array, ids: Array) -> Array:
    """It gathers flat rows, since XLA may copy an array of more axes into another layout."""
    rows = array.reshape(array.shape[0], -1).at[ids].get(mode="clip", wrap_negative_indices=False)
    return rows.reshape(*ids.shape, *array.shape[1:])


def _like(numbers: Array, array: Array) -> Array:
    return lax.expand_dims(numbers, range(numbers.ndim, array.ndim))
