"""A region is a set of steps that become one message, with the two ends of its edges."""

import collections
import dataclasses
import math

from jgs._compiler.program import Step, Value
from jgs._fuse.axes import Axes
from jgs._fuse.indexing import Rows
from jgs._fuse.labels import Labels
from jgs._fuse.one_edge import WIDE, Use
from jgs._fuse.softmaxes import Softmax

# One end of the edges: its indices and its number of nodes. The row of a dense neighbour list has no indices.
Nodes = tuple[Value | None, int]


@dataclasses.dataclass(eq=False)
class Region:
    edge_shape: tuple[int, ...]  # `[E]`, or `[N, K]` for a dense neighbour list.
    source: Nodes
    destination: Nodes
    steps: dict[Step, Axes]  # With the edge axes of their results.
    stored: list[Use]  # The results for each edge that are read outside.
    gathers: dict[Step, Rows] = dataclasses.field(default_factory=dict)
    sums: dict[Step, Rows | None] = dataclasses.field(default_factory=dict)
    totals: list[Step] = dataclasses.field(default_factory=list)  # They are among the steps.
    moved: list[Step] = dataclasses.field(default_factory=list)  # The products that will run for each node.
    softmax: Softmax | None = None  # If set, it weights the region's only sum.

    @property
    def num_edges(self) -> int:
        return math.prod(self.edge_shape)

    @property
    def width(self) -> int:
        """The largest row that it handles."""
        values = (value for step in (*self.gathers, *self.steps) for value in step.outputs)
        return max((value.aval.size for value in values), default=0) // self.num_edges

    def collect(self, labels: Labels, outputs: list[Use]) -> tuple[list[Use], list[tuple[Step, Axes]]]:
        """The message's inputs and steps. It repeats broadcasts and the arithmetic on constants."""

        def includes(step: Step, axes: Axes) -> bool:
            if {*axes} == {None}:
                return step in labels.constants
            return self.steps.get(step) == axes or step.name == "broadcast_in_dim"

        return labels.follower.collect(outputs, includes)


def nodes_of(rows: Rows) -> Nodes:
    return rows.ids, rows.access.num_rows


def choose_ends(
    accesses: dict[Step, Rows | None], edge_shape: tuple[int, ...]
) -> tuple[Nodes, Nodes, set[Step]]:
    """The source and the destination, and those of the gathers and sums that a message can do there.

    A region may use more than two index arrays. It then keeps the two that move the most data, but first
    drops one with few rows, which is likely that of a batch's graphs.
    """
    dense_rows: Nodes = None, edge_shape[0]
    ends = {step: nodes_of(rows) if rows else dense_rows for step, rows in accesses.items()}
    traffic = collections.Counter[Nodes]()
    for step, nodes in ends.items():
        traffic[nodes] += elements_moved(step)
    most_rows = max((count for _, count in traffic), default=0)
    chosen = sorted(traffic, key=lambda nodes: (nodes[1] * WIDE > most_rows, traffic[nodes]))[-2:]
    if not chosen or (len(edge_shape) == 2 and len(chosen) == 1):
        chosen.append(dense_rows)
    wrapping = {ends[step] for step, rows in accesses.items() if rows and rows.access.wraps}

    def fits(step: Step, rows: Rows | None) -> bool:
        """Where others wrap a negative index, a message can still fill or drop it, but not clip it."""
        if rows is None or rows.access.wraps or ends[step] not in wrapping:
            return ends[step] in chosen
        return ends[step] in chosen and rows.access.mode == "fill"

    fitting = {step for step, rows in accesses.items() if fits(step, rows)}
    is_summed = {ends[step] for step in fitting if step.name != "gather"}
    chosen.sort(key=lambda nodes: (nodes == dense_rows, nodes in is_summed))
    return chosen[0], chosen[-1], fitting


def elements_moved(step: Step) -> int:
    """What a gather writes, or a sum reads."""
    return (step.outputs[0] if step.name == "gather" else step.inputs[-1]).aval.size
