"""Node features that come as a `BCOO` matrix, such as bags of words."""

import dataclasses
import sys
from typing import Any

from jax import Array

from jgs import Graph, gather_segment_reduce


def is_sparse(x: Any) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(x, sparse.BCOO)


@dataclasses.dataclass(frozen=True)
class SparseFeatures:
    """Stands in for `[N, F]` features in a layer that only multiplies them by kernels."""

    entries: Graph  # an edge from each stored entry's column to its row
    values: Array
    backend: str

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __matmul__(self, kernel: Array) -> Array:
        return gather_segment_reduce(kernel, self.entries, edge_weight=self.values, backend=self.backend)
