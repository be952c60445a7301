"""The deterministic, load-balanced reduction of each row's edges, on which SpMM and attention run.

The caller has cut the rows into *runs* of bounded length, and has best sorted them by length. In the *walk*
launch a program holds a tile of lanes in registers. Each lane walks one run, all in step, with the loads of
several edges in flight. A lane with a whole row stores its result. One with a piece of a row stores its
partial state as a carry, in the piece's slot. A program that takes two turns gets a tile from each end of the
runs, so that long ones go with short ones.

In the *merge* launch a lane joins the carries of one cut row. A hub, of which a tile holds at most one, is
joined by all lanes together.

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
from jax.experimental import pallas as pl

from pallas_kernels.plan import RowPlan
from pallas_kernels.reductions import Reduction, State, across_lanes, elementwise
from pallas_kernels.runs import HUB_PIECES, Runs
from pallas_kernels.tile import Index, Ref, Tile, full, launch, per_lane

_Ends = list[tuple[Index, Index]]  # the column and the edge at each position of a step


class EdgeTerm(NamedTuple):
    """What an edge adds to its row, in two steps so that several edges' loads can be in flight."""

    fetch: Callable[[Index, Index], Any]  # (column, edge) -> loaded values
    compute: Callable[[Any, Index], State]  # (loaded values, edge) -> state; the identity where not live


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """What to reduce. The callables get the tile, the refs of the inputs and of the outputs, and the rows."""

    name: str
    reduction: Reduction
    dtype: np.dtype  # of the state
    shapes: Sequence[tuple[int, int]]  # (H, D) of each array of the state
    begin: Callable[[Tile, Any, Any, Index], EdgeTerm]
    finish: Callable[[Tile, Any, Any, Index, State], None]


def reduce_rows(
    kernel: RowKernel,
    runs: Runs,
    inputs: Any,
    outputs: Any,
    *,
    shape: tuple[int, int],
    plan: RowPlan,
    interpret: bool,
) -> Any:
    """Runs `kernel` over `shape`, `(H, D)`. `inputs` is a pytree of arrays and `outputs` one of shapes."""
    num_slots = 0 if runs.slot_row is None else len(runs.slot_row)
    carries = tuple(jax.ShapeDtypeStruct((max(num_slots, 1), *part), kernel.dtype) for part in kernel.shapes)
    programs = pl.cdiv(len(runs.first), plan.walk.lanes * plan.turns)

    def walk(tile: Tile, refs: Any, results: Any) -> None:
        if plan.turns == 1:
            return _walk(kernel, plan, tile, *refs, *results)
        number = pl.program_id(0)

        def take_turn(turn: Array, _: None) -> None:
            block = jnp.where(turn == 0, number, 2 * programs - 1 - number)
            _walk(kernel, plan, tile.at_lane_block(block), *refs, *results)

        lax.fori_loop(jnp.int32(0), jnp.int32(2), take_turn, None)

    outputs, carries = launch(
        kernel.name,
        walk,
        (runs, inputs),
        (outputs, carries),
        programs=programs,
        shape=shape,
        tiling=plan.walk,
        interpret=interpret,
    )
    if not num_slots:
        return outputs
    return launch(
        f"{kernel.name}_merge",
        lambda tile, refs, results: _merge(kernel, tile, *refs, outputs=results),
        (runs, inputs, carries),
        outputs,
        programs=pl.cdiv(len(runs.pieces), plan.merge.lanes),
        shape=shape,
        tiling=plan.merge,
        interpret=interpret,
    )


def _walk(
    kernel: RowKernel,
    plan: RowPlan,
    tile: Tile,
    runs: Runs,
    inputs: Any,
    outputs: Any,
    carries: Sequence[Ref],
) -> None:
    run = tile.own(runs.first.shape[0])
    target, given_count = run.read(runs.target), run.read(runs.count)
    # Clamped, so that no run can lead outside the edge list.
    first = jnp.clip(run.read(runs.first), 0, runs.num_edges)
    count = jnp.minimum(given_count, runs.num_edges - first)
    whole = Index(target, run.live).within(runs.num_rows)
    row, slot = whole, None
    if runs.slot_row is not None:
        slot = Index(-2 - target, run.live).within(runs.slot_row.shape[0])
        at = jnp.where(slot.live, slot.read(runs.slot_row), target)
        row = Index(at, whole.live | slot.live).within(runs.num_rows)
    term = kernel.begin(tile, inputs, outputs, row)

    unroll = tile.tiling.unroll

    def locate(number: Array) -> _Ends:
        offsets = [number * unroll + offset for offset in range(unroll)]
        return [_ends(runs, Index(first + offset, offset < count)) for offset in offsets]

    def step(number: Array, held: tuple[State, _Ends]) -> tuple[State, _Ends]:
        state, ends = held[0], held[1] if plan.looks_ahead else locate(number)
        fetched = [term.fetch(column, edge) for column, edge in ends]
        following = locate(number + 1) if plan.looks_ahead else []
        parts = [term.compute(values, edge) for values, (_, edge) in zip(fetched, ends, strict=True)]
        return kernel.reduction.merge([state, *parts], elementwise(tile.interpret)), following

    start = _empty(kernel, tile, carries), locate(jnp.int32(0)) if plan.looks_ahead else []
    state, _ = lax.fori_loop(jnp.int32(0), _divide_up(count.max(), unroll), step, start)
    if runs.may_be_void and kernel.dtype.kind == "f":
        state = tuple(jnp.where(per_lane(given_count < 0), jnp.nan, part) for part in state)
    if slot is not None:
        for carry, part in zip(carries, state, strict=True):
            tile.store(carry, slot, part, reread=True)
    kernel.finish(tile, inputs, outputs, whole, state)


def _merge(
    kernel: RowKernel, tile: Tile, runs: Runs, inputs: Any, carries: Sequence[Ref], *, outputs: Any
) -> None:
    lanes, num_slots = tile.tiling.lanes, runs.slot_row.shape[0]
    cut = tile.own(runs.pieces.shape[0])
    slot = cut if runs.cut_slot is None else cut.follow(runs.cut_slot, num_slots)
    count = jnp.where(slot.live, jnp.minimum(cut.read(runs.pieces), num_slots - slot.at), 0)
    row = slot.where(count > 0).follow(runs.slot_row, runs.num_rows)
    is_hub, most = count > HUB_PIECES, count.max()
    unroll, empty = tile.tiling.unroll, _empty(kernel, tile, carries)

    def join(first: Array, stride: int, count: Array, longest: Array) -> State:
        # A step merges what the step before loaded. Otherwise the assembler saves registers by using each
        # load before it issues the next, and these few programs have no others to hide their latency.
        def step(number: Array, held: list[State]) -> list[State]:
            offsets = [number * unroll + offset for offset in range(unroll)]
            slots = [Index(first + offset * stride, offset < count) for offset in offsets]
            pairs = list(zip(carries, kernel.reduction.identity(kernel.dtype), strict=True))
            state = kernel.reduction.merge(held, elementwise(tile.interpret))
            return [
                state,
                *(tuple(tile.load(carry, slot, other=none) for carry, none in pairs) for slot in slots),
            ]

        return lax.fori_loop(jnp.int32(0), _divide_up(longest, unroll) + 1, step, [empty] * (1 + unroll))[0]

    def with_hub(state: State) -> State:
        first = jnp.where(is_hub, slot.at, 0).max() + tile.lanes
        partial = join(first, lanes, _divide_up(most - tile.lanes, lanes), _divide_up(most, lanes))
        total = kernel.reduction.merge([partial], across_lanes())
        return tuple(jnp.where(per_lane(is_hub), hub, part) for hub, part in zip(total, state, strict=True))

    @pl.when(most > 0)
    def _() -> None:
        own = jnp.where(is_hub, 0, count)
        state = lax.cond(most > HUB_PIECES, with_hub, lambda state: state, join(slot.at, 1, own, own.max()))
        kernel.finish(tile, inputs, outputs, row, state)


def _ends(runs: Runs, position: Index) -> tuple[Index, Index]:
    """The column and the edge at a position, neither of them live for padding."""
    column = edge = position
    if runs.column is not None:
        column = position.follow(runs.column, runs.num_columns)
    if runs.edge is not None:
        edge = position.follow(runs.edge, runs.num_edges)
    return column, Index(edge.at if runs.edge is None else jnp.where(edge.live, edge.at, 0), column.live)


def _empty(kernel: RowKernel, tile: Tile, carries: Sequence[Ref]) -> State:
    pairs = zip(carries, kernel.reduction.identity(kernel.dtype), strict=True)
    return tuple(full(tile.shape_of(carry), none, kernel.dtype) for carry, none in pairs)


def _divide_up(count: Array, divisor: int) -> Array:
    return lax.div(count + (divisor - 1), jnp.int32(divisor))
