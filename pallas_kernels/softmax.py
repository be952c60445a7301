"""A softmax's maximum and denominator in one reading of the scores, by the split of `pallas_kernels.rows`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.plan import RowPlan
from pallas_kernels.reductions import SoftmaxSum, State
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.runs import Runs
from pallas_kernels.tile import Index, Tile


def totals(runs: Runs, scores: Array, *, plan: RowPlan, interpret: bool) -> list[Array]:
    """Each row's top score and sum of `exp(score - top)`, `[rows, 1, H]`, from `[E, 1, H]` scores."""

    def begin(tile: Tile, scores: Any, outputs: Any, row: Index) -> EdgeTerm:
        return EdgeTerm(
            lambda column, edge: tile.load(scores, edge, other=-np.inf),
            lambda loaded, edge: (loaded, jnp.ones_like(loaded)),
        )

    def finish(tile: Tile, scores: Any, outputs: Any, row: Index, state: State) -> None:
        for output, part in zip(outputs, state, strict=True):
            tile.store(output, row, part, reread=True)

    shape = 1, scores.shape[2]
    kernel = RowKernel("jgs_spmm_softmax", SoftmaxSum(1), scores.dtype, [shape] * 2, begin, finish)
    outputs = [jax.ShapeDtypeStruct((runs.num_rows, *shape), scores.dtype)] * 2
    return reduce_rows(kernel, runs, scores, outputs, shape=shape, plan=plan, interpret=interpret)
