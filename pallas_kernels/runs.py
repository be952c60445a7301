"""How the row kernels are told of a graph, by Pallas and Triton alike."""

import dataclasses
from typing import Any

import jax

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """Edges that are grouped by row, and cut into runs of consecutive positions. All arrays are int32."""

    first: Any  # [runs] the first position
    count: Any  # [runs] how many; negative if the row's result is to be NaN
    target: Any  # [runs] the row, if the run is all of it; -2 - slot for a piece; -1 for no run at all
    slot_row: Any  # [slots] the row of each slot's piece; None if no row is cut
    pieces: (
        Any  # [slots] at a cut row's first slot, its number of pieces, which have consecutive slots; else 0
    )
    column: Any  # [E] at each position, out of range for padding; None if there are no columns
    edge: Any  # [E] each position's index into per-edge arrays; None if that is the position
    num_rows: int = dataclasses.field(metadata=_STATIC)
    num_columns: int = dataclasses.field(metadata=_STATIC)
    num_edges: int = dataclasses.field(metadata=_STATIC)
    may_be_void: bool = dataclasses.field(metadata=_STATIC)  # whether any count can be negative
