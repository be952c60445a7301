"""Seeded random graphs, sorted by destination, then source."""

from __future__ import annotations

import math
import operator

import numpy as np

from jgs.datasets._common import check_count, pack_edges, sorted_edges, unpack_edges
from jgs.datasets._dataset import Dataset

# Node pairs are drawn in blocks of this size, so that temporaries stay in cache. It affects no graph.
_PAIRS_PER_BLOCK = 1 << 15
# The steepest power law: its first node takes all but a 3^-29 share of the edges. It is no power
# of two, so bisection never lands on the exponent 1, where the closed form divides by zero.
_STEEPEST_EXPONENT = 30.0
# This many steps of bisection bring the hub's expected degree within one edge of `max_degree`.
_BISECTION_STEPS = 40

# The classes lie so close together that features alone classify poorly, and a model gains from the edges.
_CLASS_CENTRE_LENGTH = 1.5
_SHARE_OF_EDGES_INSIDE_CLASS = 0.8
_TRAIN_SHARE = 0.2
_VALIDATION_SHARE = 0.2


def power_law(num_nodes: int, num_edges: int, max_degree: int | None, seed: int = 0) -> Dataset:
    """Generates an undirected graph whose degrees follow a power law.

    Both ends of `num_edges / 2` edges are drawn from a power law over shuffled node ids, and both
    directions are stored. Duplicates and self-loops stay; an odd `num_edges` is met with a self-loop.
    The graph has no communities.

    Args:
      num_nodes: the number of nodes.
      num_edges: the exact number of directed edges.
      max_degree: the expected in-degree of the largest hub, or `None` to draw nodes uniformly.
      seed: the same seed gives the same graph.

    >>> power_law(1000, 20_000, 500).edge_index.shape
    (2, 20000)
    """
    num_nodes, num_edges = _checked_sizes(num_nodes, num_edges)
    exponent = 0.0 if max_degree is None else _exponent_for_hub(num_nodes, num_edges, max_degree)
    random = np.random.default_rng(seed)
    node_of_rank = random.permutation(num_nodes).astype(np.int32)

    keys = np.empty(num_edges, np.int64)
    num_pairs = num_edges // 2
    for start in range(0, num_pairs, _PAIRS_PER_BLOCK):
        stop = min(start + _PAIRS_PER_BLOCK, num_pairs)
        ranks = _rank_at_quantile(random.random((stop - start, 2)), num_nodes, exponent)
        first, second = node_of_rank.take(ranks).T
        keys[start:stop] = pack_edges(first, second)
        keys[num_pairs + start : num_pairs + stop] = pack_edges(second, first)
    if num_edges % 2:
        keys[-1:] = pack_edges(node_of_rank[:1], node_of_rank[:1])
    keys.sort()
    return Dataset(edge_index=unpack_edges(keys), num_nodes=num_nodes, name="power-law", synthetic=True)


def star(num_nodes: int, num_edges: int, seed: int = 0) -> Dataset:
    """Generates a directed graph with half its edges uniform and half into the last node.

    This is the shape of a padded batch. Sources are uniform, and duplicates stay.

    >>> int(star(100, 1000).edge_index[1, 500:].min())
    99
    """
    num_nodes, num_edges = _checked_sizes(num_nodes, num_edges)
    sources, destinations = np.random.default_rng(seed).integers(num_nodes, size=(2, num_edges))
    destinations[num_edges // 2 :] = num_nodes - 1
    edge_index = sorted_edges(sources, destinations)
    return Dataset(edge_index=edge_index, num_nodes=num_nodes, name="star", synthetic=True)


def communities(
    num_nodes: int = 1000,
    num_classes: int = 5,
    num_features: int = 32,
    mean_degree: float = 10,
    seed: int = 0,
) -> Dataset:
    """Generates a node classification task on a planted-partition graph.

    Most edges join nodes of one class, and features are a weak, noisy sign of the class, so a
    model that uses the edges does much better than one that does not. The graph is undirected,
    with duplicates and self-loops removed, which leaves it a little under `mean_degree`.
    The masks split the nodes 20 : 20 : 60.

    >>> communities().x.shape
    (1000, 32)
    """
    if not 1 <= num_classes <= num_nodes or num_features < 1:
        raise ValueError(
            "communities needs 1 <= num_classes <= num_nodes and num_features >= 1; "
            f"got {num_classes=}, {num_nodes=}, {num_features=}."
        )
    num_nodes, num_edges = _checked_sizes(num_nodes, round(num_nodes * mean_degree))
    random = np.random.default_rng(seed)

    # Nodes are drawn by their position in a list ordered by class, then given shuffled ids.
    class_start = np.arange(num_classes + 1) * num_nodes // num_classes
    class_at = np.repeat(np.arange(num_classes, dtype=np.int32), np.diff(class_start))
    first, anywhere = random.integers(num_nodes, size=(2, num_edges // 2))
    classmate = random.integers(class_start[class_at[first]], class_start[class_at[first] + 1])
    second = np.where(random.random(len(first)) < _SHARE_OF_EDGES_INSIDE_CLASS, classmate, anywhere)
    node_at = random.permutation(num_nodes)
    pairs = node_at[np.stack([first, second])[:, first != second]]
    y = class_at[np.argsort(node_at)]

    centres = random.standard_normal((num_classes, num_features))
    centres *= _CLASS_CENTRE_LENGTH / np.linalg.norm(centres, axis=1, keepdims=True)
    quantile = random.permutation(num_nodes) / num_nodes
    train_mask = quantile < _TRAIN_SHARE
    test_mask = quantile >= _TRAIN_SHARE + _VALIDATION_SHARE
    return Dataset(
        edge_index=sorted_edges(pairs.ravel(), pairs[::-1].ravel(), unique=True),
        num_nodes=num_nodes,
        x=(centres[y] + random.standard_normal((num_nodes, num_features))).astype(np.float32),
        y=y,
        train_mask=train_mask,
        val_mask=~train_mask & ~test_mask,
        test_mask=test_mask,
        name="communities",
        synthetic=True,
    )


def _checked_sizes(num_nodes: int, num_edges: int) -> tuple[int, int]:
    try:
        num_nodes, num_edges = operator.index(num_nodes), operator.index(num_edges)
    except TypeError:
        raise TypeError(f"Sizes must be integers; got {num_nodes=}, {num_edges=}.") from None
    check_count(num_nodes, "num_nodes")
    check_count(num_edges, "num_edges")
    if num_nodes == 0:
        raise ValueError("num_nodes is 0, but a generated graph needs at least one node.")
    return num_nodes, num_edges


# The law has density t^-exponent on [1, 2N + 1), and rank r owns [2r + 1, 2r + 3). Its distribution
# function, (t^power - 1) / ((2N + 1)^power - 1) with power = 1 - exponent, inverts in closed form.
# expm1 and log1p keep that accurate near an exponent of 1.
def _rank_at_quantile(quantile: np.ndarray, num_nodes: int, exponent: float) -> np.ndarray:
    power = 1 - exponent
    position = np.exp(np.log1p(quantile * math.expm1(power * math.log(2 * num_nodes + 1))) / power)
    return np.minimum(((position - 1) * 0.5).astype(np.intp), num_nodes - 1)


def _exponent_for_hub(num_nodes: int, num_edges: int, max_degree: int) -> float:
    if not num_edges / num_nodes <= max_degree <= num_edges:
        raise ValueError(
            f"max_degree is {max_degree}, but must lie between the mean degree, {num_edges / num_nodes:g}, "
            f"and num_edges, {num_edges}. Pass None for uniform degrees."
        )
    low, high = 0.0, _STEEPEST_EXPONENT
    for _ in range(_BISECTION_STEPS):
        exponent = (low + high) / 2
        power = 1 - exponent
        hub_share = math.expm1(power * math.log(3)) / math.expm1(power * math.log(2 * num_nodes + 1))
        low, high = (exponent, high) if hub_share * num_edges < max_degree else (low, exponent)
    return exponent
