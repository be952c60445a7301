"""`Graph`, and the way from what users pass as edges to the `Edges` that the primitives take."""

from jgs._graph.graph import EdgeIndex, Graph, Partitioned
from jgs._graph.optimizing import optimize
from jgs._graph.reading import as_graph, check_edges, prepare, read_edges, read_segments, refuse_partitioned

__all__ = [
    "EdgeIndex",
    "Graph",
    "Partitioned",
    "as_graph",
    "check_edges",
    "optimize",
    "prepare",
    "read_edges",
    "read_segments",
    "refuse_partitioned",
]
