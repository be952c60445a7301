"""SpMM: each row's sum, mean, max or min of `x[source] * weight[edge]`, optionally times a dense matrix.

The work split is that of `pallas_kernels.rows`. The dense product runs on the finished tile, in registers.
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
from pallas_kernels.reductions import Extremum, State, Sum
from pallas_kernels.routes.base import Route
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.tile import Index, Tile, full, per_lane, product
from pallas_kernels.tiling import RowTiling, divide_up, for_shared, next_power_of_two

# Columns of the dense matrix that are multiplied at a time: at least Triton's smallest dot, and few enough
# that a block fits in shared memory.
_MIN_DOT, _MAX_DOT = 16, 64


class Operands(NamedTuple):
    x: Any  # `[sources, H, D]` or None.
    weight: Any  # `[E, H, D]`, `[E, H, 1]` or None.
    degree: Any  # `[rows]`: the number of edges that are not padding.
    matrix: Any = None  # `[D, K]`, for `spmm_matmul`.


@dataclasses.dataclass(frozen=True)
class Spec:
    reduce: Any  # "sum", "mean", "max" or "min".
    identity: np.ndarray  # The reduction's, in the type to accumulate in.
    finish: Callable[
        [Array, Array, Array], Array
    ]  # The result, from the total, the degree and `empty_value`.
    empty_value: float = 0
    count_ties: bool = False


def spmm(
    csr: Csr,
    operands: Operands,
    spec: Spec,
    dtype: np.dtype,
    *,
    shared: Any = None,
    tiling: RowTiling,
    route: Route,
) -> list[Array]:
    """The result `[rows, H, D]` of `dtype`, followed by the number of ties if that is asked for.

    With `shared`, for `pallas_kernels.shared_sources`, `csr` has only the edges that are not shared.
    """

    def add_shared(carries: Sequence[Array]) -> list[Array]:
        columns, tiles = (
            dataclasses.replace(shared, source=None, schedule=None),
            for_shared(shared.GROUP, shape[1]),
        )
        return [shared_sources.add_shared(columns, operands.x, *carries, tiling=tiles, route=route)]

    def store(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        for ref, value in zip(outputs, state, strict=True):
            tile.store(ref, row, value)

    shape = (operands.weight if operands.x is None else operands.x).shape[1:]
    types = [dtype, spec.identity.dtype][: 1 + spec.count_ties]
    outputs = [jax.ShapeDtypeStruct((csr.num_rows, *shape), dtype) for dtype in types]
    kernel = _kernel(f"jgs_spmm_{spec.reduce}", spec, shape, store)
    return reduce_rows(
        kernel,
        csr,
        operands,
        outputs,
        before_merge=add_shared if shared else tuple,
        shape=shape,
        tiling=tiling,
        route=route,
    )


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

    kernel = _kernel(f"jgs_spmm_{spec.reduce}_matmul", spec, (1, width), multiply)
    out = jax.ShapeDtypeStruct((csr.num_rows, out_width), operands.x.dtype)
    return reduce_rows(kernel, csr, operands, out, shape=(1, width), tiling=tiling, route=route)


def _kernel(name: str, spec: Spec, shape: tuple[int, int], store: Callable[..., None]) -> RowKernel:
    wide = spec.identity.dtype

    def begin(tile: Tile, inputs: Operands, outputs: Any, row: Index) -> EdgeTerm:
        # A lone factor is loaded as the identity where there is no edge, which saves a select for each term.
        is_product = inputs.x is not None and inputs.weight is not None
        other = 0 if is_product else spec.identity.item()

        def fetch(source: Index, edge: Index) -> Any:
            return tile.load(inputs.x, source, other=other), tile.load(inputs.weight, edge, other=other)

        def compute(fetched: Any, edge: Index) -> State:
            term = product(wide, *fetched)
            if adds:  # What is not live was loaded as 0.
                return (term,)
            live = jnp.broadcast_to(per_lane(edge.live), term.shape)
            if is_product:
                term = jnp.where(live, term, full(term.shape, spec.identity.item(), wide))
            return (term, live.astype(wide)) if spec.count_ties else (term,)

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, inputs: Operands, outputs: Any, row: Index, state: State) -> None:
        value = state[0]
        if spec.reduce != "sum":
            degree = per_lane(row.read(inputs.degree))
            value = spec.finish(value, degree, full(value.shape, spec.empty_value, wide))
        store(tile, inputs, outputs, row, (value, *state[1:]))

    adds = spec.reduce in ("sum", "mean")
    reduction = Sum() if adds else Extremum(spec.reduce, spec.identity.item(), spec.count_ties)
    return RowKernel(name, reduction, wide, [shape] * (1 + spec.count_ties), begin, finish)
