"""The record that every loader returns."""

from __future__ import annotations

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """A graph as NumPy arrays. What the source does not have is `None`.

    Attributes:
      edge_index: int32 `[2, E]`; row 0 holds sources, row 1 destinations.
      num_nodes: the number of nodes, N.
      x: `[N, F]` node features, as the source has them (not normalised).
      y: `[N]` or `[N, T]` labels; -1 where a node has none. A graph's own label is `[1]` or `[1, T]`.
      train_mask: bool `[N]`, the training nodes.
      val_mask: bool `[N]`, the validation nodes.
      test_mask: bool `[N]`, the test nodes.
      edge_weight: `[E]` weights, in the order of `edge_index`.
      edge_attr: `[E, F]` edge features, in the same order.
      pos: `[N, D]` node positions.
      node_ids: `[N]`, present if nodes were relabelled: the file calls node `i` `node_ids[i]`.
      name: the dataset's name, or the file's without its extensions.
      synthetic: whether the graph was generated.
    """

    edge_index: np.ndarray
    num_nodes: int
    x: np.ndarray | None = None
    y: np.ndarray | None = None
    train_mask: np.ndarray | None = None
    val_mask: np.ndarray | None = None
    test_mask: np.ndarray | None = None
    edge_weight: np.ndarray | None = None
    edge_attr: np.ndarray | None = None
    pos: np.ndarray | None = None
    node_ids: np.ndarray | None = None
    name: str = ""
    synthetic: bool = False

    def __repr__(self) -> str:
        fields = [
            f"{field}={value.dtype}{list(value.shape)}" if hasattr(value, "shape") else f"{field}={value!r}"
            for field, value in vars(self).items()
            if value is not None
        ]
        return f"Dataset({', '.join(fields)})"
