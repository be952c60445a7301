"""The deterministic, load-balanced reduction of each row's edges, on which `spmm` and `softmax` run.

Degrees vary too much for one row to be one unit of work. So the graph's schedule cuts the rows into *runs* of
bounded length: a short row is one run, and a long one is several, its *pieces*. There are two launches.

In the *walk* launch each lane of a tile reads the edges of one run. The lanes advance together, so runs of
equal length should stand together, and the loads of several edges are in flight at once. A lane with a whole
row stores its result. A lane with a piece stores its partial result, the *carry*, in that piece's *slot* of a
scratch array. Each kernel has a walk of its own, built from the functions here.

In the *merge* launch each lane joins the carries of one cut row. A row of very many pieces is a *hub*. A tile
holds at most one hub, and all its lanes join that together.

Every result is stored once, with no atomics and no zero fill, and the order of operations depends only on
the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import Reduction, State, across, elementwise
from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.tile import Index, Tile, full, launch, per_lane, when
from pallas_kernels.tiling import Tiling, divide_up

# It stores finished rows, given the tile, the refs of the inputs and outputs, the rows and their state.
Finish = Callable[[Tile, Any, Any, Index, State], None]


def merge_rows(
    name: str,
    csr: Csr,
    inputs: Any,
    outputs: Any,
    carries: Sequence[Array],
    reduction: Reduction,
    finish: Finish,
    *,
    shape: tuple[int, int],
    tiling: Tiling,
    route: Route,
) -> Any:
    """The second launch, which fills in the outputs of the rows that were cut."""
    if csr.schedule.slot_row is None:
        return outputs
    return launch(
        f"{name}_merge",
        lambda tile, refs, results: _merge(reduction, finish, tile, *refs, outputs=results),
        (csr, inputs, carries),
        outputs,
        programs=divide_up(len(csr.schedule.pieces), tiling.lanes),
        shape=shape,
        tiling=tiling,
        route=route,
    )


class Runs(NamedTuple):
    """The run of each lane."""

    first: Array
    length: Array
    whole: Index  # The row. It is live only where the run is all of it.
    slot: Index | None  # It is live where the run is a piece, and None if no row can be cut.
    is_void: Array  # Whether a false `sorted=True` has made the row NaN.


def read_runs(tile: Tile, csr: Csr) -> Runs:
    run = tile.assigned(csr.schedule.first.shape[0])
    target, given_count = run.read(csr.schedule.target), run.read(csr.schedule.count)
    # These are clamped, so that no run can lead outside the edge list.
    first = jnp.clip(run.read(csr.schedule.first), 0, csr.num_edges)
    count = jnp.minimum(given_count, csr.num_edges - first)
    whole, slot = Index(target, run.live).within(csr.num_rows), None
    if csr.schedule.slot_row is not None:
        slot = Index(-2 - target, run.live).within(csr.schedule.slot_row.shape[0])
    return Runs(first, count, whole, slot, given_count < 0)


def end_runs(tile: Tile, csr: Csr, runs: Runs, carries: Sequence[Ref], state: State) -> State:
    """Sets the state of void rows to NaN, and stores that of each piece as its carry."""
    if csr.promised:
        state = tuple(
            jnp.where(per_lane(runs.is_void), jnp.nan, part) if part.dtype.kind == "f" else part
            for part in state
        )
    if runs.slot is not None:
        for carry, part in zip(carries, state, strict=True):
            tile.store(carry, runs.slot, part, reread=True)
    return state


def _merge(
    reduction: Reduction,
    finish: Finish,
    tile: Tile,
    csr: Csr,
    inputs: Any,
    carries: Sequence[Ref],
    *,
    outputs: Any,
) -> None:
    lanes, num_slots = tile.tiling.lanes, csr.schedule.slot_row.shape[0]
    cut = tile.assigned(csr.schedule.pieces.shape[0])
    slot = cut.follow(csr.schedule.cut_slot, num_slots)
    count = jnp.where(slot.live, jnp.minimum(cut.read(csr.schedule.pieces), num_slots - slot.at), 0)
    row = slot.where(count > 0).follow(csr.schedule.slot_row, csr.num_rows)
    is_hub, most = count > csr.schedule.HUB_PIECES, count.max()
    unroll, empty = tile.unroll, empty_state(reduction, tile, carries)

    def join(first: Array, stride: int, count: Array, longest: Array) -> State:
        # A step merges what the step before loaded. Otherwise the assembler saves registers by using each
        # load before it issues the next, and these few programs have no others to hide their latency.
        def step(number: Array, held: list[State]) -> list[State]:
            offsets = [number * unroll + offset for offset in range(unroll)]
            slots = [Index(first + offset * stride, offset < count) for offset in offsets]
            pairs = list(zip(carries, reduction.identity(), strict=True))
            state = reduction.merge(held, elementwise(tile.route))
            return [
                state,
                *(tuple(tile.load(carry, slot, other=none) for carry, none in pairs) for slot in slots),
            ]

        return lax.fori_loop(jnp.int32(0), count_steps(longest, unroll) + 1, step, [empty] * (1 + unroll))[0]

    def with_hub(state: State) -> State:
        first = jnp.where(is_hub, slot.at, 0).max() + tile.lanes
        partial = join(first, lanes, count_steps(most - tile.lanes, lanes), count_steps(most, lanes))
        total = reduction.merge([partial], across(0))
        return tuple(jnp.where(per_lane(is_hub), hub, part) for hub, part in zip(total, state, strict=True))

    def finish_rows() -> None:
        pieces = jnp.where(is_hub, 0, count)
        state = lax.cond(
            most > csr.schedule.HUB_PIECES,
            with_hub,
            lambda state: state,
            join(slot.at, 1, pieces, pieces.max()),
        )
        finish(tile, inputs, outputs, row, state)

    when(most > 0, finish_rows)


def ends_at(csr: Csr, position: Index) -> tuple[Index, Index]:
    """The source and the edge at a position, neither of them live for padding."""
    source = edge = position
    if csr.source is not None:
        source = position.follow(csr.source, csr.num_sources)
    if csr.edge is not None:
        edge = position.follow(csr.edge, csr.num_edges)
    return source, Index(edge.at if csr.edge is None else jnp.where(edge.live, edge.at, 0), source.live)


def empty_state(reduction: Reduction, tile: Tile, carries: Sequence[Ref]) -> State:
    pairs = zip(carries, reduction.identity(), strict=True)
    return tuple(full(tile.shape_of(carry), none, carry.dtype) for carry, none in pairs)


def count_steps(count: Array, divisor: int) -> Array:
    return lax.div(count + (divisor - 1), jnp.int32(divisor))
