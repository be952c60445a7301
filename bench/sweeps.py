"""The study of atomics against segments: one base case, and three sweeps that each vary one thing.

The graphs are generated, and named `degree-D` or `degree-D-hub-H`. `--dataset` takes these names, and those
of `bench.unseen`.
"""

from typing import NamedTuple

EDGES = 1 << 20
ORDERS = ("sorted", "shuffled")


class Point(NamedTuple):
    degree: int = 16
    hub: int | None = None  # the expected largest in-degree; None for uniform degrees
    feature: int = 64

    @property
    def dataset(self) -> str:
        return f"degree-{self.degree}" + (f"-hub-{self.hub}" if self.hub else "")


# Skews keep N and E, so that they share the base case's programs.
SWEEPS = {
    "mean degree": [Point(degree=degree) for degree in (2, 16, 128, 1024)],
    "largest in-degree": [Point(hub=hub) for hub in (None, 1024, 16384, 262144)],
    "feature width": [Point(feature=feature) for feature in (4, 16, 64, 256)],
}
POINTS = tuple(dict.fromkeys(point for points in SWEEPS.values() for point in points))
GRAPHS = {point.dataset: point for point in POINTS}
