"""Turns jgs's edges and operands into those of the GPU kernels."""

import dataclasses

from jax import Array

from pallas_kernels.csr import Csr


class View:
    """Regroups SpMM's operands so that the last axis is as long as the weights allow, for wide loads."""

    def __init__(self, x: Array | None, weight: Array | None) -> None:
        main = x if x is not None else weight[..., None]  # type: ignore[index]
        heads, width = self._given_shape = main.shape[1:]
        self.itemsize = main.dtype.itemsize
        self.is_weighted = weight is not None
        self._per_head = self.is_weighted and width > 1
        self.shape = (heads, width) if self._per_head else (1, heads * width)

    def nodes(self, array: Array | None) -> Array | None:
        return None if array is None else array.reshape(len(array), *self.shape)

    def edges(self, array: Array | None) -> Array | None:
        return array[..., None] if array is not None and self._per_head else self.nodes(array)

    def restore(self, result: Array) -> Array:
        """Gives a result the heads and the width that the operands came with."""
        return result.reshape(len(result), *self._given_shape)


def with_sorted_weights(csr: Csr, weight: Array | None) -> tuple[Csr, Array | None]:
    """Puts weights of one number for each edge into the order of the rows. Others are left as they are."""
    if csr.edge is None or weight is None or weight.shape[1:] != (1, 1):
        return csr, weight
    return dataclasses.replace(csr, edge=None), weight.at[csr.edge].get(mode="clip")
