"""Triton kernels that exist only to be compared with jgs's. They sum float32, and have no gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from bench.operations import Sorted
from pallas_kernels.routes import triton_call
from pallas_kernels.routes.base import Launch
from pallas_kernels.tiling import CACHE_LINE, WARP, WIDEST_LOAD, Tiling, tiling

_AHEAD = 4  # edges whose loads are issued before the first is used, as in jgs's kernels
_CHUNK = 32  # consecutive edges that one lane of `edge_chunks` sums


def _over_slabs(
    kernel: Any, programs: int, tile: Tiling, *inputs: Array, start: Array | None = None, **constants: Any
) -> Array:
    """Launches `programs` for each slab. The result is shaped like the last input."""
    x = inputs[-1]
    grid = programs, triton.cdiv(x.shape[1], tile.width)
    result: Any = (
        {"outputs": [jax.ShapeDtypeStruct(x.shape, x.dtype)]} if start is None else {"updated": [start]}
    )
    launch = Launch(kernel.__name__, grid, tile.warps, inputs, **result)
    constants |= {"WIDTH": x.shape[1], "LANES": tile.lanes, "SLAB": tile.width, "AHEAD": _AHEAD}
    return triton_call.call(kernel, launch, **constants)[0]


def _tiling(x: Array, warps: int, slab_bytes: int) -> Tiling:
    return tiling(1, x.shape[1], x.dtype.itemsize, slab_bytes=slab_bytes, warps=warps, unroll=_AHEAD)


def csr_row(edges: Sorted, x: Array) -> Array:
    """One row to a program of one warp, whose lanes take turns along the row."""
    tile = _tiling(x, 1, WARP * WIDEST_LOAD)
    return _over_slabs(bench_csr_row, len(x), tile, edges.row_start, edges.sources, x)


def csr_rows(edges: Sorted, x: Array) -> Array:
    """A row to each lane, with no balancing: a program runs as long as its longest row."""
    tile = _tiling(x, 4, CACHE_LINE)
    programs = triton.cdiv(len(x), tile.lanes)
    return _over_slabs(bench_csr_rows, programs, tile, edges.row_start, edges.sources, x, num_rows=len(x))


def edge_chunks(edges: Sorted, x: Array) -> Array:
    """A chunk of sorted edges to each lane, with no row pointers. Only its first and last row are atomic."""
    count, tile = len(edges.sources), _tiling(x, 4, CACHE_LINE)
    programs, inputs = triton.cdiv(count, _CHUNK * tile.lanes), (edges.sources, edges.destinations, x)
    return _over_slabs(
        bench_edge_chunks, programs, tile, *inputs, start=jnp.zeros_like(x), num_edges=count, CHUNK=_CHUNK
    )


@triton.jit
def _rows(
    array: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, SLAB: tl.constexpr
) -> tl.tuple:
    """Pointers to this program's slab of `rows`, which is `[lanes]`, and their mask."""
    features = (tl.program_id(1) * SLAB + tl.arange(0, SLAB))[None, :]
    return array + rows[:, None].to(tl.int64) * WIDTH + features, live[:, None] & (features < WIDTH)


@triton.jit
def _gather(
    x: tl.tensor,
    sources: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    SLAB: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _rows(x, tl.load(sources + edge, live, 0), live, WIDTH, SLAB)
    return tl.load(pointers, mask, 0)


@triton.jit
def bench_csr_row(
    row_start: tl.tensor,
    sources: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first, stop = tl.load(row_start + row), tl.load(row_start + row + 1)
    total = tl.zeros((LANES, SLAB), tl.float32)
    while first < stop:
        for step in tl.static_range(AHEAD):
            edge = first + step * LANES + tl.arange(0, LANES)
            total += _gather(x, sources, edge, edge < stop, WIDTH, SLAB)
        first += AHEAD * LANES
    pointers, mask = _rows(out, tl.full((1,), row, tl.int32), tl.full((1,), True, tl.int1), WIDTH, SLAB)
    tl.store(pointers, tl.sum(total, 0, keep_dims=True), mask)


@triton.jit
def bench_csr_rows(
    row_start: tl.tensor,
    sources: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    num_rows: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    row = tl.program_id(0) * LANES + tl.arange(0, LANES)
    first, stop = tl.load(row_start + row, row < num_rows, 0), tl.load(row_start + row + 1, row < num_rows, 0)
    longest = tl.max(stop - first)
    done = 0
    total = tl.zeros((LANES, SLAB), tl.float32)
    while done < longest:
        for step in tl.static_range(AHEAD):
            edge = first + done + step
            total += _gather(x, sources, edge, edge < stop, WIDTH, SLAB)
        done += AHEAD
    pointers, mask = _rows(out, row, row < num_rows, WIDTH, SLAB)
    tl.store(pointers, total, mask)


@triton.jit
def bench_edge_chunks(
    sources: tl.tensor,
    destinations: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    num_edges: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    SLAB: tl.constexpr,
    AHEAD: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    first = (tl.program_id(0) * LANES + tl.arange(0, LANES)) * CHUNK
    first_row = tl.load(destinations + first, first < num_edges, -1)
    row = first_row
    total = tl.zeros((LANES, SLAB), tl.float32)
    for offset in range(0, CHUNK, AHEAD):
        fetched: tl.tuple = ()
        for step in tl.static_range(AHEAD):
            edge = first + offset + step
            live = edge < num_edges
            pair = tl.load(destinations + edge, live, -1), _gather(x, sources, edge, live, WIDTH, SLAB)
            fetched = fetched + (pair,)  # noqa: RUF005 (Triton has no unpacking)
        for step in tl.static_range(AHEAD):
            next_row, term = fetched[step]
            ends = next_row != row
            pointers, mask = _rows(out, row, ends & (row >= 0), WIDTH, SLAB)
            tl.atomic_add(pointers, total, mask & (row == first_row)[:, None], sem="relaxed")
            tl.store(pointers, total, mask & (row != first_row)[:, None])
            total = tl.where(ends[:, None], 0, total) + term
            row = next_row
    last_pointers, last_mask = _rows(out, row, row >= 0, WIDTH, SLAB)
    tl.atomic_add(last_pointers, total, last_mask, sem="relaxed")
