"""Random graphs for the loader's tests."""

import numpy as np


def make(count, seed=0, most_nodes=9):
    """Graphs whose `y` is their position. Some have no edges, and some no nodes."""
    random = np.random.default_rng(seed)
    graphs = []
    for position in range(count):
        nodes = int(random.integers(0, most_nodes))
        edges = int(random.integers(0, 3 * nodes + 1))
        graphs.append(
            {
                "x": random.normal(size=(nodes, 3)).astype(np.float32),
                "edge_index": random.integers(0, max(nodes, 1), (2, edges)),
                "edge_attr": random.normal(size=(edges, 2)).astype(np.float32),
                "y": np.array([position]),
            }
        )
    return graphs


def pooled_messages(graph):
    """The sum over a graph's nodes of `x` times its neighbours' sum, in float64."""
    x, (sources, destinations) = graph["x"].astype(np.float64), graph["edge_index"]
    return (x[sources] * x[destinations]).sum(0)
