"""What the Pallas and the Triton back end share: from jgs's operands to those of the row kernels."""

import dataclasses
from typing import NamedTuple

from jax import Array

from jgs import _schedule
from jgs._structure import Edges, Winners
from pallas_kernels import plan
from pallas_kernels.messages import Winners as WinnerTiles
from pallas_kernels.runs import Runs


def runs_of(edges: Edges) -> Runs:
    ordering = edges.by_destination
    assert ordering is not None
    return Runs(
        *(ordering.schedule or _schedule.make(ordering, prepared=False)),
        column=ordering.column,
        edge=ordering.edge,
        num_rows=edges.num_destinations,
        num_columns=edges.num_sources,
        num_edges=edges.num_edges,
        may_be_void=edges.promised,
    )


class View:
    """Regroups SpMM's operands so that the last axis is as long as the weights allow, for wide loads."""

    def __init__(self, x: Array | None, weight: Array | None, winners: Winners | None) -> None:
        main = x if x is not None else weight[..., None]  # type: ignore[index]
        heads, width = self.given_shape = main.shape[1:]
        self.itemsize = main.dtype.itemsize
        weighted = weight is not None or (winners is not None and winners.weight is not None)
        self._per_head = weighted and width > 1
        self.shape = (heads, width) if self._per_head else (1, heads * width)

    def nodes(self, array: Array | None) -> Array | None:
        return None if array is None else array.reshape(len(array), *self.shape)

    def edges(self, array: Array | None) -> Array | None:
        return array[..., None] if array is not None and self._per_head else self.nodes(array)

    def winners(self, winners: Winners | None) -> WinnerTiles:
        if winners is None:
            return WinnerTiles()
        return WinnerTiles(self.nodes(winners.x), self.edges(winners.weight), self.nodes(winners.best))


class Spmm(NamedTuple):
    """The operands of one SpMM as the kernels take them, and its tiles."""

    runs: Runs
    x: Array | None
    weight: Array | None
    winners: WinnerTiles
    plan: plan.RowPlan
    row_shape: tuple[int, ...]  # of the result, for the caller


def set_up_spmm(
    edges: Edges, x: Array | None, weight: Array | None, winners: Winners | None, *, count_ties: bool
) -> Spmm:
    view, runs = View(x, weight, winners), runs_of(edges)
    heavy = count_ties or winners is not None
    tiles = plan.for_spmm(runs, *view.shape, view.itemsize, gathers=x is not None, heavy=heavy)
    weight, masks = view.edges(weight), view.winners(winners)
    if x is not None and runs.edge is not None and view.shape[0] == 1 and view.shape[1] > tiles.walk.width:
        # Each slab would gather the same scattered weights again, a whole memory sector for each.
        weights = (weight, masks.weight)
        if all(array is None or array.shape[2] == 1 for array in weights):
            weight, held = (
                None if array is None else array.at[runs.edge].get(mode="clip") for array in weights
            )
            masks, runs = masks._replace(weight=held), dataclasses.replace(runs, edge=None)
    return Spmm(runs, view.nodes(x), weight, masks, tiles, view.given_shape)
