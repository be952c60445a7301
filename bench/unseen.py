"""Generated graphs of kinds that the core lacks, to see whether the rules hold beyond it."""

import itertools
from collections.abc import Callable

import numpy as np
import scipy.spatial

from jgs import datasets

WIDTHS = (32, 48, 128)

# Sources, destinations and the number of nodes.
_Edges = tuple[np.ndarray, np.ndarray, int]


def _mesh(side: int = 48) -> _Edges:
    """A periodic cube in which each node has 26 neighbours: much locality, and equal degrees."""
    nodes = np.arange(side**3).reshape(side, side, side)
    shifts = [shift for shift in itertools.product((-1, 0, 1), repeat=3) if any(shift)]
    sources = np.stack([np.roll(nodes, shift, (0, 1, 2)).ravel() for shift in shifts], 1)
    return sources.ravel(), nodes.ravel().repeat(len(shifts)), nodes.size


def _point_cloud(points: int = 65_536, neighbours: int = 16) -> _Edges:
    """Nearest neighbours in space, with the points in no order."""
    positions = np.random.default_rng(0).random((points, 3))
    _, nearest = scipy.spatial.KDTree(positions).query(positions, neighbours + 1)
    return nearest[:, 1:].ravel(), np.arange(points).repeat(neighbours), points


def _molecules(count: int = 512, nodes: int = 1 << 14, edges: int = 1 << 15) -> _Edges:
    """A batch of trees of 10 to 40 atoms, padded as jraph does: with loops on the last node."""
    random = np.random.default_rng(0)
    rank = np.concatenate([np.arange(size) for size in random.integers(10, 41, count)])
    atom = np.flatnonzero(rank)
    parent = atom - random.integers(1, np.minimum(rank[atom], 3) + 1)
    padding = np.full(edges - 2 * len(atom), nodes - 1)
    return np.concatenate([atom, parent, padding]), np.concatenate([parent, atom, padding]), nodes


def _cliques(count: int = 256, size: int = 30) -> _Edges:
    """A batch of complete graphs, as of the atoms within a force field's radius."""
    pairs = np.array(list(itertools.permutations(range(size), 2))).T
    sources, destinations = (pairs[:, None] + size * np.arange(count)[:, None]).reshape(2, -1)
    return sources, destinations, count * size


def _sampled(seeds: int = 1024, fan_outs: tuple[int, ...] = (15, 10)) -> _Edges:
    """Trees from neighbour sampling: each source is read once, and most rows are empty."""
    layers = np.cumprod([seeds, *fan_outs])
    destinations = np.arange(layers[:-1].sum()).repeat(np.repeat(fan_outs, layers[:-1]))
    return seeds + np.arange(len(destinations)), destinations, int(layers.sum())


def _rmat(bits: int = 17, edges: int = 1 << 21) -> _Edges:
    """Graph500's R-MAT, directed and not shuffled, so that the hubs have neighbouring numbers."""
    random = np.random.default_rng(0)
    sources, destinations = np.zeros((2, edges), np.int64)
    for _ in range(bits):
        quadrant = random.choice(4, edges, p=(0.57, 0.19, 0.19, 0.05))
        sources, destinations = 2 * sources + quadrant // 2, 2 * destinations + quadrant % 2
    return sources, destinations, 1 << bits


GRAPHS: dict[str, Callable[[], _Edges]] = {
    "mesh": _mesh,
    "point-cloud": _point_cloud,
    "molecules": _molecules,
    "cliques": _cliques,
    "sampled": _sampled,
    "rmat": _rmat,
}


def generate(name: str) -> datasets.Dataset:
    sources, destinations, nodes = GRAPHS[name]()
    edge_index = np.stack([sources, destinations]).astype(np.int32)
    return datasets.Dataset(edge_index=edge_index, num_nodes=nodes, name=name, synthetic=True)
