"""The deterministic, load-balanced reduction of each row's edges, on which SpMM and attention run.

Degrees vary too much for one row to be one unit of work. So the graph's schedule cuts the rows into *runs* of
bounded length: a short row is one run, and a long one is several, its *pieces*. There are two launches.

In the *walk* launch each lane of a tile reads the edges of one run. The lanes advance together, so runs of
equal length should stand together, and the loads of several edges are in flight at once. A lane with a whole
row stores its result. A lane with a piece stores its partial result, the *carry*, in that piece's *slot* of a
scratch array. A program that takes two *turns* gets a tile from each end of the schedule, so that long runs
go with short ones.

In the *merge* launch each lane joins the carries of one cut row. A row of very many pieces is a *hub*. A tile
holds at most one hub, and all its lanes join that together.

Every result is stored once, with no atomics and no zero fill, and the order of operations depends only on
the graph.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import Reduction, State, across, elementwise
from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.tile import Index, Tile, full, launch, per_lane, when
from pallas_kernels.tiling import RowTiling, Tiling, divide_up

_Ends = list[tuple[Index, Index]]  # the source and the edge at each position of a step


class EdgeTerm(NamedTuple):
    """What an edge adds to its row, in two steps so that several edges' loads can be in flight."""

    fetch: Callable[[Index, Index], Any]  # (source, edge) -> loaded values
    compute: Callable[[Any, Index], State]  # (loaded values, edge) -> state; the identity where not live


Begin = Callable[[Tile, Any, Any, Index], EdgeTerm]
Finish = Callable[[Tile, Any, Any, Index, State], None]


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """What to reduce. The callables get the tile, the refs of the inputs and of the outputs, and the rows."""

    name: str
    reduction: Reduction
    dtype: np.dtype  # of the state
    shapes: Sequence[tuple[int, int]]  # (H, D) of each array of the state
    begin: Begin
    finish: Finish


def reduce_rows(
    kernel: RowKernel,
    csr: Csr,
    inputs: Any,
    outputs: Any,
    *,
    before_merge: Callable[[Sequence[Array]], Sequence[Array]] = tuple,
    shape: tuple[int, int],
    tiling: RowTiling,
    route: Route,
) -> Any:
    """Runs `kernel` over `shape`, `(H, D)`. `inputs` is a pytree of arrays and `outputs` one of shapes.

    `before_merge` can fill in carries that no run has written.
    """
    outputs, carries = _walk_rows(kernel, csr, inputs, outputs, shape, tiling, route)
    how = kernel.reduction, kernel.finish
    return merge_rows(
        kernel.name,
        csr,
        inputs,
        outputs,
        before_merge(carries),
        *how,
        shape=shape,
        tiling=tiling.merge,
        route=route,
    )


def _walk_rows(
    kernel: RowKernel,
    csr: Csr,
    inputs: Any,
    outputs: Any,
    shape: tuple[int, int],
    tiling: RowTiling,
    route: Route,
) -> tuple[Any, tuple[Array, ...]]:
    """The first launch. It returns the outputs and the carries."""
    num_slots = 1 if csr.schedule.slot_row is None else len(csr.schedule.slot_row)
    carries = tuple(jax.ShapeDtypeStruct((num_slots, *part), kernel.dtype) for part in kernel.shapes)
    programs = divide_up(len(csr.schedule.first), tiling.walk.lanes * tiling.turns)

    def walk(tile: Tile, refs: Any, results: Any) -> None:
        if tiling.turns == 1:
            return _walk(kernel, tiling, tile, *refs, *results)

        def take_turn(turn: Array, _: None) -> None:
            block = jnp.where(turn == 0, tile.program, 2 * programs - 1 - tile.program)
            _walk(kernel, tiling, tile.at_lane_block(block), *refs, *results)

        lax.fori_loop(jnp.int32(0), jnp.int32(2), take_turn, None)

    return launch(
        kernel.name,
        walk,
        (csr, inputs),
        (outputs, carries),
        programs=programs,
        shape=shape,
        tiling=tiling.walk,
        route=route,
    )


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
    row: Index
    whole: Index  # The row again, but live only where the run is all of it.
    slot: Index | None  # It is live where the run is a piece, and None if no row can be cut.
    is_void: Array  # Whether a false `sorted=True` has made the row NaN.


def read_runs(tile: Tile, csr: Csr) -> Runs:
    run = tile.own(csr.schedule.first.shape[0])
    target, given_count = run.read(csr.schedule.target), run.read(csr.schedule.count)
    # These are clamped, so that no run can lead outside the edge list.
    first = jnp.clip(run.read(csr.schedule.first), 0, csr.num_edges)
    count = jnp.minimum(given_count, csr.num_edges - first)
    whole = Index(target, run.live).within(csr.num_rows)
    row, slot = whole, None
    if csr.schedule.slot_row is not None:
        slot = Index(-2 - target, run.live).within(csr.schedule.slot_row.shape[0])
        at = jnp.where(slot.live, slot.read(csr.schedule.slot_row), target)
        row = Index(at, whole.live | slot.live).within(csr.num_rows)
    return Runs(first, count, row, whole, slot, given_count < 0)


def _walk(
    kernel: RowKernel,
    tiling: RowTiling,
    tile: Tile,
    csr: Csr,
    inputs: Any,
    outputs: Any,
    carries: Sequence[Ref],
) -> None:
    first, count, row, whole, slot, is_void = read_runs(tile, csr)
    term = kernel.begin(tile, inputs, outputs, row)

    unroll = tile.unroll

    def locate(number: Array) -> _Ends:
        offsets = [number * unroll + offset for offset in range(unroll)]
        return [ends_at(csr, Index(first + offset, offset < count)) for offset in offsets]

    def step(number: Array, held: tuple[State, _Ends]) -> tuple[State, _Ends]:
        state, ends = held[0], held[1] if tiling.looks_ahead else locate(number)
        fetched = [term.fetch(source, edge) for source, edge in ends]
        following = locate(number + 1) if tiling.looks_ahead else []
        parts = [term.compute(values, edge) for values, (_, edge) in zip(fetched, ends, strict=True)]
        return kernel.reduction.merge([state, *parts], elementwise(tile.route)), following

    initial = _empty(kernel.reduction, tile, carries), locate(jnp.int32(0)) if tiling.looks_ahead else []
    state, _ = lax.fori_loop(jnp.int32(0), count_steps(count.max(), unroll), step, initial)
    if csr.promised:
        state = tuple(
            jnp.where(per_lane(is_void), jnp.nan, part) if part.dtype.kind == "f" else part for part in state
        )
    if slot is not None:
        store_carries(tile, carries, slot, state)
    kernel.finish(tile, inputs, outputs, whole, state)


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
    cut = tile.own(csr.schedule.pieces.shape[0])
    slot = cut.follow(csr.schedule.cut_slot, num_slots)
    count = jnp.where(slot.live, jnp.minimum(cut.read(csr.schedule.pieces), num_slots - slot.at), 0)
    row = slot.where(count > 0).follow(csr.schedule.slot_row, csr.num_rows)
    is_hub, most = count > csr.schedule.HUB_PIECES, count.max()
    unroll, empty = tile.unroll, _empty(reduction, tile, carries)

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
        own = jnp.where(is_hub, 0, count)
        state = lax.cond(
            most > csr.schedule.HUB_PIECES, with_hub, lambda state: state, join(slot.at, 1, own, own.max())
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


def _empty(reduction: Reduction, tile: Tile, carries: Sequence[Ref]) -> State:
    pairs = zip(carries, reduction.identity(), strict=True)
    return tuple(full(tile.shape_of(carry), none, carry.dtype) for carry, none in pairs)


def store_carries(tile: Tile, carries: Sequence[Ref], slot: Index, state: State) -> None:
    for carry, part in zip(carries, state, strict=True):
        tile.store(carry, slot, part, reread=True)


def count_steps(count: Array, divisor: int) -> Array:
    return lax.div(count + (divisor - 1), jnp.int32(divisor))
