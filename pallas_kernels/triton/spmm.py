"""SpMM: each row's sum, mean, max or min of `x[column] * weight[edge]`.

The work split is that of `pallas_kernels.rows`. In the *walk* launch each lane of a tile walks one run, with
the loads of several edges in flight, and stores a row's result or a piece's carry. In the *merge* launch a
lane joins the carries of one cut row, and all lanes together join those of a hub.
"""

# Tuples grow while Triton unrolls a loop, which mypy cannot follow.
# mypy: disable-error-code="assignment, var-annotated"

import jax
import numpy as np
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.messages import Winners
from pallas_kernels.plan import RowPlan
from pallas_kernels.runs import HUB_PIECES, Runs
from pallas_kernels.triton import tile
from pallas_kernels.triton.launch import is_given, launch
from pallas_kernels.triton.reductions import is_extremum, merge, merge_lanes

_HUB_PIECES = tl.constexpr(HUB_PIECES)


def spmm(
    runs: Runs,
    x: Array | None,
    weight: Array | None,
    winners: Winners,
    degree: Array,
    *,
    reduce: str,
    identity: np.ndarray,
    empty_value: float,
    count_ties: bool,
    flipped: bool,
    dtype: np.dtype,
    plan: RowPlan,
) -> list[Array]:
    """The result `[rows, H, D]` of `dtype`, followed by the number of ties if that is asked for.

    `x` is `[columns, H, D]`, and both weights are `[E, H, D]` or `[E, H, 1]`. `identity` is the reduction's,
    in the type to accumulate in. `degree` counts each row's edges that are not padding.
    """
    shape = (weight if x is None else x).shape[1:]  # type: ignore[union-attr]
    num_slots = 0 if runs.slot_row is None else len(runs.slot_row)

    def rows(count: int, dtype: np.dtype = identity.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *shape) if count else (1,), dtype)  # no output can be left out

    results = [rows(runs.num_rows, dtype), rows(runs.num_rows * count_ties)]
    reduction = dict(
        REDUCE=reduce,
        IDENTITY=identity.item(),
        EMPTY=np.asarray(empty_value, identity.dtype).item(),
        TIES=count_ties,
    )
    *results, carry, carry_ties = launch(
        jgs_triton_spmm,
        *(runs.first, runs.count, runs.target, runs.slot_row, runs.column, runs.edge),
        *(x, weight, *winners, degree),
        *(len(runs.first), num_slots, runs.num_rows, runs.num_columns, runs.num_edges),
        out_shape=[*results, rows(num_slots), rows(num_slots * count_ties)],
        name=f"jgs_triton_spmm_{reduce}",
        WEIGHT_D=max((array.shape[2] for array in (weight, winners.weight) if array is not None), default=1),
        FLIPPED=flipped,
        MAY_BE_VOID=runs.may_be_void and identity.dtype.kind == "f",
        **reduction,
        TURNS=plan.turns,
        LOOKS_AHEAD=plan.looks_ahead,
        **tile.tiled(triton.cdiv(len(runs.first), plan.turns), shape, plan.walk),
    )
    if num_slots:
        results = launch(
            jgs_triton_spmm_merge,
            *results,
            *(runs.slot_row, runs.cut_slot, runs.pieces, carry, carry_ties, degree),
            *(len(runs.pieces), num_slots, runs.num_rows),
            out_shape=results,
            input_output_aliases={0: 0, 1: 1},
            name=f"jgs_triton_spmm_{reduce}_merge",
            **reduction,
            **tile.tiled(len(runs.pieces), shape, plan.merge),
        )
    return results[: 1 + count_ties]


@triton.jit
def jgs_triton_spmm(
    firsts: tl.tensor, counts: tl.tensor, targets: tl.tensor,
    slot_rows: tl.tensor, columns: tl.tensor, edges: tl.tensor,
    x: tl.tensor, weight: tl.tensor, winners_x: tl.tensor,
    winners_weight: tl.tensor, best: tl.tensor, degrees: tl.tensor,
    num_runs: tl.tensor, num_slots: tl.tensor, num_rows: tl.tensor,
    num_columns: tl.tensor, num_edges: tl.tensor,
    out: tl.tensor, out_ties: tl.tensor, carry: tl.tensor, carry_ties: tl.tensor,
    WEIGHT_D: tl.constexpr, FLIPPED: tl.constexpr, MAY_BE_VOID: tl.constexpr,
    TURNS: tl.constexpr, LOOKS_AHEAD: tl.constexpr,
    REDUCE: tl.constexpr, IDENTITY: tl.constexpr, EMPTY: tl.constexpr, TIES: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = carry.dtype.element_ty
    head_block, width_block = tile.own_blocks(H, D, HEADS, WIDTH)
    slab = tile.slab_at(head_block, width_block, H, D, HEADS, WIDTH)
    weight_slab = tile.slab_at(head_block, width_block, H, WEIGHT_D, HEADS, WIDTH)

    for turn in range(TURNS):
        block = tl.where(turn == 0, tl.program_id(0), 2 * tl.num_programs(0) - 1 - tl.program_id(0))
        run = tile.within(block * LANES + tl.arange(0, LANES), num_runs)
        target, given_count = tile.read(targets, run, -1), tile.read(counts, run, 0)
        # Clamped, so that no run can lead outside the edge list.
        first = tl.minimum(tl.maximum(tile.read(firsts, run, 0), 0), num_edges)
        count = tl.minimum(given_count, num_edges - first)
        whole, slot = tile.within(target, num_rows), tile.within(-2 - target, num_slots)
        row = whole
        if is_given(slot_rows):
            row = tile.within(tl.where(slot[1], tile.read(slot_rows, slot, -1), target), num_rows)
        held = tile.load(winners_x if FLIPPED else best, row, slab)

        identity = tl.full((LANES, HEADS, WIDTH), IDENTITY, wide)
        state = identity, tl.zeros_like(identity)
        ends = _locate(columns, edges, first, count, 0, num_columns, num_edges, UNROLL)
        for step in range(0, tl.max(count, 0), UNROLL):
            if not LOOKS_AHEAD:
                ends = _locate(columns, edges, first, count, step, num_columns, num_edges, UNROLL)
            fetched = ()
            for offset in tl.static_range(UNROLL):
                column, edge = ends[offset]
                factors = tile.load(x, column, slab), tile.load(weight, edge, weight_slab)
                gathered = tile.load(best if FLIPPED else winners_x, column, slab)
                fetched += ((factors, gathered, tile.load(winners_weight, edge, weight_slab), column[1]),)
            if LOOKS_AHEAD:
                ends = _locate(columns, edges, first, count, step + UNROLL, num_columns, num_edges, UNROLL)

            parts = (state,)
            for offset in tl.static_range(UNROLL):
                factors, gathered, factor, live = fetched[offset]
                term = factors[0].to(wide) * factors[1].to(wide)  # 0 where not live
                if is_given(best):
                    term = tile.keep_winners(
                        term, held if FLIPPED else gathered, factor, gathered if FLIPPED else held
                    )
                if is_extremum(REDUCE):
                    term = tl.where(tile.per_lane(live), term, identity)
                parts += ((term, tile.per_lane(live).to(wide)),)
            state = merge(parts, REDUCE)

        if MAY_BE_VOID:
            state = tl.where(tile.per_lane(given_count < 0), float("nan"), state[0]), state[1]
        if is_given(slot_rows):
            tile.store(carry, slot, slab, state[0], REREAD=True)
            if TIES:
                tile.store(carry_ties, slot, slab, state[1], REREAD=True)
        _finish(state, degrees, out, out_ties, whole, slab, REDUCE, EMPTY, TIES)


@triton.jit
def _locate(
    columns: tl.tensor, edges: tl.tensor, first: tl.tensor, count: tl.tensor, step: tl.tensor,
    num_columns: tl.tensor, num_edges: tl.tensor, UNROLL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The column and the edge at each position of a step, neither of them live for padding."""
    ends = ()
    for offset in tl.static_range(UNROLL):
        position = first + (step + offset), step + offset < count
        column = tile.follow(columns, position, num_columns)
        edge = tile.follow(edges, position, num_edges)
        ends += ((column, (tl.where(edge[1], edge[0], 0) if is_given(edges) else edge[0], column[1])),)
    return ends


@triton.jit
def jgs_triton_spmm_merge(
    walked: tl.tensor, walked_ties: tl.tensor, slot_rows: tl.tensor, cut_slots: tl.tensor,
    pieces: tl.tensor, carry: tl.tensor, carry_ties: tl.tensor, degrees: tl.tensor,
    num_cuts: tl.tensor, num_slots: tl.tensor, num_rows: tl.tensor,
    out: tl.tensor, out_ties: tl.tensor,
    REDUCE: tl.constexpr, IDENTITY: tl.constexpr, EMPTY: tl.constexpr, TIES: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr,
    LANES: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    cut = tile.own(num_cuts, LANES)
    slot, has_slot = tile.follow(cut_slots, cut, num_slots)
    count = tl.where(has_slot, tl.minimum(tile.read(pieces, cut, 0), num_slots - slot), 0)
    most = tl.max(count, 0)
    if most > 0:
        head_block, width_block = tile.own_blocks(H, D, HEADS, WIDTH)
        slab = tile.slab_at(head_block, width_block, H, D, HEADS, WIDTH)
        row = tile.follow(slot_rows, (slot, count > 0), num_rows)
        identity = tl.full((LANES, HEADS, WIDTH), IDENTITY, carry.dtype.element_ty)
        carries, is_hub = (carry, carry_ties), count > _HUB_PIECES
        value, ties = _join(
            carries, slab, identity, slot, 1, tl.where(is_hub, 0, count), REDUCE, TIES, UNROLL
        )
        if most > _HUB_PIECES:
            lane = tl.arange(0, LANES)
            first, share = tl.max(tl.where(is_hub, slot, 0), 0) + lane, (most - lane + (LANES - 1)) // LANES
            hub = merge_lanes(
                _join(carries, slab, identity, first, LANES, share, REDUCE, TIES, UNROLL), REDUCE
            )
            value = tl.where(tile.per_lane(is_hub), hub[0], value)
            ties = tl.where(tile.per_lane(is_hub), hub[1], ties)
        _finish((value, ties), degrees, out, out_ties, row, slab, REDUCE, EMPTY, TIES)


@triton.jit
def _join(
    carries: tl.tuple,
    slab: tl.tuple,
    identity: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    REDUCE: tl.constexpr,
    TIES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """Each lane merges `count` carries that lie `stride` slots apart.

    A step merges what the step before loaded. Otherwise the assembler saves registers by using each load
    before it issues the next, and these few programs have no others to hide their latency.
    """
    nothing = identity, tl.zeros_like(identity)
    held = (nothing,)
    for _ in tl.static_range(UNROLL):
        held += (nothing,)
    for step in range(0, tl.max(count, 0) + UNROLL, UNROLL):
        loaded = (merge(held, REDUCE),)
        for offset in tl.static_range(UNROLL):
            slot = first + (step + offset) * stride, step + offset < count
            ties = tile.load(carries[1], slot, slab) if TIES else nothing[1]
            loaded += ((tile.load_or(carries[0], slot, slab, identity), ties),)
        held = loaded
    return held[0]


@triton.jit
def _finish(
    state: tl.tuple,
    degrees: tl.tensor,
    out: tl.tensor,
    out_ties: tl.tensor,
    row: tl.tensor,
    slab: tl.tuple,
    REDUCE: tl.constexpr,
    EMPTY: tl.constexpr,
    TIES: tl.constexpr,
) -> None:
    value, ties = state
    degree = tile.per_lane(tile.read(degrees, row, 0))
    if REDUCE == "mean":
        divisor = tl.maximum(degree, 1).to(value.dtype)
        # Triton's own division of float32 is approximate.
        value = tl.div_rn(value, divisor) if value.dtype == tl.float32 else value / divisor
    elif is_extremum(REDUCE):
        value = tl.where(degree == 0, tl.full((1, 1, 1), EMPTY, value.dtype), value)
    tile.store(out, row, slab, value)
    if TIES:
        tile.store(out_ties, row, slab, ties)
