"""Turns jgs's edges and operands into those of the GPU kernels."""

import dataclasses

from jax import Array

from jgs._structure.operands import Winners
from pallas_kernels.csr import Csr


class View:
    """Regroups SpMM's operands so that the last axis is as long as the weights allow, for wide loads."""

    def __init__(self, x: Array | None, weight: Array | None, winners: Winners | None) -> None:
        main = x if x is not None else weight[..., None]  # type: ignore[index]
        heads, width = self._given_shape = main.shape[1:]
        self.itemsize = main.dtype.itemsize
        self.is_weighted = weight is not None or (winners is not None and winners.weight is not None)
        self._per_head = self.is_weighted and width > 1
        self.shape = (heads, width) if self._per_head else (1, heads * width)

    def nodes(self, array: Array | None) -> Array | None:
        return None if array is None else array.reshape(len(array), *self.shape)

    def edges(self, array: Array | None) -> Array | None:
        return array[..., None] if array is not None and self._per_head else self.nodes(array)

    def winners(self, winners: Winners | None) -> Winners | None:
        if winners is None:
            return None
        best = winners.best.reshape(len(winners.best), *self.shape)
        return Winners(self.nodes(winners.x), self.edges(winners.weight), best, winners.flipped)

    def restore(self, result: Array) -> Array:
        """Gives a result the heads and the width that the operands came with."""
        return result.reshape(len(result), *self._given_shape)


def with_sorted_weights(
    csr: Csr, weight: Array | None, winners: Winners | None
) -> tuple[Csr, Array | None, Winners | None]:
    """Puts weights of one number for each edge into the order of the rows. Others are left as they are."""
    weights = weight, None if winners is None else winners.weight
    if csr.edge is None or any(array is not None and array.shape[1:] != (1, 1) for array in weights):
        return csr, weight, winners
    weight, rival = (None if array is None else array.at[csr.edge].get(mode="clip") for array in weights)
    return dataclasses.replace(csr, edge=None), weight, winners and dataclasses.replace(winners, weight=rival)
