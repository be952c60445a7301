"""The softmax over each row's edges, and its derivative, on the runs of `pallas_kernels.rows`.

Both reduce a row, and then combine each edge with its row's result. Both are bound by memory, so the aim is
to read each edge from memory once. There are three launches.

1. A lane walks its run, loading several consecutive edges at a time. If the run is a whole row, the lane
   walks it again, now from the cache, and stores the edges' results. A piece only leaves its carry.
2. The merge launch joins the carries of each cut row.
3. The last launch goes through the edges in the caller's order. It finishes those of the rows that are still
   *open*, writes zeros for padding, and reads no operand of any other edge.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import Reduction, SoftmaxSum, State, Sum, across, elementwise
from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.rows import count_steps, end_runs, ends_at, merge_rows, read_runs
from pallas_kernels.tile import Index, Tile, full, launch, per_lane, when
from pallas_kernels.tiling import SECTOR, RowTiling, Tiling, divide_up


class Normalization(NamedTuple):
    name: str
    reduction: Reduction
    absent: float  # What is loaded in place of an operand where there is no edge.
    term: Callable[..., State]  # It takes an edge's operands.
    summarize: Callable[..., State]  # It takes a row's state, and returns as many arrays.
    result: Callable[..., Array]  # It takes an edge's operands, and then its row's summary.


SOFTMAX = Normalization(
    "jgs_softmax",
    SoftmaxSum(),
    -np.inf,
    lambda score: (score, jnp.ones_like(score)),
    lambda top, total: (jnp.where(top == -np.inf, 0, top), 1 / jnp.where(total == 0, 1, total)),
    lambda score, shift, scale: jnp.exp(score - shift) * scale,
)
DERIVATIVE = Normalization(
    "jgs_softmax_derivative",
    Sum(),
    0,
    lambda weight, tangent: (weight * tangent,),
    lambda mean: (mean,),
    lambda weight, tangent, mean: weight * (tangent - mean),
)


class _Rows(NamedTuple):
    is_open: Any  # `[rows]` int32.
    summaries: Any  # Each is `[rows, 1, H]`, and is written only for the open rows.


def normalize(
    how: Normalization,
    csr: Csr,
    destinations: Any,
    operands: Sequence[Array],
    *,
    tiling: RowTiling,
    by_edge: Tiling,
    route: Route,
) -> Array:
    """The operands and the result are `[E, 1, H]`. `destinations` is in their order, with -1 for padding."""
    shape, dtype, parts = operands[0].shape[1:], operands[0].dtype, len(how.reduction.identity())
    options: dict[str, Any] = {"shape": shape, "route": route}

    def arrays(length: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((length, *shape), dtype)] * parts

    def leave_open(tile: Tile, inputs: Any, rows: _Rows, row: Index, state: State) -> None:
        _store_rows(tile, rows, row, row.live, how.summarize(*state))

    out, rows, carries = launch(
        how.name,
        lambda tile, inputs, outputs: _walk(how, tile, *inputs, *outputs),
        (csr, operands),
        (
            jax.ShapeDtypeStruct(operands[0].shape, dtype),
            _Rows(jax.ShapeDtypeStruct((csr.num_rows,), jnp.int32), arrays(csr.num_rows)),
            arrays(csr.num_slots),
        ),
        programs=divide_up(len(csr.schedule.first), tiling.walk.lanes),
        tiling=tiling.walk,
        **options,
    )
    rows = merge_rows(
        how.name, csr, (), rows, carries, how.reduction, leave_open, tiling=tiling.merge, **options
    )
    return launch(
        f"{how.name}_open",
        lambda tile, inputs, out: _finish_open_rows(how, tile, *inputs, out=out),
        (destinations, operands, rows),
        out,
        programs=divide_up(csr.num_edges, by_edge.lanes),
        tiling=by_edge,
        **options,
    )


def _walk(
    how: Normalization,
    tile: Tile,
    csr: Csr,
    operands: Sequence[Ref],
    out: Ref,
    rows: _Rows,
    carries: Sequence[Ref],
) -> None:
    """The tile's middle axis holds consecutive edges."""
    runs, together = read_runs(tile, csr), tile.tiling.heads
    stride = together * tile.unroll

    def load(number: Array, count: Array) -> list[tuple[Index, list[Array]]]:
        found = []
        for offset in range(0, stride, together):
            within = number * stride + offset + lax.iota(jnp.int32, together)[None, :]
            position = Index(runs.first[:, None] + within, within < count[:, None])
            _, edge = ends_at(csr, position)
            if csr.edge is None and csr.source is not None:
                # This way the loads need not wait for the source, which says whether the edge is padding.
                loaded = [tile.load(ref, position) for ref in operands]
                found.append((edge, [jnp.where(per_lane(edge.live), each, how.absent) for each in loaded]))
            else:
                found.append((edge, [tile.load(ref, edge, other=how.absent) for ref in operands]))
        return found

    def add(number: Array, state: State) -> State:
        terms = [how.term(*values) for _, values in load(number, runs.length)]
        return how.reduction.merge([state, *terms], elementwise(tile.route))

    shape = tile.tiling.lanes, together, tile.shape_of(out)[2]
    state = tuple(full(shape, none, out.dtype) for none in how.reduction.identity())
    state = lax.fori_loop(jnp.int32(0), count_steps(runs.length.max(), stride), add, state)
    if together > 1:
        state = how.reduction.merge([state], across(1))
    state = end_runs(tile, csr, runs, carries, state)

    # Stores that are scattered are slow if they fill only a part of a sector.
    finishes = csr.edge is None or out.shape[2] * out.dtype.itemsize >= SECTOR
    summary, is_open = how.summarize(*state), runs.is_void if finishes else runs.whole.live
    _store_rows(tile, rows, runs.whole, is_open, summary)
    count = jnp.where(runs.whole.live, runs.length, 0)

    def finish(number: Array, _: None) -> None:
        for edge, values in load(number, count):
            tile.store(out, edge, how.result(*values, *summary), reread=True)

    if finishes:
        lax.fori_loop(jnp.int32(0), count_steps(count.max(), stride), finish, None)


def _store_rows(tile: Tile, rows: _Rows, row: Index, is_open: Array, summary: State) -> None:
    row.write(rows.is_open, is_open)
    for ref, part in zip(rows.summaries, summary, strict=True):
        tile.store(ref, row.where(is_open), part, reread=True)


def _finish_open_rows(
    how: Normalization, tile: Tile, destinations: Ref, operands: Sequence[Ref], rows: _Rows, *, out: Ref
) -> None:
    edge = tile.assigned(out.shape[0])
    row = edge.follow(destinations, rows.is_open.shape[0])
    is_open = row.read(rows.is_open) != 0
    unwritten = edge.where(is_open | ~row.live)

    def finish() -> None:
        values = [tile.load(ref, edge.where(is_open)) for ref in operands]
        summary = [tile.load(ref, row.where(is_open)) for ref in rows.summaries]
        result = jnp.where(per_lane(is_open), how.result(*values, *summary), 0)
        tile.store(out, unwritten, result, reread=True)

    when(unwritten.live.astype(jnp.int32).max() > 0, finish)
