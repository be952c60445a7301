"""Both gradients of a weighted sum in one walk by source, on the work split of `pallas_kernels.rows`.

A lane holds its source's features, whole heads of them. Each gathered row of the cotangent is added to the
source's gradient, and its dot product with the held features is the gradient of the edge's weight.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_kernels.csr import Csr
from pallas_kernels.messages import product
from pallas_kernels.reductions import State, Sum
from pallas_kernels.routes.base import Route
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.tile import Index, Tile
from pallas_kernels.tiling import RowTiling


def gradients(
    reverse: Csr,
    x: Array,
    weight: Array,
    cotangent: Array,
    *,
    accumulator: np.dtype,
    tiling: RowTiling,
    route: Route,
) -> tuple[Array, Array]:
    """Of `x` `[sources, H, D]` and `weight` `[E, H, 1]`. The latter is left unwritten for padding."""

    def begin(tile: Tile, refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        x, weight, cotangent = refs
        held = tile.load(x, row)

        def compute(fetched: Any, edge: Index) -> State:
            upstream, factor = fetched
            dot = product(accumulator, upstream, held).sum(-1, keepdims=True)
            tile.store(outputs[1], edge, dot, reread=True)
            return (product(accumulator, upstream, factor),)

        return EdgeTerm(lambda source, edge: (tile.load(cotangent, source), tile.load(weight, edge)), compute)

    def finish(tile: Tile, refs: Any, outputs: Any, row: Index, state: State) -> None:
        tile.store(outputs[0], row, state[0])

    shape = x.shape[1], x.shape[2]
    kernel = RowKernel("jgs_spmm_weighted_gradients", Sum(), accumulator, [shape], begin, finish)
    outputs = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, weight))
    return reduce_rows(
        kernel, reverse, (x, weight, cotangent), outputs, shape=shape, tiling=tiling, route=route
    )
