"""Lists the pairs of close points in a `Grid`, grouped by destination.

An edge's *step* numbers the move from its destination's bin to its source's, so that the reverse edge has the
opposite step. A row ascends by step and then by source, on every back end.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._neighbors.bins import Grid, bucket_of, of_system
from jgs._neighbors.lattice import times
from jgs._neighbors.search import OVERREAD, Run, Search
from jgs._structure import MAX_COUNT

# Where each row starts, its length, and each edge's source, destination and the position of its reverse.
Pairs = tuple[Array, Array, Array, Array, Array]

# The threads that share a point's search on a GPU. On an H200, 16,384 points took 0.23 ms with one and 0.16
# with nine, which is the usual number of columns of bins.
_PARTS = 9


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def list_pairs(
    grid: Grid, problems: Array, max_edges: int, dimensions: int, backend: str
) -> tuple[Array, Array, Array, Pairs]:
    """The shifts, the number of edges up to 2**31 - 1, whether the list is *void*, and the edges.

    It is void if it does not fit or a point has a problem. Its rows are then marked, as after a false
    `sorted=True`. Its edges are loops at point 0, so that NaN also reaches a program that masks the padding.
    """
    has_problem = (problems != 0).any()
    start, degree, count, *per_edge = _PairSearch(max(max_edges, 1), dimensions)((grid, has_problem), backend)
    sources, destinations, shifts, reverse = (each[:max_edges] for each in per_edge)
    if not len(problems):
        sources = destinations = jnp.full_like(sources, -1)
    is_void = has_problem | (count > max_edges) | (count == MAX_COUNT)
    rows = jnp.where(is_void, 0, start), jnp.where(is_void, -1, degree)
    return shifts, count, is_void, (*rows, sources, destinations, reverse)


@dataclasses.dataclass(frozen=True)
class _PairSearch(Search):
    max_edges: int
    dimensions: int

    def shapes(self, operands: tuple[Grid, Array]) -> list[tuple[int, ...]]:
        nodes, edges = (operands[0].labels.shape[-1] - OVERREAD,), (self.max_edges,)
        return [nodes, nodes, (), edges, edges, (*edges, self.dimensions), edges]

    def _rows(self, degree: Array, has_problem: Array) -> tuple[Array, Array, Array]:
        """Where each row starts, the number of edges, and that number or -1 for a void list."""
        stop = jnp.cumsum(degree, -1, jnp.int32)
        has_wrapped = (stop < 0).any(-1)
        count = jnp.where(has_wrapped, MAX_COUNT, stop[..., -1])
        is_void = has_problem | has_wrapped | (count > self.max_edges)
        return stop - degree, count, jnp.where(is_void, -1, count)

    def in_kernels(self, operands: tuple[Grid, Array], run: Run, is_gpu: bool) -> Sequence[Array]:
        grid, has_problem = operands
        (points,), _, _, edges, _, vectors, _ = self.shapes(operands)
        parts, absent = _PARTS if is_gpu else 1, (0,)
        bucket_bits = grid.first.shape[1].bit_length() - 1
        sizes = points + OVERREAD, points, grid.basis.shape[1], bucket_bits, self.max_edges

        def walk(name: str, given: list[Any], shapes: list[Any], aliases: Any = None) -> Sequence[Array]:
            code = "radius.h", "Search", f"Walk<{int(name == 'fill')}, {self.dimensions}, {parts}>"
            return run(f"jgs_radius_{name}", code, points * parts, [*grid, *given], shapes, sizes, aliases, 1)

        # The first walk counts the edges and zeroes the shifts, and the second writes into that buffer.
        degree, zeros, _ = walk("count", [None] * 3, [(points * parts,), vectors, absent])
        start, count, used = self._rows(degree, has_problem)
        shapes = [absent, vectors, (*edges, 2)]
        _, shifts, keys = walk("fill", [start, used, zeros], shapes, {len(grid) + 2: 1})
        start, degree = start[:, ::parts], degree.reshape(-1, points, parts).sum(-1, dtype=jnp.int32)
        given, code = [grid.labels[:, 4], start, degree, used, keys], ("radius.h", "Pairing", "Pair")
        *ends, reverse = run("jgs_radius_pair", code, points, given, [edges] * 3, (points, *edges))
        return start, degree, count, *ends, shifts, reverse

    def in_jax(self, operands: tuple[Grid, Array]) -> Sequence[Array]:
        """Finds one edge of each pair, adds the reverses, and sorts."""
        grid, has_problem = operands
        degree, half = _half_list(grid, (self.max_edges + 1) // 2)
        start, count, used = self._rows(degree, has_problem)
        mirrored = jnp.column_stack([half[:, 2], -half[:, 1], half[:, 0], -half[:, 3:]])
        both = jnp.stack([half, mirrored], 1).reshape(-1, 6)
        positions = lax.iota(jnp.int32, len(both))
        exists = positions < used
        keys = jnp.where(exists, both[:, 0], MAX_COUNT), both[:, 1], both[:, 2]
        *_, ranked = lax.sort((*keys, positions), num_keys=3)
        reverse = jnp.where(exists, positions.at[ranked].set(positions)[ranked ^ 1], positions)
        ends = (jnp.where(exists, both[ranked, end], -(used >= 0).astype(jnp.int32)) for end in (2, 0))
        shifts = jnp.where(exists[:, None], both[ranked, 3 : 3 + self.dimensions], 0)
        return start, degree, count, *(each[: self.max_edges] for each in (*ends, shifts, reverse))


def _half_list(grid: Grid, room: int) -> tuple[Array, Array]:
    """The degrees, and `[room, 6]`: the destination, step, source and shift of one edge of each pair.

    For each step, the candidates of all points are numbered consecutively, and tested N at a time.
    """
    coordinates, labels = grid.coordinates[:, :-OVERREAD].T, grid.labels[:, :-OVERREAD].T
    bins, system, index, wraps = labels[:, :3], labels[:, 3], labels[:, 4], labels[:, 5:]
    num_bins, reach = of_system(grid.num_bins, system), of_system(grid.reach, system)
    width, iota = 2 * reach + 1, lax.iota(jnp.int32, len(system))
    middle = jnp.where(system >= 0, width.prod(-1, dtype=jnp.int32) // 2, -1)
    strides = jnp.column_stack([jnp.ones_like(width[:, 0]), width[:, 0], width[:, 0] * width[:, 1]])

    def take_step(step: Array, found: Any) -> Any:
        image, target = jnp.divmod(bins + (middle + step)[:, None] // strides % width - reach, num_bins)
        bucket = bucket_of(system, target, len(grid.first))
        sizes = jnp.where(step <= middle, grid.last[bucket] - grid.first[bucket], 0)
        stop = jnp.cumsum(sizes, dtype=jnp.int32)
        offset = times(image.astype(coordinates.dtype), of_system(grid.basis, system))
        shift = times(image, of_system(grid.transform, system)) + wraps

        def test(chunk: Array, found: Any) -> Any:
            degree, half, count = found
            candidate = chunk * len(iota) + iota
            point = jnp.minimum(jnp.searchsorted(stop, candidate, "right"), len(iota) - 1)
            other = jnp.minimum(grid.last[bucket[point]] - stop[point] + candidate, len(iota) - 1)
            apart = coordinates[other] - coordinates[point] + offset[point]
            hit = (candidate < stop[-1]) & ((apart * apart).sum(-1) < grid.squared_radius)
            hit &= (bins[other] == target[point]).all(-1) & (system[other] == system[point])
            hit &= (step > 0) | (index[other] > index[point])
            hits, steps = hit.astype(jnp.int32), jnp.full_like(iota, step)
            edges = jnp.column_stack([index[point], steps, index[other], shift[point] - wraps[other]])
            half = half.at[jnp.where(hit, jnp.minimum(count + jnp.cumsum(hits) - 1, room), room)].set(edges)
            degree = degree.at[index[point]].add(hits).at[index[other]].add(hits)
            return degree, half, jnp.minimum(count + hits.sum(dtype=jnp.int32), room)

        return lax.fori_loop(0, -(-stop[-1] // len(iota)), test, found)

    empty = jnp.zeros_like(system), jnp.zeros((room + 1, 6), jnp.int32), jnp.int32(0)
    degree, half, _ = lax.fori_loop(0, middle.max() + 1, take_step, empty)
    return degree, half[:room]
