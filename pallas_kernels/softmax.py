"""A softmax's maximum and denominator in one reading of the scores, by the split of `pallas_kernels.rows`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import SoftmaxSum, State
from pallas_kernels.routes.base import Route
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.tile import Index, Tile
from pallas_kernels.tiling import RowTiling


def totals(csr: Csr, scores: Array, *, tiling: RowTiling, route: Route) -> list[Array]:
    """Each row's top score and sum of `exp(score - top)`, `[rows, 1, H]`, from `[E, 1, H]` scores."""

    def begin(tile: Tile, scores: Any, outputs: Any, row: Index) -> EdgeTerm:
        return EdgeTerm(
            lambda source, edge: tile.load(scores, edge, other=-np.inf),
            lambda loaded, edge: (loaded, jnp.ones_like(loaded)),
        )

    def finish(tile: Tile, scores: Any, outputs: Any, row: Index, state: State) -> None:
        for output, part in zip(outputs, state, strict=True):
            tile.store(output, row, part, reread=True)

    shape = 1, scores.shape[2]
    kernel = RowKernel(
        "jgs_spmm_softmax", SoftmaxSum(with_messages=False), scores.dtype, [shape] * 2, begin, finish
    )
    outputs = [jax.ShapeDtypeStruct((csr.num_rows, *shape), scores.dtype)] * 2
    return reduce_rows(kernel, csr, scores, outputs, shape=shape, tiling=tiling, route=route)
