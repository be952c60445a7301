"""Graphs on the host, each with the sample of rows on which results are checked."""

import dataclasses
import functools
import os
from typing import Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from bench import sweeps, unseen
from jgs import datasets

# Where an array's rows live. A shared operand has one row, which every edge reads.
Place = Literal["source", "destination", "edge", "shared"]

# A graph of the size of products-like, with four edges in five inside communities of 500 nodes.
CLUSTERED = "clustered"
# The watched rows are those that are read back from each result and compared.
_WATCHED_ROWS = 256
# This many of them are destinations of the source with the most edges. They are evenly spaced, so that the
# check covers the whole of that source's long sum in the gradient.
_HUB_DESTINATIONS = 32


class Size(NamedTuple):
    nodes: int
    edges: int

    def rows(self, place: Place) -> int:
        return {"edge": self.edges, "shared": 1}.get(place, self.nodes)


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some destinations with all the edges into them."""

    rows: np.ndarray  # ascending
    degree: np.ndarray  # of each row
    edges: np.ndarray  # their positions, ascending
    sources: np.ndarray  # of those edges
    watched: dict[Place, np.ndarray]  # the rows that are compared, ascending


@dataclasses.dataclass(frozen=True)
class HostGraph:
    """Edges sorted by destination."""

    sources: np.ndarray
    destinations: np.ndarray
    row_start: np.ndarray
    synthetic: bool
    sample: Sample

    @property
    def size(self) -> Size:
        return Size(len(self.row_start) - 1, len(self.sources))

    def describe(self) -> dict[str, int | bool]:
        return describe(np.diff(self.row_start), self.synthetic)


def describe(in_degree: ArrayLike, synthetic: bool) -> dict[str, int | bool]:
    """The field `graph` of a record in a result file."""
    degree = np.asarray(in_degree)
    sizes = {"nodes": len(degree), "edges": int(degree.sum())}
    return sizes | {"largest_in_degree": int(degree.max()), "synthetic": synthetic}


@functools.cache
def load(name: str) -> HostGraph:
    if point := sweeps.GRAPHS.get(name):
        dataset = datasets.power_law(sweeps.EDGES // point.degree, sweeps.EDGES, point.hub)
    elif name == CLUSTERED:
        dataset = datasets.communities(2_449_029, num_classes=4_898, num_features=1, mean_degree=25)
    elif name in unseen.GRAPHS and not os.path.isfile(name):
        dataset = unseen.generate(name)
    else:
        dataset = datasets.load(name)
    sources, destinations = dataset.edge_index
    if not len(sources):
        raise ValueError(f"{name} has no edges, so there is nothing to time.")
    if (destinations[1:] < destinations[:-1]).any():
        order = np.argsort(destinations, kind="stable")
        sources, destinations = sources[order], destinations[order]
    row_start = np.searchsorted(destinations, np.arange(dataset.num_nodes + 1, dtype=np.int32)).astype(
        np.int32
    )
    return HostGraph(
        sources, destinations, row_start, dataset.synthetic, _sample(sources, destinations, row_start)
    )


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` evenly spaced values, the last among them."""
    positions = np.linspace(len(values) - 1, 0, min(count, len(values))).round().astype(np.intp)
    return values[positions[::-1]]


def _sample(sources: np.ndarray, destinations: np.ndarray, row_start: np.ndarray) -> Sample:
    degree = np.diff(row_start)
    largest_source = np.bincount(sources).argmax()
    chosen = [
        degree.argmax(0, keepdims=True),
        spread(destinations[sources == largest_source], _HUB_DESTINATIONS),
    ]
    chosen.append(spread(np.arange(len(degree)), _WATCHED_ROWS - _HUB_DESTINATIONS - 1))
    rows = np.unique(np.concatenate(chosen))
    edges = np.concatenate([np.arange(row_start[row], row_start[row + 1]) for row in rows])
    # Half of the watched edges are the rows' first, since an even spread would all fall into the hub.
    has_edges = degree[rows] > 0
    first_edges = spread(row_start.take(rows[has_edges]), _WATCHED_ROWS // 2 - 1)
    watched_edges = np.union1d(first_edges, spread(edges, _WATCHED_ROWS // 2))
    watched: dict[Place, np.ndarray] = {
        "destination": rows,
        "edge": watched_edges,
        "source": np.union1d(sources[watched_edges], [largest_source]),
        "shared": np.zeros(1, np.intp),
    }
    return Sample(rows, degree[rows], edges, sources[edges], watched)
