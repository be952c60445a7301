"""How the row kernels are told of a graph, by Pallas and Triton alike."""

import dataclasses
from typing import Any

import jax

# A cut row with more pieces than this is a hub. Each aligned group of this many cuts holds at most one.
HUB_PIECES = 32

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """Edges that are grouped by row, and cut into runs of consecutive positions. All arrays are int32."""

    first: Any  # [runs] the first position
    count: Any  # [runs] how many; negative if the row's result is to be NaN
    target: Any  # [runs] the row, if the run is all of it; -2 - slot for a piece; -1 for no run at all
    slot_row: Any  # [slots] the row of each slot's piece. This and the next two are None if no row is cut
    cut_slot: (
        Any  # [cuts] the first slot of a cut row, whose pieces have consecutive slots; None for 0, 1, ...
    )
    pieces: Any  # [cuts] how many it has; 0 for no row at all
    column: Any  # [E] at each position, out of range for padding; None if there are no columns
    edge: Any  # [E] each position's index into per-edge arrays; None if that is the position
    num_rows: int = dataclasses.field(metadata=_STATIC)
    num_columns: int = dataclasses.field(metadata=_STATIC)
    num_edges: int = dataclasses.field(metadata=_STATIC)
    may_be_void: bool = dataclasses.field(metadata=_STATIC)  # whether any count can be negative
