"""Graphs from points: all pairs within a radius, and each point's nearest neighbours."""

from jgs._neighbors.nearest import knn_graph
from jgs._neighbors.radius import Neighbors, radius_graph

__all__ = ["Neighbors", "knn_graph", "radius_graph"]
