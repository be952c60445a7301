"""How the row kernels are told of a graph."""

import dataclasses
from typing import Any

import jax

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Csr:
    """Edges that are grouped by destination. A destination's edges, its *row*, have consecutive positions.

    In place of row pointers there is a `schedule`, which cuts the rows into runs of bounded length.
    `jgs._structure.Schedule` explains its arrays on an example.
    """

    schedule: Any
    source: Any  # `[E]`: the source at each position, out of range for padding. None for segment ids.
    edge: Any  # `[E]`: each position's index into per-edge arrays. None if that is the position itself.
    num_rows: int = dataclasses.field(metadata=_STATIC)
    num_sources: int = dataclasses.field(metadata=_STATIC)
    num_edges: int = dataclasses.field(metadata=_STATIC)
    # Whether a run can have a negative count, which marks a false `sorted=True` and makes its row NaN.
    promised: bool = dataclasses.field(metadata=_STATIC)

    @property
    def num_slots(self) -> int:
        """How many carries a kernel needs room for. It is at least 1, since a kernel takes no empty array."""
        return 1 if self.schedule.slot_row is None else len(self.schedule.slot_row)
