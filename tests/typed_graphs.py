"""A small graph with several types. Venues only send, and there are no fields and no edges of `reviews`."""

import numpy as np

COUNTS = {"paper": 12, "author": 9, "venue": 3, "field": 0}
WRITES, CITES = ("author", "writes", "paper"), ("paper", "cites", "paper")
WRITTEN, HOSTS = ("paper", "/written.by", "author"), ("venue", "hosts", "paper")
REVIEWS, COVERS = ("author", "reviews", "paper"), ("paper", "covers", "field")
WIDTHS = {"paper": 4, "author": 10, "venue": 3, "field": 4}

_random = np.random.default_rng(0)
EDGES = {
    relation: np.stack([_random.integers(max(COUNTS[end], 1), size=count) for end in relation[::2]])
    for relation, count in {WRITES: 30, CITES: 30, WRITTEN: 20, HOSTS: 12, REVIEWS: 0, COVERS: 0}.items()
}
X = {kind: _random.standard_normal((COUNTS[kind], WIDTHS[kind]), np.float32) for kind in COUNTS}


def backwards(dictionary):
    return dict(reversed(dictionary.items()))
