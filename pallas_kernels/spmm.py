"""SpMM: each row's sum, mean, max or min of `x[source] * weight[edge]`, optionally times a dense matrix.

The work split is that of `pallas_kernels.rows`. A program that takes two *turns* walks a tile from each end
of the schedule, so that long runs go with short ones. The dense product runs on the tile in registers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import shared_sources
from pallas_kernels.csr import Csr
from pallas_kernels.reductions import Extremum, Reduction, State, Sum, elementwise
from pallas_kernels.routes.base import Ref, Route
from pallas_kernels.rows import Finish, count_steps, empty_state, end_runs, ends_at, merge_rows, read_runs
from pallas_kernels.tile import Index, Tile, full, launch, per_lane, product
from pallas_kernels.tiling import RowTiling, divide_up, next_power_of_two

# Columns of the dense matrix that are multiplied at a time: at least Triton's smallest dot, and few enough
# that a block fits in shared memory.
_MIN_DOT, _MAX_DOT = 16, 64

_Ends = list[tuple[Index, Index]]  # the source and the edge at each position of a step


class Operands(NamedTuple):
    x: Any  # `[sources, H, D]` or None.
    weight: Any  # `[E, H, D]`, `[E, H, 1]` or None.
    degree: Any  # `[rows]`: the number of edges that are not padding.
    matrix: Any = None  # `[D, K]`, for `spmm_matmul`.

    @property
    def row_shape(self) -> tuple[int, int]:
        return (self.weight if self.x is None else self.x).shape[1:]


@dataclasses.dataclass(frozen=True)
class Spec:
    reduce: Any  # "sum", "mean", "max" or "min".
    identity: np.ndarray  # The reduction's, in the type to accumulate in.
    finish: Callable[[Array, Array, Array], Array]  # (total, degree, `empty_value`) -> result
    empty_value: float
    count_ties: bool

    @property
    def reduction(self) -> Reduction:
        adds = self.reduce in ("sum", "mean")
        return Sum() if adds else Extremum(self.reduce, self.identity.item(), self.count_ties)


def spmm(
    csr: Csr,
    operands: Operands,
    spec: Spec,
    dtype: np.dtype,
    shared: Any,
    *,
    tiling: RowTiling,
    route: Route,
) -> list[Array]:
    """The result `[rows, H, D]` of `dtype`, followed by the number of ties if that is asked for.

    With `shared`, for `pallas_kernels.shared_sources`, `csr` has only the edges that are not shared.
    """

    def store(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        for ref, value in zip(outputs, state, strict=True):
            tile.store(ref, row, value)

    types = [dtype, spec.identity.dtype][: 1 + spec.count_ties]
    outputs = [jax.ShapeDtypeStruct((csr.num_rows, *operands.row_shape), dtype) for dtype in types]
    return _reduce_rows(f"jgs_spmm_{spec.reduce}", csr, operands, spec, outputs, store, tiling, route, shared)


def spmm_matmul(
    csr: Csr, operands: Operands, spec: Spec, precision: lax.Precision, *, tiling: RowTiling, route: Route
) -> Array:
    """`spmm(...)[:, 0] @ matrix`. The tiles must cover the whole width."""
    width, out_width = operands.matrix.shape
    block = min(max(next_power_of_two(out_width), _MIN_DOT), _MAX_DOT)

    def multiply(tile: Tile, inputs: Operands, out: Any, row: Index, state: State) -> None:
        lanes, tile_width = tile.tiling.lanes, tile.tiling.width
        exists = lax.iota(jnp.int32, tile_width)[None, :] < width
        left = jnp.where(exists, state[0].reshape(lanes, tile_width), 0).astype(out.dtype)
        inner = lax.iota(jnp.int32, tile_width)[:, None]

        def multiply_block(number: Array, _: None) -> None:
            outer = (number * block + lax.iota(jnp.int32, block))[None, :]
            mask = (inner < width) & (outer < out_width)
            right = inputs.matrix.load((inner, outer), mask, full(mask.shape, 0, out.dtype))
            result = jnp.dot(left, right, precision=precision, preferred_element_type=spec.identity.dtype)
            mask = row.live[:, None] & (outer < out_width)
            out.store((row.at[:, None], outer), result.astype(out.dtype), mask, reread=True)

        lax.fori_loop(jnp.int32(0), jnp.int32(divide_up(out_width, block)), multiply_block, None)

    out = jax.ShapeDtypeStruct((csr.num_rows, out_width), operands.x.dtype)
    return _reduce_rows(f"jgs_spmm_{spec.reduce}_matmul", csr, operands, spec, out, multiply, tiling, route)


def _reduce_rows(
    name: str,
    csr: Csr,
    operands: Operands,
    spec: Spec,
    outputs: Any,
    store: Finish,
    tiling: RowTiling,
    route: Route,
    shared: Any = None,
) -> Any:
    """Launches the walk and the merge. `outputs` is a pytree of shapes, into which `store` writes."""
    shape, wide = operands.row_shape, spec.identity.dtype
    programs = divide_up(len(csr.schedule.first), tiling.walk.lanes * tiling.turns)

    def finish(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        value = state[0]
        if spec.reduce != "sum":
            degree = per_lane(row.read(inputs.degree))
            value = spec.finish(value, degree, full(value.shape, spec.empty_value, wide))
        store(tile, inputs, outputs, row, (value, *state[1:]))

    def walk(tile: Tile, refs: Any, results: Any) -> None:
        if tiling.turns == 1:
            return _walk(spec, finish, tiling.looks_ahead, tile, *refs, *results)

        def take_turn(turn: Array, _: None) -> None:
            block = jnp.where(turn == 0, tile.program, 2 * programs - 1 - tile.program)
            _walk(spec, finish, tiling.looks_ahead, tile.at_lane_block(block), *refs, *results)

        lax.fori_loop(jnp.int32(0), jnp.int32(2), take_turn, None)

    carry_shapes = [jax.ShapeDtypeStruct((csr.num_slots, *shape), wide)] * (1 + spec.count_ties)
    outputs, carries = launch(
        name,
        walk,
        (csr, operands),
        (outputs, carry_shapes),
        programs=programs,
        shape=shape,
        tiling=tiling.walk,
        route=route,
    )
    if shared:
        carries = [shared_sources.add_shared(shared, operands.x, *carries, route=route)]
    return merge_rows(
        name,
        csr,
        operands,
        outputs,
        carries,
        spec.reduction,
        finish,
        shape=shape,
        tiling=tiling.merge,
        route=route,
    )


def _walk(
    spec: Spec,
    finish: Finish,
    looks_ahead: bool,
    tile: Tile,
    csr: Csr,
    inputs: Operands,
    outputs: Any,
    carries: Sequence[Ref],
) -> None:
    runs, wide, identity = read_runs(tile, csr), spec.identity.dtype, spec.identity.item()
    # A lone factor is loaded as the identity where there is no edge, which saves a select for each term.
    is_product = inputs.x is not None and inputs.weight is not None
    other = 0 if is_product else identity

    def locate(number: Array) -> _Ends:
        offsets = [number * tile.unroll + offset for offset in range(tile.unroll)]
        return [ends_at(csr, Index(runs.first + offset, offset < runs.length)) for offset in offsets]

    def term_of(factors: Any, edge: Index) -> State:
        term = product(wide, *factors)
        if isinstance(spec.reduction, Sum):  # What is not live was loaded as 0.
            return (term,)
        live = jnp.broadcast_to(per_lane(edge.live), term.shape)
        if is_product:
            term = jnp.where(live, term, full(term.shape, identity, wide))
        return (term, live.astype(wide)) if spec.count_ties else (term,)

    def step(number: Array, held: tuple[State, _Ends]) -> tuple[State, _Ends]:
        """It issues the loads of all its edges before it uses the first."""
        state, ends = held[0], held[1] if looks_ahead else locate(number)
        loaded = [
            (tile.load(inputs.x, source, other=other), tile.load(inputs.weight, edge, other=other))
            for source, edge in ends
        ]
        following = locate(number + 1) if looks_ahead else []
        terms = [term_of(factors, edge) for factors, (_, edge) in zip(loaded, ends, strict=True)]
        return spec.reduction.merge([state, *terms], elementwise(tile.route)), following

    initial = empty_state(spec.reduction, tile, carries), locate(jnp.int32(0)) if looks_ahead else []
    state, _ = lax.fori_loop(jnp.int32(0), count_steps(runs.length.max(), tile.unroll), step, initial)
    finish(tile, inputs, outputs, runs.whole, end_runs(tile, csr, runs, carries, state))
