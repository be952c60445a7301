"""Seeded graphs in two fixed sizes, so that one compilation serves all graphs of a size."""

import functools

import numpy as np
from reference import EdgeList

# Sources, destinations and edges. Small graphs have too few edges for any kernel to cut a row.
SMALL = (7, 6, 29)
LARGE = (301, 257, 42_001)

# One below, at and above each length at which a GPU kernel may cut a row.
_MEDIUM_ROWS = [length + step for length in (24, 32, 64, 128, 256, 512) for step in (-1, 0, 1)]
# More than 64 pieces of 512 edges, which the GPU kernels join by a path of its own.
_HUB = 34_000


def _padded(rng, senders, receivers, size):
    """Shuffles the edges among as much padding, of all four kinds, as `size` leaves room for."""
    num_sources, num_destinations, num_edges = size
    spare = num_edges - len(senders)
    kind = np.arange(spare) % 4
    extra_senders = np.choose(kind, [-1, num_sources, *rng.integers(num_sources, size=(2, spare))])
    extra_receivers = np.choose(
        kind, [*rng.integers(num_destinations, size=(2, spare)), -1, num_destinations]
    )
    order = rng.permutation(num_edges)
    ends = np.append(senders, extra_senders), np.append(receivers, extra_receivers)
    return EdgeList(*(end[order].astype(np.int32) for end in ends), num_sources, num_destinations)


def small(seed=0, size=SMALL):
    """Shuffled, with duplicates, self-loops, padding, an empty row and an unused source."""
    rng = np.random.default_rng(seed)
    count = size[2] * 4 // 5
    senders, receivers = (rng.choice(rng.permutation(nodes)[1:], count) for nodes in size[:2])
    return _padded(rng, senders, receivers, size)


def with_rows(lengths, seed=0, size=LARGE):
    """Destination `i` has `lengths[i]` edges."""
    rng = np.random.default_rng(seed)
    receivers = np.repeat(np.arange(len(lengths)), lengths)
    return _padded(rng, rng.integers(size[0], size=len(receivers)), receivers, size)


def skewed(seed=0, size=LARGE, hubs=(_HUB,)):
    """Hubs, medium rows, short rows and empty rows, in a random order."""
    rng = np.random.default_rng(seed)
    short = rng.integers(-4, 12, size[1] - len(_MEDIUM_ROWS) - len(hubs)).clip(0)
    return with_rows(rng.permutation([*hubs, *_MEDIUM_ROWS, *short]), seed, size)


@functools.cache
def large_family(backend):
    """Named graphs of the size LARGE that load a kernel's work split in different ways."""
    num_sources, num_destinations, num_edges = LARGE
    hubs = {
        "a destination hub": skewed(1),
        "a source hub": skewed(2, (num_destinations, num_sources, num_edges)).T,
    }
    if backend == "pallas_interpret":  # where running costs as much as compiling
        return hubs
    return hubs | {
        "hubs side by side, first and last": with_rows(
            [10_001, 10_240, *[0] * (num_destinations - 3), 21_760]
        ),
        "only padding": with_rows([0]),
    }


def sorted_by_destination(graph):
    """As `sorted=True` promises: destination padding at both ends, and source padding in the middle."""
    order = np.argsort(graph.receivers, kind="stable")
    return graph._replace(senders=graph.senders[order], receivers=graph.receivers[order])
