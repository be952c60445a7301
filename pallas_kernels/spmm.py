"""SpMM: each row's sum, mean, max or min of `x[column] * weight[edge]`, optionally times a dense matrix.

The work split is that of `pallas_kernels.rows`. The dense product runs on the finished tile, in registers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas.triton as plt
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.messages import Winners, keep_winners, product
from pallas_kernels.plan import RowPlan, next_power_of_two
from pallas_kernels.reductions import Extremum, State, Sum
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.runs import Runs
from pallas_kernels.tile import Index, Tile, full, per_lane

# Columns of the dense matrix that are multiplied at a time: at least Triton's smallest dot, and few enough
# that a block fits in shared memory.
_MIN_DOT, _MAX_DOT = 16, 64


class Operands(NamedTuple):
    x: Any  # [columns, H, D] or None
    weight: Any  # [E, H, D], [E, H, 1] or None
    degree: Any  # [rows], the number of edges that are not padding
    winners: Winners = Winners()
    matrix: Any = None  # [D, K], for `spmm_matmul`


@dataclasses.dataclass(frozen=True)
class Spec:
    reduce: str
    accumulator: np.dtype
    empty_value: float = 0
    count_ties: bool = False
    flipped: bool = False  # whether the winners' `x` is read at the row, and `best` at the column


def spmm(
    runs: Runs,
    operands: Operands,
    spec: Spec,
    dtype: np.dtype,
    *,
    plan: RowPlan,
    interpret: bool,
) -> list[Array]:
    """The result `[rows, H, D]` of `dtype`, followed by the number of ties if that is asked for."""

    def store(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        for ref, value in zip(outputs, state, strict=True):
            tile.store(ref, row, value)

    shape = (operands.weight if operands.x is None else operands.x).shape[1:]
    types = [dtype, spec.accumulator][: 1 + spec.count_ties]
    outputs = [jax.ShapeDtypeStruct((runs.num_rows, *shape), dtype) for dtype in types]
    kernel = _kernel(f"jgs_spmm_{spec.reduce}", spec, shape, store)
    return reduce_rows(kernel, runs, operands, outputs, shape=shape, plan=plan, interpret=interpret)


def spmm_matmul(
    runs: Runs, operands: Operands, spec: Spec, precision: lax.Precision, *, plan: RowPlan, interpret: bool
) -> Array:
    """`spmm(...)[:, 0] @ matrix`. The plan's tiles must cover the whole width."""
    width, columns = operands.matrix.shape
    block = min(max(next_power_of_two(columns), _MIN_DOT), _MAX_DOT)

    def multiply(tile: Tile, inputs: Operands, out: Any, row: Index, state: State) -> None:
        lanes, tile_width = tile.tiling.lanes, tile.tiling.width
        exists = lax.iota(jnp.int32, tile_width)[None, :] < width
        left = jnp.where(exists, state[0].reshape(lanes, tile_width), 0).astype(out.dtype)
        inner = lax.iota(jnp.int32, tile_width)[:, None]
        target = jnp.where(row.live, row.at, out.shape[0])[:, None]

        def multiply_block(number: Array, _: None) -> None:
            outer = (number * block + lax.iota(jnp.int32, block))[None, :]
            right = plt.load(
                inputs.matrix.at[inner, outer], mask=(inner < width) & (outer < columns), other=0
            )
            result = jnp.dot(left, right, precision=precision, preferred_element_type=spec.accumulator)
            plt.store(
                out.at[target, outer], result.astype(out.dtype), mask=row.live[:, None] & (outer < columns)
            )

        lax.fori_loop(jnp.int32(0), jnp.int32(-(-columns // block)), multiply_block, None)

    kernel = _kernel(f"jgs_spmm_{spec.reduce}_matmul", spec, (1, width), multiply)
    out = jax.ShapeDtypeStruct((runs.num_rows, columns), operands.x.dtype)
    return reduce_rows(kernel, runs, operands, out, shape=(1, width), plan=plan, interpret=interpret)


def _kernel(name: str, spec: Spec, shape: tuple[int, int], store: Callable[..., None]) -> RowKernel:
    wide = spec.accumulator

    def begin(tile: Tile, inputs: Operands, outputs: Any, row: Index) -> EdgeTerm:
        winners = inputs.winners
        of_row, of_column = (winners.x, winners.best) if spec.flipped else (winners.best, winners.x)
        held = tile.load(of_row, row)

        def fetch(column: Index, edge: Index) -> Any:
            gathered = tile.load(of_column, column)
            x, best = (held, gathered) if spec.flipped else (gathered, held)
            loaded = Winners(x, tile.load(winners.weight, edge), best)
            return tile.load(inputs.x, column), tile.load(inputs.weight, edge), loaded

        def compute(fetched: Any, edge: Index) -> State:
            x, weight, loaded = fetched
            term = keep_winners(product(wide, x, weight), loaded)
            if isinstance(reduction, Sum):  # what is not live was loaded as 0
                return (term,)
            live = jnp.broadcast_to(per_lane(edge.live), term.shape)
            term = jnp.where(live, term, full(term.shape, reduction.identity(wide)[0], wide))
            return (term, live.astype(wide)) if spec.count_ties else (term,)

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        value = state[0]
        if spec.reduce != "sum":
            degree = per_lane(row.read(inputs.degree))
            if spec.reduce == "mean":
                value /= jnp.maximum(degree, 1).astype(wide)
            else:
                value = jnp.where(degree == 0, full(value.shape, spec.empty_value, wide), value)
        store(tile, inputs, outputs, row, (value, *state[1:]))

    reduction = Sum() if spec.reduce in ("sum", "mean") else Extremum(spec.reduce, spec.count_ties)  # type: ignore[arg-type]
    return RowKernel(name, reduction, wide, [shape] * (1 + spec.count_ties), begin, finish)
